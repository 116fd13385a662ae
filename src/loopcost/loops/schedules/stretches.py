"""Stretches of consecutive steps, and the ways to make longer ones from shorter ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from loopcost._jax import autodiff, versions
from loopcost._jax.leaves import Leaves
from loopcost.loops.body import Body, State
from loopcost.loops.hoisting import hoist
from loopcost.loops.memory.analysis import StepAnalysis
from loopcost.loops.options import Policy
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.units import Units

Stretch = Callable[[State], tuple[State, Leaves]]
"""A stretch takes some steps from a state. It returns the next state, and their outputs stacked in
the order of `xs`."""


def merge_leading_axes(ys: Leaves) -> Leaves:
    return [y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) for y in ys]


@dataclass(frozen=True)
class Stretches:
    """Builds the stretches of one body."""

    body: Body
    step: StepAnalysis
    units: Units
    fetches_xs_again: bool
    policy: Policy
    """What a checkpointed unit may save."""
    scan: Callable[..., tuple]
    """`loopcost.scan`, for a schedule whose higher derivatives are those of another scan."""

    @classmethod
    def of(cls, sizes: Sizes, policy: Policy, scan: Callable[..., tuple]) -> "Stretches":
        has_barriers = sizes.units.written_out > 1 and versions.BARRIERS_HOLD
        body = replace(sizes.body, has_barriers=has_barriers)
        return cls(body, sizes.step, sizes.units, sizes.fetches_xs_again, policy, scan)

    def reading(self, inputs: Leaves) -> "Stretches":
        return replace(self, body=self.body.reading(inputs))

    def of_steps(self, steps: int) -> Stretch:
        """The stretch that writes out so many steps: one unit, or the steps after the last full
        unit."""
        unroll = self.units.unroll_inside
        if self.units.is_hoisted:
            unroll = unroll or self.units.unroll
            return functools.partial(
                hoist.hoisted, self.body, steps, unroll, self.step.varying_carry
            )
        if unroll:
            return self.repeat(self.body.step, steps, unroll)
        return self.chain(*[self.body.step] * steps)

    @functools.cached_property
    def unit(self) -> Stretch:
        return self.of_steps(self.units.size)

    def saving_all(self, stretch: Stretch) -> Stretch:
        """`stretch`, saving all that it makes for the gradient, but where it can not its slices of
        `xs`."""
        if not self.fetches_xs_again:
            return stretch
        return self.saving(stretch, jax.checkpoint_policies.everything_saveable)

    def open_loop(self, count: int) -> Stretch:
        """A loop over units that recomputes nothing."""
        return self.repeat(self.saving_all(self.unit), count, self.units.unroll)

    def chain(self, *stretches: Stretch) -> Stretch:
        """The stretch that takes these one after another, in straight-line code."""
        if len(stretches) == 1:
            return stretches[0]

        def run(state: State) -> tuple[State, Leaves]:
            outputs = []
            for stretch in stretches:
                state, ys = stretch(state)
                outputs.append(ys)
            ordered = outputs[:: self.body.stride]
            return state, [jnp.concatenate(parts) for parts in zip(*ordered, strict=True)]

        return run

    def repeat(self, stretch: Stretch, count: int, unroll: int) -> Stretch:
        """A loop that saves whatever the gradient of `stretch` needs."""
        unroll = min(unroll, count)

        def loop(state: State, length: int, unroll: int) -> tuple[State, Leaves]:
            state, ys = lax.scan(
                lambda state, _: stretch(state), state, None, length, self.body.reverse, unroll
            )
            return state, merge_leading_axes(ys)

        # JAX 0.12.1's `lax.scan` would cut a remainder off everything saved, which copies it.
        rest = count % unroll
        main = functools.partial(loop, length=count - rest, unroll=unroll)
        return self.chain(main, functools.partial(loop, length=rest, unroll=1)) if rest else main

    def checkpointed(self, stretch: Stretch, count: int, unroll: int, policy: Policy) -> Stretch:
        """A loop that saves the state before each `stretch`, and what `policy` allows."""
        # Once no loop separates a recomputation from the original, only a barrier stops XLA from
        # merging the two.
        if not versions.BARRIERS_HOLD:
            unroll = min(unroll, max(count // 2, 1))
        barrier = unroll > 1 or count == 1
        return self.repeat(self.saving(stretch, policy, barrier), count, unroll)

    def saving(self, stretch: Stretch, policy: Policy, barrier: bool = False) -> Stretch:
        """`stretch`, saving for its gradient only its first state and what `policy` allows."""
        sparing = policy and self.body.without_slices_of_xs(policy)
        return autodiff.checkpoint(stretch, prevent_cse=barrier, policy=sparing)
