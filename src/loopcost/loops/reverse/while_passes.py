"""The passes of a while loop's gradient, and the plans for them under a limit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff, avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves, Mask, add, fill, keep_only, present
from loopcost._jax.primitives import if_batched
from loopcost.loops.body import barrier, has_a_large_weight
from loopcost.loops.memory import liveness, model
from loopcost.loops.memory.analysis import StepAnalysis
from loopcost.loops.reverse import derivatives, online, reversal
from loopcost.loops.reverse.online import Layout, Progress
from loopcost.loops.reverse.reversal import Reversal, Slots
from loopcost.loops.reverse.stepping import Stepping, Trail, select

BYTES_TO_TRACK_A_SLOT = 16
"""An allowance for the step's number that each slot has, in a few arrays."""
BYTES_TO_TRACK_A_STEP = 2048
"""A step that is written out has a few dozen counters and flags, each of which takes a buffer."""


class _Gradients(NamedTuple):
    consts: Leaves
    carry: Leaves


@dataclass(frozen=True)
class WhilePasses:
    """A while loop's forward and backward passes, as a `derivatives.Reversible`."""

    stepping: Stepping
    step: StepAnalysis
    slot_count: int
    while_loop: Callable[..., object]
    """`loopcost.while_loop`, with `max_steps`, `unroll` and `slots` still to be given."""
    advancing_body: core.ClosedJaxpr | None = None
    """The body that computes the states, if that is not the loop's own."""

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.slot_count, self.stepping.max_steps)

    @property
    def _has_spare_slot(self) -> bool:
        """Whether to keep a slot for `Reversal` to finish a trip in.

        That saves a wait only if a trip has at least 3 steps.
        """
        return self.stepping.unroll > 2

    def _stack_of(self, count: int) -> Slots:
        loop = self.stepping.loop
        carries = len(loop.body.out_avals)
        return Slots.of(loop.body, loop.body_consts, carries, count + self._has_spare_slot)

    @cached_property
    def _slots(self) -> Slots:
        return self._stack_of(self._layout.slots)

    # As `limits.Plans`.

    def _bytes(self, slots: int) -> int:
        step, unroll = self.step, self.stepping.unroll
        work = model.work_bytes(step, unroll) + step.residual_bytes
        work += unroll * (liveness.peak(self.stepping.loop.cond.jaxpr) + BYTES_TO_TRACK_A_STEP)
        stack = self._stack_of(slots).bytes + slots * BYTES_TO_TRACK_A_SLOT
        return model.widening(step) * (work + stack)

    def _rolled(self) -> "WhilePasses":
        return replace(self, stepping=replace(self.stepping, unroll=1))

    @cached_property
    def least(self) -> int:
        return self._rolled()._bytes(online.FEWEST_SLOTS)

    def within(self, limit: int) -> "WhilePasses | None":
        """As in a scan, unrolling is given up if nothing fits with it."""
        for passes in (self, self._rolled()):
            fixed = passes._bytes(0)
            if (count := (limit - fixed) // (passes._bytes(1) - fixed)) >= online.FEWEST_SLOTS:
                # Filling the slots takes time too, so even an ample limit gets only so many.
                return replace(passes, slot_count=min(count, online.MOST_SLOTS))
        return None

    # As `derivatives.Reversible`.

    @property
    def _advancing(self) -> Stepping:
        loop = self.stepping.loop
        return replace(self.stepping, loop=replace(loop, body=self.advancing_body or loop.body))

    def as_differentiated(self, varying: Mask) -> "WhilePasses":
        loop = self.stepping.loop
        of_body = [*loop.split(varying).of_body, *self.step.varying_carry]
        return replace(self, advancing_body=derivatives.through_its_rules(loop.body, of_body))

    def _by_while_loop(self, of_cond: Leaves, step: Callable[..., tuple], init: tuple) -> tuple:
        """A while loop with this one's test and options.

        The test reads the first part of its carry.
        """

        def goes_on(held: tuple) -> jax.Array:
            return jaxprs.evaluate(self.stepping.loop.cond, [*of_cond, *held[0]])[0]

        options = {"max_steps": self.stepping.max_steps, "unroll": self.stepping.unroll}
        return self.while_loop(goes_on, step, init, slots=self.slot_count, **options)  # type: ignore[return-value]

    def again(self, operands: Leaves) -> Leaves:
        of_cond, consts, init = self.stepping.loop.split(operands)

        def step(held: tuple[Leaves]) -> tuple[Leaves]:
            return (jaxprs.evaluate(self._advancing.loop.body, [*consts, *held[0]]),)

        return self._by_while_loop(of_cond, step, (init,))[0]

    def with_tangents(self, operands: Leaves, tangents: Leaves) -> Leaves:
        loop, varying = self.stepping.loop, self.step.varying_carry
        (of_cond, consts, init), (_, d_consts, d_init) = loop.split(operands), loop.split(tangents)

        def step(held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            primals, given = [*consts, *held[0]], [*d_consts, *held[1]]
            return derivatives.of_a_step(loop.body, primals, given, varying)

        d_init = autodiff.or_zeros(d_init, keep_only(varying, init))
        return self._by_while_loop(of_cond, step, (init, d_init))[1]

    def forward(self, operands: Leaves) -> tuple[Leaves, Leaves]:
        grouped = self.stepping.loop.split(operands)
        final, trail = self._advancing.run_with_checkpoints(grouped, self._layout, self._slots)
        return final, jax.tree.leaves(trail)

    def backward(self, operands: Leaves, kept: Leaves, varying: Mask, given: Leaves) -> Leaves:
        stepping, layout, trail = self.stepping, self._layout, Trail.of(kept)
        of_cond, consts, init = stepping.loop.split(operands)
        varying_consts = keep_only(stepping.loop.split(varying).of_body, consts)
        live = reversal.reaching_the_loss(
            lambda live, carry: keep_only(live, stepping.step(consts, carry)),
            init,
            self.step.varying_carry,
            present(given),
        )

        has_collectives = kinds.has_collectives(stepping.loop.body)
        if axes := stepping.loop.diverging_axes:
            # No step gives a cotangent to a value that the devices share, or they would wait.
            is_own = [axes <= avals.varying_axes(jax.typeof(const)) for const in consts]
            varying_consts = keep_only(is_own, varying_consts)

        def is_taken(index: jax.Array) -> jax.Array:
            return if_batched(index < trail.own_steps)

        def advance(index: jax.Array, carry: Leaves) -> Leaves:
            return select(is_taken(index), self._advancing.step(consts, carry), carry)

        def pull_back(index: jax.Array, carry: Leaves, after: _Gradients) -> _Gradients:
            def varied(some_consts: Leaves, some_carry: Leaves) -> Leaves:
                stepped = stepping.step(fill(some_consts, consts), fill(some_carry, carry))
                return keep_only(live, stepped)

            vjp = reversal.pullback(varied, varying_consts, keep_only(live, carry))
            if has_collectives:
                # The others still read an element that has stopped, as through `pmean`.
                nothing = jax.tree.map(jnp.zeros_like, after.carry)
                of_consts, of_carry = vjp(select(is_taken(index), after.carry, nothing))
                passed_on = select(is_taken(index), nothing, after.carry)
                return _Gradients(add(after.consts, of_consts), add(passed_on, of_carry))
            of_consts, of_carry = vjp(after.carry)
            summed = add(after.consts, of_consts)
            if stepping.has_barriers and has_a_large_weight(consts):
                summed = barrier(summed, least_rank=2)
            # A select, and not a product with zero, so that a NaN from a step not taken is lost.
            return select(is_taken(index), _Gradients(summed, of_carry), after)

        reversing = Reversal(
            self._slots,
            advance,
            pull_back,
            stepping.unroll,
            self.step.is_heavy,
            partial(layout.slot_of_level, trail.stride),
            has_spare_slot=self._has_spare_slot,
        )
        Held = tuple[Progress, Leaves, _Gradients]

        def make_a_move(held: Held) -> Held:
            progress, stack, gradients = held
            move, progress = layout.next_move(progress, trail.stride, stepping.unroll > 1)
            return progress, *reversing.perform(move, stack, gradients)

        gradients = _Gradients(
            reversal.or_zeros([None] * len(consts), varying_consts),
            reversal.or_zeros(given, keep_only(live, init)),
        )
        start = layout.turn(trail.steps, trail.stride), trail.stack, gradients
        with jax.named_scope("moves"):
            *_, gradients = lax.while_loop(lambda held: held[0].steps_left > 0, make_a_move, start)
        return [*[None] * len(of_cond), *gradients.consts, *gradients.carry]
