"""A scan, cut into the units that a schedule counts: steps, blocks of them, or hoisted chunks."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax

from loopcost.loops import compat, hoist
from loopcost.loops.body import Body
from loopcost.loops.setting import Setting
from loopcost.loops.step import Step, may_have_checkpoints
from loopcost.loops.stretches import Stretch, Stretches

POSITION_BYTES = 4
"""A step that fetches its own slice of `xs` saves where it was."""
COUNTER_BYTES = 1024
"""For the counters and flags of all the loops, each of which takes a buffer."""


def near_divisor(count: int, size: int) -> int:
    """Chunks that divide the length need no second copy of the body for a remainder."""
    return next((k for k in range(size, size // 2, -1) if count % k == 0), size)


def unit_size(setting: Setting, length: int, hoisted: bool) -> int:
    if hoisted and setting.block == 1:
        return near_divisor(length, max(math.isqrt(length), min(length, 4)))
    return setting.block


@dataclass(frozen=True)
class Units:
    unfenced: Body
    step: Step
    setting: Setting
    hoisted: bool
    """Whether work does move. `setting.hoist` only asks for it."""
    taps_weights: bool = True
    """False if it is not yet known which weights have a derivative. A tap on one that has none
    would hide that it is the same at every step, and each step would save a copy."""

    @property
    def size(self) -> int:
        return unit_size(self.setting, self.unfenced.length, self.hoisted)

    @property
    def count(self) -> int:
        """The whole units. The `rest` of the steps come after them."""
        return self.unfenced.length // self.size

    @property
    def rest(self) -> int:
        return self.unfenced.length % self.size

    @property
    def _is_a_loop(self) -> bool:
        """With `hoist`, a unit is itself a loop, and `unroll` applies inside it."""
        return self.setting.hoist and self.size > 1

    @property
    def unroll(self) -> int:
        """The units in one trip."""
        return 1 if self._is_a_loop else self.setting.unroll

    @property
    def _written_out(self) -> int:
        return self.setting.unroll if self._is_a_loop else self.setting.unroll * self.size

    # What they hold.

    @cached_property
    def _fetches_xs_again(self) -> bool:
        """That takes a checkpoint with a policy, which would overrule any inside the step."""
        worth_it = 8 * self.step.x > self.step.saved
        return worth_it and not may_have_checkpoints(self.unfenced.jaxpr)

    @property
    def checkpoint_bytes(self) -> int:
        return self.step.needed_by_many + POSITION_BYTES

    @property
    def open_bytes(self) -> int:
        """What a unit holds from when it is computed until it is reversed."""
        step = self.step
        each = step.saved + 2 * step.y + POSITION_BYTES
        if (
            self.hoisted
        ):  # All that a step makes, saved or not, is made for the whole chunk at once.
            each += 2 * step.forward_peak + 3 * step.carry + 2 * step.x
        elif not self._fetches_xs_again:
            each += step.x
        return self.size * each

    def loop_bytes(self, levels: int) -> int:
        """Each level of loop around the innermost holds a carry and a cotangent of its own."""
        own_gradient = 0 if self.taps_weights else self.step.weights
        return (2 * self.step.carry + own_gradient) * levels

    @property
    def output_bytes(self) -> int:
        return self.unfenced.length * self.step.y

    def joining_bytes(self, *counts: int) -> int:
        """A second copy of `ys`, if there are several such loops, or a remainder."""
        loops = [count for count in counts if count]
        has_remainder = any(count % min(self.unroll, count) for count in loops)
        joins_two_loops = len(loops) > 1 or has_remainder or self.rest > 0
        return self.output_bytes if joins_two_loops else 0

    @property
    def fixed_bytes(self) -> int:
        """What any schedule needs: the work of the steps in a trip, `ys` and their cotangent."""
        step = self.step
        # While steps are only advanced, the gradients so far wait beside the carry.
        advancing = 2 * step.carry + step.weights + step.forward_peak
        first = max(step.peak, advancing) - step.saved  # A schedule counts what is saved.
        # XLA may order a step otherwise, and copy a carry that it cannot update in place.
        first += step.forward_peak // 8 + step.carry
        # XLA is free to start on all the steps that are written out.
        others = (self._written_out - 1) * max(step.peak - step.weights, 0)
        if not self.taps_weights:
            others += step.weights
        return first + others + 2 * self.output_bytes + COUNTER_BYTES

    # How they are built.

    @cached_property
    def body(self) -> Body:
        return replace(self.unfenced, fenced=self._written_out > 1 and compat.BARRIERS_HOLD)

    @cached_property
    def stretches(self) -> Stretches:
        return Stretches(self.body)

    def of_steps(self, steps: int, body: Body) -> Stretch:
        if self.hoisted:
            unroll, varying = self.setting.unroll, self.step.varying_carry
            return partial(hoist.hoisted, body, steps, unroll, varying)
        if self._is_a_loop:
            return Stretches(body).repeat(body.step, steps, self.setting.unroll)
        return Stretches(body).written_out(steps)

    @cached_property
    def unit(self) -> Stretch:
        return self.of_steps(self.size, self.body)

    def saving_all(self, stretch: Stretch) -> Stretch:
        """`stretch`, saving what it makes but, where it can, not its slices of `xs`."""
        if not self._fetches_xs_again:
            return stretch
        return self.stretches.saving(stretch, jax.checkpoint_policies.everything_saveable)

    def open_loop(self, count: int) -> Stretch:
        """A loop over units that recomputes nothing."""
        return self.stretches.repeat(self.saving_all(self.unit), count, self.unroll)
