"""What the models predict from compiled counts, set beside the first thread and beside a card."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from loopcost.codegen import constants, roofline
from loopcost.codegen.cards import Card, card_named
from loopcost.study.analysis import select, threads
from loopcost.study.analysis.select import leading, one
from loopcost.workloads import tile
from loopcost.workloads.layered import AUTHORS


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


def call_of_the_kernel(code: pd.Series, card: Card) -> roofline.Prediction:
    """What a timing would show, with the call and at the bandwidth that cards reach.

    The instructions stay at their rated speeds. The model's share of those also makes up for what
    a count from HLO misses, and these were counted in the machine code itself.
    """
    seconds, known = _units_seconds(code, card), constants.for_card(card)
    memory_us, arithmetic_us = 1e6 * seconds.pop("memory"), 1e6 * max(seconds.values())
    one_kernel = [[1, False, memory_us, arithmetic_us]]
    return roofline.predict_call(one_kernel, 0, 0, replace(known, arithmetic_share=1))


def _at_the_threads_sizes(results: pd.DataFrame) -> pd.DataFrame:
    lengths = set(threads.first().index)
    code = results.query("experiment == 'tile_code' and sweep == 'length'")
    code = code[code["T"].isin(lengths)]
    for name, size in (asdict(tile.THREAD) | {"batch": 512, "dtype": "float16"}).items():
        code = code[code[name] == size]
    # The reader's own rows may hold only some of the thread's sizes.
    counts = code.groupby("run")["T"].transform("nunique")
    return leading(code[counts == counts.max()])


def first_thread(results: pd.DataFrame, clock_ghz: float | None = None) -> pd.DataFrame:
    """The thread's table, with the extra time of `fori_loop` as reported and as predicted."""
    thread = threads.first()
    code = _at_the_threads_sizes(results)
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
