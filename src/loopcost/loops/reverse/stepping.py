"""The loops that run a traced while loop forward, with checkpoints or without."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from loopcost._jax import jaxprs, kinds, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.primitives import any_in_batch, if_batched
from loopcost._jax.traced import TracedWhile, WhileOperands
from loopcost.loops.body import barrier
from loopcost.loops.reverse.online import Layout
from loopcost.loops.reverse.reversal import Slots

Tree = TypeVar("Tree")


def select(flag: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


class Trail(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    stride: jax.Array
    steps: jax.Array
    """The steps taken. Under `vmap` it is the most that any element took, so that all share a
    schedule."""
    own_steps: jax.Array
    stack: Leaves

    @classmethod
    def of(cls, leaves: Leaves) -> "Trail":
        stride, steps, own_steps, *stack = leaves
        return cls(stride, steps, own_steps, stack)


@dataclass(frozen=True)
class Stepping:
    loop: TracedWhile
    max_steps: int | None
    unroll: int

    @property
    def has_barriers(self) -> bool:
        return self.unroll > 1 and versions.BARRIERS_HOLD

    def step(self, consts: Leaves, carry: Leaves) -> Leaves:
        after = jaxprs.evaluate(self.loop.body, [*consts, *carry])
        return barrier(after) if self.has_barriers else after

    def _goes_on(self, operands: WhileOperands, carry: Leaves, done: jax.Array | int) -> jax.Array:
        (going,) = jaxprs.evaluate(self.loop.cond, [*operands.of_cond, *carry])
        return jnp.asarray(going) if self.max_steps is None else going & (done < self.max_steps)

    def _trip(
        self, step: Callable[[Tree, bool], Tree], going: Callable[[Tree], jax.Array]
    ) -> Callable[[Tree], Tree]:
        """One trip of a loop, which takes `unroll` steps.

        `step(held, may_be_over)` must change nothing once the loop is over.
        """
        # A step past the end is computed and thrown away, which spares a branch. But it could be
        # seen to happen, or never end, if it holds an effect, a callback or a loop of its own
        # (as in https://github.com/jax-ml/jax/issues/2947).
        parts = self.loop.cond, self.loop.body
        must_not_run = any(part.effects for part in parts) or any(
            kinds.holds(kind, *parts) for kind in (kinds.is_while, kinds.is_callback)
        )

        def trip(held: Tree) -> Tree:
            held = step(held, False)
            for _ in range(self.unroll - 1):
                if must_not_run:
                    held = lax.cond(going(held), lambda h: step(h, False), lambda h: h, held)
                else:
                    held = step(held, True)
            return held

        return trip

    def run(self, operands: WhileOperands) -> Leaves:
        """The final carry. Under `vmap`, `lax.while_loop` stops each element."""
        if self.unroll == 1 and self.max_steps is None:
            return lax.while_loop(
                lambda carry: self._goes_on(operands, carry, 0),
                lambda carry: self.step(operands.of_body, carry),
                operands.carry,
            )
        Held = tuple[jax.Array, jax.Array, Leaves]

        def step(held: Held, may_be_over: bool) -> Held:
            going, done, carry = held
            after = self.step(operands.of_body, carry)
            stepped = self._goes_on(operands, after, done + 1), done + 1, after
            return select(going, stepped, held) if may_be_over else stepped

        going = self._goes_on(operands, operands.carry, 0)
        start = going, jnp.zeros_like(going, jnp.int32), operands.carry
        return lax.while_loop(lambda held: held[0], self._trip(step, lambda h: h[0]), start)[2]

    def run_with_checkpoints(
        self, operands: WhileOperands, layout: Layout, slots: Slots
    ) -> tuple[Leaves, Trail]:
        """The final carry, and the checkpoints on the way.

        Under `vmap` JAX would select between two whole stacks at every step. So this loop goes on
        while any element does, and a stopped one keeps its carry.
        """
        Held = tuple[jax.Array, Leaves, Trail]

        def step(held: Held, may_be_over: bool) -> Held:
            going, carry, trail = held
            stride = layout.stride_at(trail.steps, trail.stride)
            stack = slots.write(trail.stack, layout.slot_for_state(trail.steps, stride), carry)
            after, steps = self.step(operands.of_body, carry), trail.steps + 1
            stepped = self._goes_on(operands, after, steps), after, steps
            is_taken = going if may_be_over else if_batched(going)
            still_going, carry, own_steps = select(
                is_taken, stepped, (going, carry, trail.own_steps)
            )
            if may_be_over:
                steps = jnp.where(any_in_batch(going), steps, trail.steps)
            return still_going, carry, Trail(stride, steps, own_steps, stack)

        def any_going(held: Held) -> jax.Array:
            return any_in_batch(held[0])

        going = self._goes_on(operands, operands.carry, 0)
        zero = jnp.zeros_like(any_in_batch(going), jnp.int32)
        start = going, operands.carry, Trail(zero + 1, zero, zero, slots.filled(operands.carry))
        _, final, trail = lax.while_loop(any_going, self._trip(step, any_going), start)
        return final, trail
