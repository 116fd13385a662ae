"""A traced while loop, and the loops that run it forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost.loops import compat, jaxprs
from loopcost.loops.body import Signature, fence
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.online import Layout
from loopcost.loops.primitives import any_lane, this_lane
from loopcost.loops.reversal import Slots

Tree = TypeVar("Tree")


def select(flag: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


class Operands(NamedTuple):
    of_cond: Leaves
    of_body: Leaves
    init: Leaves


class Trail(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    stack: Leaves
    stride: jax.Array
    steps: jax.Array
    """Those of the lane that went furthest, so that all lanes share one schedule."""
    own_steps: jax.Array


@dataclass(frozen=True)
class Until:
    """All of a while loop but its operands."""

    cond: core.ClosedJaxpr
    body: core.ClosedJaxpr
    cond_consts: int
    body_consts: int
    max_steps: int | None
    unroll: int

    @classmethod
    def of(cls, eqn: core.JaxprEqn, max_steps: int | None, unroll: int) -> "Until":
        names = "cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"
        cond, body, cond_consts, body_consts = (eqn.params[name] for name in names)
        return cls(cond, body, cond_consts, body_consts, max_steps, unroll)

    def split(self, flat: Leaves) -> Operands:
        first, second = self.cond_consts, self.cond_consts + self.body_consts
        return Operands(list(flat[:first]), list(flat[first:second]), list(flat[second:]))

    def as_a_scan(self) -> Signature:
        """Of a few steps of the body, for the one analysis of a step."""
        return Signature(self.body, self.body_consts, len(self.body.out_avals), 2, False)

    def step(self, consts: Leaves, carry: Leaves) -> Leaves:
        after = jaxprs.evaluate(self.body, [*consts, *carry])
        return fence(after) if self.unroll > 1 and compat.BARRIERS_HOLD else after

    def _goes_on(self, operands: Operands, carry: Leaves, done: jax.Array | int) -> jax.Array:
        (going,) = jaxprs.evaluate(self.cond, [*operands.of_cond, *carry])
        return jnp.asarray(going) if self.max_steps is None else going & (done < self.max_steps)

    def _trip(
        self, step: Callable[[Tree, bool], Tree], going: Callable[[Tree], jax.Array]
    ) -> Callable[[Tree], Tree]:
        """`unroll` steps. `step(held, may_be_over)` must change nothing once the loop is over."""
        # A step past the end is computed and thrown away, which spares a branch. But it could be
        # seen to happen, or never end, if it holds an effect, a callback or a loop of its own.
        names = {
            eqn.primitive.name
            for part in (self.cond, self.body)
            for eqn in compat.equations(part.jaxpr.eqns)
        }
        has_effects = bool(self.cond.effects or self.body.effects)
        must_not_run = has_effects or not names.isdisjoint({"while", *compat.CALLBACKS})

        def trip(held: Tree) -> Tree:
            held = step(held, False)
            for _ in range(self.unroll - 1):
                if must_not_run:
                    held = lax.cond(going(held), lambda h: step(h, False), lambda h: h, held)
                else:
                    held = step(held, True)
            return held

        return trip

    def run(self, operands: Operands) -> Leaves:
        """The final carry. Under `vmap`, `lax.while_loop` stops each lane."""
        if self.unroll == 1 and self.max_steps is None:
            return lax.while_loop(
                lambda carry: self._goes_on(operands, carry, 0),
                lambda carry: self.step(operands.of_body, carry),
                operands.init,
            )
        Held = tuple[jax.Array, jax.Array, Leaves]

        def step(held: Held, may_be_over: bool) -> Held:
            going, done, carry = held
            after = self.step(operands.of_body, carry)
            stepped = self._goes_on(operands, after, done + 1), done + 1, after
            return select(going, stepped, held) if may_be_over else stepped

        going = self._goes_on(operands, operands.init, 0)
        start = going, jnp.zeros_like(going, jnp.int32), operands.init
        return lax.while_loop(lambda held: held[0], self._trip(step, lambda h: h[0]), start)[2]

    def run_with_checkpoints(
        self, operands: Operands, layout: Layout, slots: Slots
    ) -> tuple[Leaves, Trail]:
        """Left to `vmap`, every step would select between two whole stacks. So this loop goes on
        while any lane does, and a lane that has stopped keeps its carry."""
        Held = tuple[jax.Array, Leaves, Trail]

        def step(held: Held, may_be_over: bool) -> Held:
            going, carry, trail = held
            stride = layout.stride_at(trail.steps, trail.stride)
            stack = slots.write(trail.stack, layout.slot_for_state(trail.steps, stride), carry)
            after, steps = self.step(operands.of_body, carry), trail.steps + 1
            stepped = self._goes_on(operands, after, steps), after, steps
            is_taken = going if may_be_over else this_lane(going)
            still_going, carry, own_steps = select(
                is_taken, stepped, (going, carry, trail.own_steps)
            )
            if may_be_over:
                steps = jnp.where(any_lane(going), steps, trail.steps)
            return still_going, carry, Trail(stack, stride, steps, own_steps)

        def any_going(held: Held) -> jax.Array:
            return any_lane(held[0])

        going = self._goes_on(operands, operands.init, 0)
        zero = jnp.zeros_like(any_lane(going), jnp.int32)
        start = going, operands.init, Trail(slots.filled(operands.init), zero + 1, zero, zero)
        _, final, trail = lax.while_loop(any_going, self._trip(step, any_going), start)
        return final, trail
