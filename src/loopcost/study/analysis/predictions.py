"""What the models predict from compiled counts, set beside the threads and beside real cards."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from loopcost import shipped
from loopcost.codegen import constants, roofline
from loopcost.codegen.cards import CARDS, Card, card_named, card_of
from loopcost.study.analysis import select
from loopcost.study.analysis.select import MissingError, leading, one
from loopcost.workloads import tile
from loopcost.workloads.layered import AUTHORS
from loopcost.workloads.shapes import TILE_SIZES, TRANSFORMER_SIZES

_THREAD_LABELS = {"python loop": "Python loop", "equinox checkpointed scan": "Equinox"}
_WHAT = ["experiment", "card", "jax", "variant"]
_KEYS = list(dict.fromkeys([*_WHAT, *TILE_SIZES, *TRANSFORMER_SIZES]))
"""The columns that say what a prediction is of. A time scores it only if they agree in all."""
_TIMES = ["predicted_s", "low_s", "high_s"]


def per_step(code: pd.DataFrame) -> pd.DataFrame:
    """The tile kernel's counts for each step. `adds` are of the kind that it leans on."""
    steps = code["T"] / code.step_rows
    adds = code[["half", "float"]].max(axis=1)
    return code.assign(adds=adds / steps, instructions=code.total / steps)


def tile_code(results: pd.DataFrame, sweep: str) -> pd.DataFrame:
    return per_step(leading(results.query("experiment == 'tile_code' and sweep == @sweep")))


def _units_seconds(code: pd.Series, card: Card) -> dict[str, float]:
    elements = code.batch * code["T"] * code["columns"]
    programs = elements / (code.block_rows * code["columns"])
    read_and_written = 2 * elements * (4 if code["dtype"] == "float32" else 2)
    return roofline.pallas_seconds_by_unit(card, code, programs, read_and_written)


def kernel_seconds(code: pd.Series, card: Card) -> float:
    """The tile kernel's time at the card's rated speeds, so that nothing in it is fitted."""
    return max(_units_seconds(code, card).values())


def _call_of_the_kernel(code: pd.Series, card: Card) -> roofline.Prediction:
    """What a timing would show, with the call and at the bandwidth that cards reach.

    The instructions stay at their rated speeds. The model's share of those also makes up for what
    a count from HLO misses, and these were counted in the machine code itself.
    """
    seconds, known = _units_seconds(code, card), constants.for_card(card)
    memory_us, arithmetic_us = 1e6 * seconds.pop("memory"), 1e6 * max(seconds.values())
    one_kernel = [[1, False, memory_us, arithmetic_us]]
    return roofline.predict_call(one_kernel, 0, 0, replace(known, arithmetic_share=1))


def _on_an_h200(code: pd.Series) -> roofline.Prediction:
    """Predictions for an H200, from code for the H100. They are one chip with other memory."""
    h100, h200 = CARDS["H100"], CARDS["H200"]
    kernels = np.array(code.kernel_table) * [1, 1, h100.bandwidth_gb_s / h200.bandwidth_gb_s, 1]
    counts = kernels.tolist(), code.graph_launches, code.host_waits
    return roofline.predict_call(*counts, constants.for_card(h200))


def _at_the_threads_sizes(results: pd.DataFrame, sweep: str) -> pd.DataFrame:
    lengths = set(select.reported("pallas_a6000")["T"])
    code = results.query("experiment == 'tile_code' and sweep == @sweep")
    code = code[code["T"].isin(lengths)]
    for name, size in (asdict(tile.THREAD) | {"batch": 512, "dtype": "float16"}).items():
        code = code[code[name] == size]
    # The reader's own rows may hold only some of the thread's sizes.
    counts = code.groupby("run")["T"].transform("nunique")
    return leading(code[counts == counts.max()])


def first_thread(results: pd.DataFrame, clock_ghz: float | None = None) -> pd.DataFrame:
    """The thread's table, with the extra time of `fori_loop` as reported and as predicted."""
    thread = select.reported("pallas_a6000").pivot(index="T", columns="loop", values="call_ms")
    code = _at_the_threads_sizes(results, "length")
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


def first_thread_ratios(results: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """The thread's ratios, and the model's, as rows to draw in one panel.

    The thread timed more than the kernel. So a predicted time is its Python loop's, as reported,
    with the gap that the model gives.
    """
    thread = select.reported("pallas_a6000").pivot(index="T", columns="loop", values="call_ms")
    card, lengths = card_named("RTX A6000"), _at_the_threads_sizes(results, "length")
    code = _at_the_threads_sizes(results, sweep).query(
        "status == 'ok' and variant != 'Python loop'"
    )

    def ratio(row: pd.Series) -> float:
        python = one(lengths, variant="Python loop", T=row["T"])
        gap_ms = 1e3 * (kernel_seconds(row, card) - kernel_seconds(python, card))
        return float(1 + gap_ms / thread.python[row["T"]])

    predicted = code.assign(ratio=code.apply(ratio, axis=1), kind="predicted")
    reported = (thread.fori_loop / thread.python)[sorted(set(code["T"]))].reset_index(name="ratio")
    reported = reported.assign(variant="fori_loop", unroll=1, kind="reported", device=card.name)
    return pd.concat([predicted, reported]).assign(baseline="Python loop")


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
        device="Reported in the thread",
    )


