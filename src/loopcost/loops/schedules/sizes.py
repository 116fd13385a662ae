"""The bytes of the parts that schedules are made of."""

from dataclasses import dataclass
from functools import cached_property

from loopcost._jax import kinds, versions
from loopcost.loops.body import Body
from loopcost.loops.memory import model
from loopcost.loops.memory.analysis import StepAnalysis
from loopcost.loops.schedules.units import Units

POSITION_BYTES = 4
"""A step that fetches its own slice of `xs` saves its position, which takes this many bytes."""
SLICE_WORTH_FETCHING = 1 / 8
"""A slice of `xs` is fetched again if it is over this share of a step's residuals, and else
saved."""


@dataclass(frozen=True)
class Sizes:
    body: Body
    step: StepAnalysis
    units: Units
    accumulates_weights: bool
    """Whether weights reach the steps through accumulators. It is False until it is known which
    weights have a derivative, since an accumulator for another would make each step save a copy."""

    @cached_property
    def fetches_xs_again(self) -> bool:
        """Whether the backward pass reads `xs` again instead of saving its slices.

        That takes a checkpoint whose policy saves all else. It would overrule any checkpoint inside
        the step, and that of `jax_remat3` takes no such policy.
        """
        is_worth_it = self.step.x_bytes > SLICE_WORTH_FETCHING * self.step.residual_bytes
        is_possible = not versions.has_next_checkpoint()
        return is_worth_it and is_possible and not kinds.may_have_checkpoints(self.body.jaxpr)

    @property
    def checkpoint(self) -> int:
        return self.step.carry_bytes_to_restart + POSITION_BYTES

    @property
    def open_unit(self) -> int:
        """What a unit holds from when it is computed until it is reversed."""
        step = self.step
        each = step.residual_bytes + 2 * step.y_bytes + POSITION_BYTES
        if self.units.is_hoisted:
            # All that a step makes, saved or not, is made for the whole chunk at once, in both
            # passes. So are its carry, that carry's cotangent, and the drive of `chunk_loop.py`.
            each += 2 * (step.forward_peak_bytes + step.x_bytes) + 3 * step.carry_bytes
        elif not self.fetches_xs_again:
            each += step.x_bytes
        return self.units.size * each

    def loops(self, levels: int) -> int:
        """The bytes that the loops around the innermost hold.

        Each has a carry and a cotangent of its own.
        """
        own_gradient = 0 if self.accumulates_weights else self.step.weight_bytes
        return (2 * self.step.carry_bytes + own_gradient) * levels

    @property
    def outputs(self) -> int:
        return self.units.length * self.step.y_bytes

    def joining(self, *counts: int) -> int:
        """The bytes of the second copy of `ys` that joins the outputs of several loops, or of a
        remainder."""
        loops = [count for count in counts if count]
        has_remainder = any(count % min(self.units.unroll, count) for count in loops)
        joins_two_loops = len(loops) > 1 or has_remainder or self.units.rest > 0
        return self.outputs if joins_two_loops else 0

    @property
    def fixed(self) -> int:
        """What any schedule needs: the work of the steps in a trip, `ys` and their cotangent."""
        own_gradient = 0 if self.accumulates_weights else self.step.weight_bytes
        return model.work_bytes(self.step, self.units.written_out) + own_gradient + 2 * self.outputs
