"""A kernel's time from its counts and a card's rated speeds. Nothing is fitted.

The model assumes that the card holds its boost clock, that every multiprocessor is busy, and that
the units overlap perfectly, so that the busiest one sets the time.
"""

from collections.abc import Mapping

from loopcost.codegen.cards import Card
from loopcost.codegen.constants import Constants

WARP, SCHEDULERS = 32, 4
THREADS_PER_PROGRAM = 4 * WARP


def kernel_seconds(
    card: Card, constants: Constants, flops: Mapping[str, int], bytes_moved: int
) -> dict[str, float]:
    """What memory and arithmetic each need. `flops` are by a product's element type."""
    cycles_per_s = 1e9 * card.multiprocessors * card.clock_ghz
    plain, tensor = 2 * cycles_per_s * card.float_results_per_cycle, constants.tensor_flops_per_s
    double = 2 * cycles_per_s * card.double_results_per_cycle
    # The tensor cores of the data-centre parts take float64 products, at twice the plain rate.
    rates = {"f64": 2 * double if card.is_for_data_centres else double, "other f64": double}
    rates |= {"f16": tensor}
    rates |= dict.fromkeys(["s8", "u8"], 2 * tensor)
    if card.capability >= (8, 0):
        rates |= {"bf16": tensor, "f32": tensor / 2}
    if card.capability >= (8, 9):
        rates |= dict.fromkeys(["f8e4m3fn", "f8e5m2"], 2 * tensor)
    return {
        "memory_s": bytes_moved / constants.bytes_per_s,
        "arithmetic_s": sum(count / rates.get(kind, plain) for kind, count in flops.items()),
    }


def limits(
    card: Card, counts: Mapping[str, float], programs: int, bytes_moved: int
) -> dict[str, float]:
    """The seconds that each unit needs for its share. `counts` are those of one thread."""
    cycles_per_thread = {
        "half arithmetic": 2 * counts["half"] / card.half_results_per_cycle,
        "float arithmetic": counts["float"] / card.float_results_per_cycle,
        "conversion": counts["conversion"] / card.conversions_per_cycle,
        "issue": counts["total"] / (SCHEDULERS * WARP),
    }
    threads = programs * THREADS_PER_PROGRAM / card.multiprocessors
    seconds = {unit: c * threads / (card.clock_ghz * 1e9) for unit, c in cycles_per_thread.items()}
    return seconds | {"memory": bytes_moved / (card.bandwidth_gb_s * 1e9)}