def transformer_code(results: pd.DataFrame) -> pd.DataFrame:
    """The transformer's compiled rows, less any from before CUDA graphs were counted."""
    code = results.query("experiment == 'transformer_code'")
    has_graphs = code.reindex(columns=["graph_launches"]).graph_launches.notna()
    return code[has_graphs | (code.status != "ok")]


def layered_code(results: pd.DataFrame) -> pd.DataFrame:
    """The author's model at the author's sizes, with any changes that look for the cause."""
    code = transformer_code(results)
    for name, size in asdict(AUTHORS).items():
        code = code if name == "n" else code[code[name] == size]
    counts = code.groupby("run").variant.transform("size")
    return leading(code[counts == counts.max()])


def one_block_code(results: pd.DataFrame) -> pd.DataFrame:
    """The compiled rows of the model of one block, at the thread's depth, on an H100."""
    code = transformer_code(results).query("device == 'H100' and n == 3 and layers == 1")
    code = code[code.sweep.isna()]
    counts = code.groupby("run").variant.transform("size")
    return select.first_case(leading(code[counts == counts.max()]))


def over_plain_scan(code: pd.DataFrame) -> pd.DataFrame:
    """Compiled rows, with the model's time over `lax.scan`'s as their ratio."""
    plain_s = code.predicted_s.where(code.variant == "lax.scan")
    ratio = code.predicted_s / plain_s.groupby(code.point).transform("max")
    return code.assign(ratio=ratio, baseline="lax.scan", kind="predicted").query("ratio > 0")


def for_cards(results: pd.DataFrame) -> pd.DataFrame:
    """Every time that a run on a card could check, with its range."""
    rows = []

    def add(code: pd.Series, experiment: str, card: str, prediction: roofline.Prediction) -> None:
        times = prediction.seconds, *constants.errors().range_of(*prediction)
        about = {"experiment": experiment, "card": card}
        rows.append({**code, **about, **dict(zip(_TIMES, times, strict=True))})

    tiles = results.query("experiment == 'tile_code' and sweep in ['length', 'cards']")
    for _, code in tiles.query("status == 'ok'").iterrows():
        for card in CARDS.values():
            if card.architecture == card_named(code.device).architecture:
                add(code, "tile", card.name, _call_of_the_kernel(code, card))
    unchanged = transformer_code(results).query("change.isna()")
    has_kernels = unchanged.reindex(columns=["kernel_table"]).kernel_table.notna()
    for _, code in unchanged[has_kernels].iterrows():
        add(code, "transformer", code.card, roofline.Prediction(code.predicted_s, code["limit"]))
        # The model of one block fills the card, so on an H200 it has another batch.
        if code.card == "H100" and code.layers > 1:
            add(code, "transformer", "H200", _on_an_h200(code))
    found = pd.DataFrame(rows, columns=[*_KEYS, *_TIMES, "commit"])
    return _comparable(found).drop_duplicates(_KEYS)


def _comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with their keys as text, since a table holds 7 as 7.0 if any other row lacks that
    size."""

    def text(value: object) -> str:
        is_number = isinstance(value, int | float)
        return "" if pd.isna(value) else f"{value:.0f}" if is_number else str(value)

    return rows.assign(**{key: rows[key].map(text).astype(object) for key in _KEYS})


def _timed_on_cards(results: pd.DataFrame) -> pd.DataFrame:
    timed = results.query("platform == 'gpu' and kind == 'measured' and seconds > 0")
    timed = timed.query(
        "(experiment == 'transformer' and not devices > 1) "
        "or (experiment == 'tile' and sweep == 'length')"
    )
    timed = timed.assign(card=[getattr(card_of(name), "name", None) for name in timed.device])
    return _comparable(timed.dropna(subset="card"))[[*_KEYS, "device", "seconds"]]


def _blind() -> pd.DataFrame:
    return _comparable(pd.read_csv(shipped.PREDICTIONS, dtype={"jax": str}))


def kept_blind(results: pd.DataFrame) -> pd.DataFrame:
    """What `results/predictions.csv` should hold. A row follows the model until a card has run it.

    Then it stays as it was, or stays out if there was none, so every row in the file is blind.
    """
    timed = pd.MultiIndex.from_frame(_timed_on_cards(results)[_KEYS])

    def has_run(rows: pd.DataFrame) -> np.ndarray:
        return pd.MultiIndex.from_frame(rows[_KEYS]).isin(timed)

    old, new = _blind(), for_cards(results)
    return pd.concat([old[has_run(old)], new[~has_run(new)]], ignore_index=True)


def scored(results: pd.DataFrame, experiment: str) -> pd.DataFrame:
    """Predictions beside the times measured on the same card, with the same JAX and sizes."""
    made = [_blind().assign(made="before it ran"), for_cards(results).assign(made="since")]
    every = pd.concat(made).query("experiment == @experiment").drop_duplicates(_KEYS)
    pairs = _timed_on_cards(results).merge(every, on=_KEYS).drop_duplicates(_KEYS)
    if pairs.empty:
        raise MissingError(
            "these predictions are untested, for no run here has a card, a JAX and sizes that they "
            "were made for."
        )
    sizes = ["T"] if experiment == "tile" else ["layers", "n"]
    return pairs[["device", "jax", "variant", *sizes, "made"]].assign(
        **{"predicted ms": 1e3 * pairs.predicted_s, "measured ms": 1e3 * pairs.seconds},
        error=(pairs.predicted_s / pairs.seconds - 1).map("{:+.0%}".format),
        **{"in its range": np.where(pairs.seconds.between(pairs.low_s, pairs.high_s), "yes", "no")},
    )
