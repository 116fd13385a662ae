"""The bytes that a loop's gradient holds under any schedule. A schedule adds what it keeps."""

from loopcost._jax import avals
from loopcost.loops.memory.analysis import StepAnalysis

COUNTER_BYTES = 3072
"""An allowance for the counters and flags of all loops and branches, each of which takes a
buffer."""
REORDERING_SHARE = 8
"""XLA may order a step otherwise than JAX does. The step's peak, divided by this, allows for
that."""
WIDENING = 3
"""A CPU computes on 16-bit floats as 32-bit ones, and may hold a whole stack in both widths."""


def work_bytes(step: StepAnalysis, written_out: int) -> int:
    """The bytes that the steps of one trip work in, apart from the residuals of the first."""
    # While steps are only advanced, the gradients so far wait beside the carry.
    advancing = 2 * step.carry_bytes + step.weight_bytes + step.forward_peak_bytes
    first = max(step.peak_bytes, advancing) - step.residual_bytes
    # XLA copies a carry that it cannot update in place: https://github.com/openxla/xla/issues/20440.
    first += step.forward_peak_bytes // REORDERING_SHARE + step.carry_bytes
    # It is free to start on all the steps that are written out.
    others = (written_out - 1) * max(step.peak_bytes - step.weight_bytes, 0)
    return first + others + COUNTER_BYTES


def widening(step: StepAnalysis) -> int:
    """How many bytes the device may hold for each that the types show."""
    return WIDENING if step.keeps_narrow_floats and avals.tracing_for_a_cpu() else 1
