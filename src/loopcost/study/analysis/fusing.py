"""What `fuse` gains, and how small loops differ between versions of JAX."""

import json
import re

import pandas as pd

from loopcost import shipped
from loopcost.study.analysis import evidence, select
from loopcost.study.analysis.select import leading, one


def beside_stock(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each point of `fusion`. Times are over stock JAX's at its best `unroll`."""
    found = []
    for (loop, of), point in rows.query("ratio > 0").groupby(["loop", "of"], sort=False):
        stock, ours = (point[point.family.str.startswith(name)] for name in ("lax.scan", "fuse"))
        if "lax.scan" not in set(stock.variant) or ours.empty:
            continue
        plain, build_s = one(stock, variant="lax.scan"), ours.trace_s + ours.compile_s
        found.append(
            {"loop": loop, "of": of, "µs a step": 1e6 * plain.seconds / plain.n}
            | {"fused": ours.ratio.max() / stock.ratio.min()}
            | {"its compile": build_s.max() / (plain.trace_s + plain.compile_s)}
        )
    if not found:
        raise select.MissingError(select.failures(rows))
    return pd.DataFrame(found)


def on_each_version() -> pd.DataFrame:
    """The published rows of the experiments on `fuse`, oldest JAX first."""
    results = evidence.load(*shipped.published_runs(), *shipped.published_runs("versions"))
    rows = results.query("experiment in ['fusion', 'fuse_sizes'] and platform == 'cpu'")
    versions = sorted(set(rows.jax), key=lambda jax: [int(n) for n in re.findall(r"\d+", jax)])
    return pd.concat(leading(rows[rows.jax == jax], "lax.scan") for jax in versions)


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
