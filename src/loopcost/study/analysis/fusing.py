"""What `fuse` gains, and how small loops differ between versions of JAX."""

import json
import math
import re

import pandas as pd

from loopcost import shipped
from loopcost.study.analysis import evidence, select
from loopcost.study.analysis.select import leading, one

CLEAR_GAIN = 1.2
"""How many times as fast a fused loop must be for its size to count as one that gains."""

AS_WRITTEN, UNROLLED, WRITTEN_OUT = "as written", "unroll=8", "algebra written out"
ONE_KERNEL, PROTOTYPE, ON_THE_HOST = "one kernel", "one kernel (prototype)", "on the host's CPU"
RUNGS = AS_WRITTEN, UNROLLED, WRITTEN_OUT, ONE_KERNEL, PROTOTYPE, ON_THE_HOST
"""The ways to run a small loop on a machine with a card."""
_RUNG_OF_A_VARIANT = {
    "lax.scan": AS_WRITTEN,
    "lax.scan unroll=8": UNROLLED,
    "fuse": WRITTEN_OUT,
    "fuse with its kernel": ONE_KERNEL,
    "on the host's CPU, fused": ON_THE_HOST,
}
_RUNG_OF_THE_PROTOTYPES = {
    "as written": AS_WRITTEN,
    "unroll=8": UNROLLED,
    "fuse at c31bb3e": WRITTEN_OUT,
    "prototype kernel": PROTOTYPE,
    "compute_on for the whole": ON_THE_HOST,
}
OVER_THE_BEST_UNROLL = "over the best unroll"
PROTOTYPES_DAY = "2027-01-02"


def beside_stock(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each point of `fusion`. Where it was fused in two orders, the worse counts."""
    found = []
    for (loop, of), point in rows.query("ratio > 0").groupby(["loop", "of"], sort=False):
        stock, ours = (point[point.family.str.startswith(name)] for name in ("lax.scan", "fuse"))
        if "lax.scan" not in set(stock.variant) or ours.empty:
            continue
        plain, build_s = one(stock, variant="lax.scan"), ours.trace_s + ours.compile_s
        found.append(
            {"loop": loop, "of": of, "µs a step": 1e6 * plain.seconds / plain.n}
            | {"fused": ours.ratio.max() / plain.ratio}
            | {OVER_THE_BEST_UNROLL: ours.ratio.max() / stock.ratio.min()}
            | {"its compile": build_s.max() / (plain.trace_s + plain.compile_s)}
        )
    if not found:
        raise select.MissingError(select.failures(rows))
    return pd.DataFrame(found)


def on_a_card(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of `fusion`, under the names of `RUNGS`. Other unrolls and orders are left out."""
    return rows.assign(variant=rows.variant.map(_RUNG_OF_A_VARIANT)).dropna(subset="variant")


def prototype() -> pd.DataFrame:
    """The H100's times with a prototype of the kernel, under the names of `RUNGS`."""
    rows = pd.read_csv(shipped.PROTOTYPE)
    rows = rows.assign(variant=rows.variant.map(_RUNG_OF_THE_PROTOTYPES)).dropna(subset="variant")
    facts = {"kind": "measured", "platform": "gpu", "status": "ok", "steady": True, "commit": None}
    facts |= {"run": "prototype", "when": PROTOTYPES_DAY, "backend": "", "borrowed": False}
    return rows.assign(**facts)


def on_each_version() -> pd.DataFrame:
    """The published rows of the experiments on `fuse`, oldest JAX first."""
    results = evidence.load(*shipped.published_runs("versions")).assign(borrowed=False)
    rows = select.on_cpus(results).query("experiment in ['fusion', 'fuse_sizes']")
    versions = sorted(set(rows.jax), key=lambda jax: [int(n) for n in re.findall(r"\d+", jax)])
    return pd.concat(leading(rows[rows.jax == jax], "lax.scan") for jax in versions)


def last_size_that_gains(rows: pd.DataFrame, loop: str, of: str) -> int:
    """In one curve of `fuse_sizes`, the size up to which `fuse` always has a clear gain."""
    fused = rows.query("variant == 'fuse' and loop == @loop and of == @of").sort_values("size")
    if fused.empty:
        raise select.NotMeasuredError
    gaining = fused[(fused.ratio <= 1 / CLEAR_GAIN).cummin()]
    if gaining.empty:
        raise select.MissingError("no size gained from fuse.")
    return int(gaining["size"].max())


def whole_fits(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each fit. Its time is taken for a line through those of a short and a long one."""
    if failed := select.failures(rows):
        raise select.MissingError(failed)
    found = []
    for fit, own in rows[rows.variant.str.contains(", ")].groupby("fit", sort=False):
        seconds = own.assign(way=own.variant.str.split(", ").str[0]).pivot_table(
            "elapsed_s", "length", "way"
        )
        (short, long), saved = seconds.index, seconds["as written"] - seconds.fuse
        pays_after = short - saved[short] * (long - short) / (saved[long] - saved[short])
        found.append(
            {"fit": fit, "epochs or draws": int(long)}
            | {f"seconds, {way}": seconds[way][long] for way in ("as written", "fuse")}
            | {"pays after": max(math.ceil(pays_after), 1)}
        )
    return pd.DataFrame(found)


def upgrades() -> pd.DataFrame:
    """What `compare --python` found of the six small loops, from each JAX to the next."""
    rows = []
    for file in sorted((shipped.RESULTS / "versions").glob("*.json")):
        found = json.loads(file.read_bytes())
        old, new = (found[side].split()[1] for side in ("base", "new"))
        for finding in (finding for finding in found["findings"] if finding["ratio"]):
            loop, n = re.findall(r"loop=(\w+), n=(\d+)", finding["case"])[0]
            rows.append(
                {"upgrade": f"{old} to {new}", "device": found["new"].partition(" on ")[2]}
                | {"loop": loop, "n": int(n), "slower": finding["slower"], **finding["ratio"]}
            )
    return pd.DataFrame(rows)
