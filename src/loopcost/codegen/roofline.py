"""The time of a call, from what its kernels do and from the speeds that a card reaches.

Within a kernel the units overlap perfectly, so the busiest one sets the time. Kernels run one after
another, every multiprocessor is busy, and caches are ignored.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopcost.codegen.cards import Card
from loopcost.codegen.constants import Constants
from loopcost.codegen.work import Work
from loopcost.fusing.kernel.team import WARP
from loopcost.fusing.kernel.timing import SCHEDULERS

THREADS_PER_PROGRAM = 4 * WARP
HALF_INSTRUCTIONS_PER_CYCLE = 64
"""What a multiprocessor's float16 pipe takes of `HADD2`, `HMUL2` and `HFMA2`.

An A100 or H100 is rated at twice this, for `HFMA2.MMA` goes to a second pipe. The assembler sends
every other sum of two tiles there, but none that adds one scalar to a tile, as the study's do.
"""
LAUNCHES, WAITS, THE_CALL = "launches", "waits for the host", "the call itself"
MEMORY, ARITHMETIC = "memory traffic", "arithmetic"


class RatedKernel(NamedTuple):
    """The microseconds that a kernel's traffic and arithmetic need, at the card's rated speeds."""

    in_a_graph: bool
    memory_us: float = 0
    arithmetic_us: float = 0


KernelTable = Sequence[Sequence[float]]
"""A row for each kernel: how often it runs in a call, and then its `RatedKernel`. It depends on
none of the fitted `Constants`, so a stored table can be priced again when those change."""


def _product_rates(card: Card) -> dict[str, float]:
    """Operations a second, by a product's element type. "other" is that of the FP32 cores."""
    cycles_per_s = 1e9 * card.multiprocessors * card.clock_ghz
    tensor, double = card.tensor_tflops * 1e12, 2 * cycles_per_s * card.double_results_per_cycle
    rates = {"other": 2 * cycles_per_s * card.float_results_per_cycle, "f16": tensor}
    # The tensor cores of the data-centre parts take float64 products, at twice the FP64 cores'.
    rates["f64"] = 2 * double if card.is_for_data_centres else double
    rates |= dict.fromkeys(["s8", "u8"], 2 * tensor)
    if card.capability >= (8, 0):
        rates |= {"bf16": tensor, "f32": tensor / 2}
    if card.capability >= (8, 9):
        rates |= dict.fromkeys(["f8e4m3fn", "f8e5m2"], 2 * tensor)
    return rates


def at_rated_speeds(card: Card, work: Work, in_a_graph: bool) -> RatedKernel:
    rates = _product_rates(card)
    cycles = max(
        work.instructions["issued"] / (SCHEDULERS * WARP),
        work.instructions["float"] / card.float_results_per_cycle,
        work.instructions["double"] / card.double_results_per_cycle,
    )
    products_s = sum(n / rates.get(kind, rates["other"]) for kind, n in work.products.items())
    arithmetic_s = max(products_s, cycles / (1e9 * card.multiprocessors * card.clock_ghz))
    seconds = work.bytes_moved / (card.bandwidth_gb_s * 1e9), arithmetic_s
    # Rounded, so that kernels of about one size share a row of a table.
    return RatedKernel(in_a_graph, *(round(float(f"{1e6 * s:.3g}"), 2) for s in seconds))


def seconds_by_limit(
    kernels: KernelTable, graph_launches: float, host_waits: float, constants: Constants
) -> dict[str, float]:
    """The time of some kernels, split by what limits each. The call around them is not in it."""
    count, in_a_graph, memory_us, arithmetic_us = np.reshape(kernels, (-1, 4)).T
    memory_s = 1e-6 * memory_us / constants.bandwidth_share
    arithmetic_s = 1e-6 * arithmetic_us / constants.arithmetic_share
    busy_s = np.maximum(memory_s, arithmetic_s)
    # The host launches the next kernel while this one runs, so only the longer of the two counts.
    launch_s = np.where(in_a_graph, 0, constants.launch_s)
    idle_s = np.maximum(launch_s - busy_s, constants.graph_kernel_s)
    return {
        LAUNCHES: float(count @ idle_s + graph_launches * constants.graph_launch_s),
        MEMORY: float(count @ np.where(memory_s >= arithmetic_s, busy_s, 0)),
        ARITHMETIC: float(count @ np.where(memory_s < arithmetic_s, busy_s, 0)),
        WAITS: host_waits * constants.wait_s,
    }


class Prediction(NamedTuple):
    seconds: float
    limit: str
    """What takes the largest share of the time."""


def predict_call(
    kernels: KernelTable, graph_launches: float, host_waits: float, constants: Constants
) -> Prediction:
    seconds = seconds_by_limit(kernels, graph_launches, host_waits, constants)
    seconds[THE_CALL] = constants.call_s
    return Prediction(sum(seconds.values()), max(seconds, key=seconds.__getitem__))


def pallas_seconds_by_unit(
    card: Card, counts: Mapping[str, float], programs: int, bytes_moved: int
) -> dict[str, float]:
    """The seconds that each unit needs for a Pallas kernel, at its rated speed.

    `counts` are the instructions of one thread, read from the kernel's own machine code.
    """
    cycles_per_thread = {
        "half arithmetic": counts["half"] / HALF_INSTRUCTIONS_PER_CYCLE,
        "float arithmetic": counts["float"] / card.float_results_per_cycle,
        "conversion": counts["conversion"] / card.conversions_per_cycle,
        "issue": counts["total"] / (SCHEDULERS * WARP),
    }
    threads = programs * THREADS_PER_PROGRAM / card.multiprocessors
    seconds = {unit: c * threads / (card.clock_ghz * 1e9) for unit, c in cycles_per_thread.items()}
    return seconds | {"memory": bytes_moved / (card.bandwidth_gb_s * 1e9)}
