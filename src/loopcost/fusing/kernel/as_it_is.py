"""The least time that a loop takes on a GPU if it does not become one kernel.

Only launches are counted, at less than any loop took on an H100 (results/prototype). A step with
much arithmetic takes longer still, so this errs towards leaving a loop alone.
"""

from jax.extend import core

from loopcost._jax import kinds, traced
from loopcost._jax.traced import TracedScan
from loopcost.fusing import sizes
from loopcost.fusing.kernel.writing_out import library_call_of
from loopcost.fusing.operations import operation_of

TRIP_S, BRANCH_S, KERNEL_S, LIBRARY_CALL_S = 5e-6, 5e-6, 0.8e-6, 8e-6
KERNELS_OF_A_SMALL_PRODUCT = 1 / 4
"""It is written out, and XLA fuses several such into one kernel."""


def least_seconds(eqn: core.JaxprEqn, unknown_trips: int) -> float:
    parts = traced.parts_run_on("cuda", eqn)
    inside = [sum(least_seconds(inner, unknown_trips) for inner in part.eqns) for part in parts]
    if kinds.is_scan(eqn):
        length = TracedScan.of(eqn).length
        return TRIP_S * trips_of_a_scan(eqn) + length * sum(inside)
    if kinds.is_while(eqn):
        return unknown_trips * (TRIP_S + sum(inside))
    if kinds.is_cond(eqn) and not kinds.is_choice_of_platform(eqn):
        return BRANCH_S + min(inside)
    operation = operation_of(eqn)
    is_written_out = bool(operation and sizes.gains_by_itself(operation, "cuda"))
    if library_call_of(eqn):
        return KERNEL_S if is_written_out else LIBRARY_CALL_S
    if kinds.is_product(eqn):
        return KERNEL_S * (KERNELS_OF_A_SMALL_PRODUCT if is_written_out else 1)
    return KERNEL_S if kinds.ends_a_fusion(eqn) else sum(inside)


def trips_of_a_scan(eqn: core.JaxprEqn) -> int:
    """The trips of the loop that XLA gets. It makes no loop of one trip."""
    length = TracedScan.of(eqn).length
    trips = length // (traced.unroll_of(eqn) or max(length, 1))
    return trips if trips > 1 else 0
