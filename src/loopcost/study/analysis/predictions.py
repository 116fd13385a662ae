"""What the models predict from compiled counts, set beside the threads and beside real cards."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from loopcost import shipped
from loopcost.codegen import roofline
from loopcost.codegen.cards import CARDS, Card, card_named, card_of
from loopcost.study.analysis import select
from loopcost.study.analysis.select import MissingError, leading, one
from loopcost.workloads import tile

BLIND = "predictions.csv"
"""In `results/`: the predictions as they stood before any run on a card was published."""
_THREAD_LABELS = {"python loop": "Python loop", "equinox checkpointed scan": "Equinox"}
_SIZES = {
    "tile": ["T", "columns", "block_rows", "step_rows", "backend"],
    "transformer": ["n", "width", "length"],
}


def per_step(code: pd.DataFrame) -> pd.DataFrame:
    """The tile kernel's counts for each step. `adds` are of the kind that it leans on."""
    steps = code["T"] / code.step_rows
    adds = code[["half", "float"]].max(axis=1)
    return code.assign(adds=adds / steps, instructions=code.total / steps)


def tile_code(results: pd.DataFrame, sweep: str) -> pd.DataFrame:
    return per_step(leading(results.query("experiment == 'tile_code' and sweep == @sweep")))


def kernel_seconds(code: pd.Series, card: Card) -> float:
    elements = code.batch * code["T"] * code["columns"]
    programs = elements / (code.block_rows * code["columns"])
    read_and_written = 2 * elements * (4 if code["dtype"] == "float32" else 2)
    return max(roofline.limits(card, code, programs, read_and_written).values())


def first_thread(results: pd.DataFrame, clock_ghz: float | None = None) -> pd.DataFrame:
    """The thread's table, with the extra time of `fori_loop` as reported and as predicted."""
    thread = select.reported("pallas_a6000").pivot(index="T", columns="loop", values="call_ms")
    code = results.query("experiment == 'tile_code' and sweep == 'length' and T in @thread.index")
    for name, size in (asdict(tile.THREAD) | {"batch": 512, "dtype": "float16"}).items():
        code = code[code[name] == size]
    # The reader's own rows may hold only some of the thread's sizes.
    code = leading(code[code.groupby("run")["T"].transform("nunique") == len(thread)])
    card = card_named("RTX A6000")
    card = replace(card, clock_ghz=clock_ghz or card.clock_ghz)

    def milliseconds(loop: str) -> np.ndarray:
        rows = (one(code, variant=loop, T=T) for T in thread.index)
        return np.array([1e3 * kernel_seconds(row, card) for row in rows])

    model = thread.assign(
        reported=thread.fori_loop - thread.python,
        predicted=milliseconds("fori_loop") - milliseconds("Python loop"),
    )
    # Where the loops differ by under 1%, the thread's own noise would decide a relative error.
    is_clear = model.reported > model.python / 100
    return model.assign(error=(model.predicted / model.reported - 1).where(is_clear)).reset_index()


def first_thread_ratios() -> pd.DataFrame:
    """What the thread reported, as rows to draw beside ours."""
    thread = select.reported("pallas_a6000").pivot(index="T", columns="loop", values="call_ms")
    ratios = (thread.fori_loop / thread.python).reset_index(name="ratio")
    return ratios.assign(variant="fori_loop", kind="reported", device="RTX A6000, as reported")


def second_thread_ratios() -> pd.DataFrame:
    """What the thread reported, as times over `lax.scan`'s."""
    thread = select.reported("universal_transformer")
    variant = thread.strategy.replace(_THREAD_LABELS)
    return thread.assign(
        variant=variant,
        family=variant.str.removesuffix(" unroll=2"),
        unroll=np.where(variant.str.endswith("unroll=2"), 2, 1),
        ratio=thread.tokens_per_s[variant == "lax.scan"].item() / thread.tokens_per_s,
        kind="reported",
        device="Unnamed hardware, as reported",
    )


def transformer_code(results: pd.DataFrame, other_sizes: bool = False) -> pd.DataFrame:
    """Its compiled rows, less any from before CUDA graphs were counted."""
    code = results.query("experiment == 'transformer_code'")
    has_graphs = code.reindex(columns=["graph_launches"]).graph_launches.notna()
    code = code[has_graphs | (code.status != "ok")]
    return code if other_sizes else code[code.sweep != "sizes"]


def shallow_code(results: pd.DataFrame) -> pd.DataFrame:
    """The thread's depth, on an H100."""
    code = transformer_code(results).query("device == 'H100' and n == 3")
    counts = code.groupby("run").variant.transform("size")
    return select.first_case(leading(code[counts == counts.max()]))


def over_plain_scan(code: pd.DataFrame) -> pd.DataFrame:
    """Compiled rows, with the model's time over `lax.scan`'s as their ratio."""
    plain_s = code.predicted_s.where(code.variant == "lax.scan")
    ratio = code.predicted_s / plain_s.groupby(code.point).transform("max")
    return code.assign(ratio=ratio, baseline="lax.scan", kind="predicted").query("ratio > 0")


def for_cards(results: pd.DataFrame) -> pd.DataFrame:
    """Every time that a run on a card could check."""
    rows = []
    tiles = results.query("experiment == 'tile_code' and sweep in ['length', 'cards']")
    for _, code in tiles.query("status == 'ok'").iterrows():
        for card in CARDS.values():
            if card.architecture == card_named(code.device).architecture:
                seconds = kernel_seconds(code, card)
                rows.append(
                    {**code, "experiment": "tile", "card": card.name, "predicted_s": seconds}
                )
    for _, code in transformer_code(results).query("status == 'ok'").iterrows():
        rows.append({**code, "experiment": "transformer"})
    keys = [
        "experiment",
        "card",
        "variant",
        "batch",
        "dtype",
        *_SIZES["tile"],
        *_SIZES["transformer"],
    ]
    return pd.DataFrame(rows, columns=[*keys, "predicted_s", "commit"]).drop_duplicates(keys)


def scored(results: pd.DataFrame, experiment: str) -> pd.DataFrame:
    """Predictions beside the times measured on the same kind of card, at the same sizes."""
    timed = results.query("experiment == @experiment and platform == 'gpu' and status == 'ok'")
    if experiment == "tile":
        timed = timed.query("sweep == 'length'")
    keys = ["card", "variant", "batch", "dtype", *_SIZES[experiment]]
    timed = timed.assign(card=[getattr(card_of(name), "name", None) for name in timed.device])
    timed = timed.dropna(subset="card")[[*keys, "device", "seconds"]]
    blind = pd.read_csv(shipped.RESULTS / BLIND).assign(made="before any run")
    every = pd.concat([blind, for_cards(results).assign(made="since")])
    every = every.query("experiment == @experiment").drop_duplicates(keys)
    pairs = timed.astype(object).merge(every.astype(object), on=keys).drop_duplicates(keys)
    if pairs.empty:
        raise MissingError(
            "the predictions are untested, for no run here is from a card that they were made for."
        )
    return (
        pairs[["device", "variant", _SIZES[experiment][0], "made"]]
        .assign(
            **{"predicted ms": 1e3 * pairs.predicted_s, "measured ms": 1e3 * pairs.seconds},
            error=(pairs.predicted_s / pairs.seconds - 1).map("{:+.0%}".format),
        )
        .infer_objects()
    )
