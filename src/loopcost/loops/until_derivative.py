"""The derivative of a while loop: JAX's own in forward mode, and from checkpoints in reverse."""

from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.loops import jaxprs, reversal
from loopcost.loops.body import fence
from loopcost.loops.compat import BARRIERS_HOLD
from loopcost.loops.jaxprs import Leaves, Mask, fill, keep_only, present
from loopcost.loops.linear import Operands as LinearOperands
from loopcost.loops.linear import linear_map
from loopcost.loops.online import Layout, Progress
from loopcost.loops.primitives import batch_first, forward_mode_only, this_lane
from loopcost.loops.reversal import Reversal, Slots
from loopcost.loops.step import Step
from loopcost.loops.until import Operands, Trail, Until, select

REFUSAL = (
    "loopcost.while_loop has no gradient of a derivative; take the outer one in forward mode, as "
    "jax.hessian and jax.jacfwd do"
)


class _Gradients(NamedTuple):
    consts: Leaves
    carry: Leaves


@dataclass(frozen=True)
class Derivative:
    loop: Until
    step: Step
    layout: Layout
    slots: Slots
    varying: Mask
    """Which of the body's constants, and then of the first carry, have a tangent."""

    def __call__(self, operands: Operands, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """The final carry and its tangents. `tangents` are those that `varying` marks."""
        final, trail = self.loop.run_with_checkpoints(operands, self.layout, self.slots)
        final = batch_first(forward_mode_only(final, REFUSAL))
        saved, structure = jax.tree.flatten((operands, trail))

        def forward(saved: Leaves, tangents: Leaves) -> Leaves:
            return self._pushed_forward(jax.tree.unflatten(structure, saved)[0], tangents)

        def transpose(saved: Leaves, cotangents: Leaves) -> Leaves:
            operands, trail = jax.tree.unflatten(structure, saved)
            return self._pulled_back(operands, trail, cotangents)

        inputs = list(compress([*operands.of_body, *operands.init], self.varying))
        outputs = list(compress(final, self.step.varying_carry))
        linear = LinearOperands(saved, inputs, outputs, tangents)
        found = batch_first(linear_map(forward, transpose, linear, REFUSAL))
        return final, jaxprs.or_zero(jaxprs.spread(self.step.varying_carry, found), final)

    def _pushed_forward(self, operands: Operands, tangents: Leaves) -> Leaves:
        def run(varied: Leaves) -> Leaves:
            final = self.loop.run(self.loop.split([*operands.of_cond, *varied]))
            return list(compress(final, self.step.varying_carry))

        primals = [*operands.of_body, *operands.init]
        out, found = jaxprs.jvp(run, primals, jaxprs.spread(self.varying, tangents))
        return fill(found, [jnp.zeros_like(leaf) for leaf in out])

    def _pulled_back(self, operands: Operands, trail: Trail, cotangents: Leaves) -> Leaves:
        loop, consts = self.loop, operands.of_body
        varying_consts = keep_only(self.varying[: len(consts)], consts)
        at_the_end = jaxprs.spread(self.step.varying_carry, cotangents)
        live = reversal.reaching_the_loss(
            lambda live, carry: keep_only(live, loop.step(consts, carry)),
            operands.init,
            self.step.varying_carry,
            present(at_the_end),
        )

        def is_taken(index: jax.Array) -> jax.Array:
            return this_lane(index < trail.own_steps)

        def advance(index: jax.Array, carry: Leaves) -> Leaves:
            return select(is_taken(index), loop.step(consts, carry), carry)

        def pull_back(index: jax.Array, carry: Leaves, after: _Gradients) -> _Gradients:
            def varied(some_consts: Leaves, some_carry: Leaves) -> Leaves:
                return keep_only(
                    live, loop.step(fill(some_consts, consts), fill(some_carry, carry))
                )

            vjp = reversal.pullback(varied, varying_consts, keep_only(live, carry))
            of_consts, of_carry = vjp(after.carry)
            summed = jaxprs.add(after.consts, of_consts)
            if loop.unroll > 1 and BARRIERS_HOLD:
                summed = fence(summed, least_rank=2)
            # A select, and not a product with zero, so that a NaN from a step not taken is lost.
            return select(is_taken(index), _Gradients(summed, of_carry), after)

        slot_of = partial(self.layout.slot_of_level, trail.stride)
        reversing = Reversal(
            self.slots,
            advance,
            pull_back,
            loop.unroll,
            self.step.heavy,
            slot_of,
            has_spare_slot=self.slots.count > self.layout.slots,
        )
        Held = tuple[Progress, Leaves, _Gradients]

        def make_a_move(held: Held) -> Held:
            progress, stack, gradients = held
            move, progress = self.layout.next_move(progress, trail.stride, loop.unroll > 1)
            return progress, *reversing.perform(move, stack, gradients)

        gradients = _Gradients(
            reversal.or_zeros([None] * len(consts), varying_consts),
            reversal.or_zeros(at_the_end, keep_only(live, operands.init)),
        )
        start = self.layout.turn(trail.steps, trail.stride), trail.stack, gradients
        with jax.named_scope("moves"):
            *_, gradients = lax.while_loop(lambda held: held[0].steps_left > 0, make_a_move, start)
        found = compress([*gradients.consts, *gradients.carry], self.varying)
        return forward_mode_only(list(found), REFUSAL)
