"""Stretches of consecutive steps, and the ways to make longer ones from shorter ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from loopcost.loops import compat
from loopcost.loops.body import Body, State
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.setting import Policy

Stretch = Callable[[State], tuple[State, Leaves]]
"""Takes some steps, and returns their outputs stacked in the order of `xs`."""


def merge_leading_axes(ys: Leaves) -> Leaves:
    return [y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) for y in ys]


@dataclass(frozen=True)
class Stretches:
    """Builds the stretches of one body."""

    body: Body

    def chain(self, *stretches: Stretch) -> Stretch:
        """One stretch after another, in straight-line code."""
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

    def written_out(self, count: int) -> Stretch:
        return self.chain(*[self.body.step] * count)

    def repeat(self, stretch: Stretch, count: int, unroll: int) -> Stretch:
        """A loop that saves whatever the gradient of `stretch` needs."""
        unroll = min(unroll, count)

        def loop(state: State, length: int, unroll: int) -> tuple[State, Leaves]:
            state, ys = lax.scan(
                lambda state, _: stretch(state), state, None, length, self.body.reverse, unroll
            )
            return state, merge_leading_axes(ys)

        # Left to `lax.scan`, a remainder would be cut off everything saved, which copies it.
        rest = count % unroll
        main = functools.partial(loop, length=count - rest, unroll=unroll)
        return self.chain(main, functools.partial(loop, length=rest, unroll=1)) if rest else main

    def checkpointed(self, stretch: Stretch, count: int, unroll: int, policy: Policy) -> Stretch:
        """A loop that saves the state before each `stretch`, and what `policy` allows."""
        # Once no loop separates a recomputation from the original, only a barrier stops XLA from
        # merging the two.
        if not compat.BARRIERS_HOLD:
            unroll = min(unroll, max(count // 2, 1))
        barrier = unroll > 1 or count == 1
        return self.repeat(self.saving(stretch, policy, barrier), count, unroll)

    def saving(self, stretch: Stretch, policy: Policy, barrier: bool = False) -> Stretch:
        """`stretch`, saving for its gradient only its first state and what `policy` allows."""
        sparing = policy and self.body.sparing_xs(policy)
        return compat.checkpoint(stretch, prevent_cse=barrier, policy=sparing)
