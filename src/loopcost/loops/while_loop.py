"""`loopcost.while_loop`: `lax.while_loop` until it is differentiated."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff, avals, checks, jaxprs, kinds, loop_call, traced
from loopcost._jax.leaves import Leaves, present
from loopcost._jax.primitives import batch_first, refusing_a_derivative
from loopcost._jax.traced import TracedWhile
from loopcost._jax.vmap import Axes, Vmap
from loopcost.loops import batched_while, diverging, front
from loopcost.loops.front import ConfiguredLoop
from loopcost.loops.memory import limits
from loopcost.loops.memory.analysis import StepAnalysis
from loopcost.loops.memory.limits import Limit
from loopcost.loops.options import require_compilable, require_count, unroll_factor
from loopcost.loops.reverse import derivatives, online
from loopcost.loops.reverse.reversal import Slots
from loopcost.loops.reverse.stepping import Stepping
from loopcost.loops.reverse.while_passes import WhilePasses

Carry = TypeVar("Carry")
MOST_STEPS = 2**31 - 1
"""Steps are counted in 32 bits."""


def while_loop(
    cond: Callable[[Carry], jax.Array | bool],
    body: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int | None = None,
    unroll: int | bool = 1,
    memory: int | str | None = None,
) -> Carry:
    """As `lax.while_loop`, with a gradient. Its time follows the steps taken, and not the bound.

    Args:
        max_steps: Stop here at the latest. A gradient needs no bound, but sizes its checkpoints
            by one.
        unroll: Steps per trip of the loops, forward and backward. On a GPU each trip waits for
            the host.
        memory: The most that this loop's gradient may hold on each device, as for `loopcost.scan`.
    """
    if not (callable(cond) and callable(body)):
        raise TypeError("while_loop takes two functions, cond and body, and then the first carry")
    if max_steps is not None:
        require_count("max_steps", max_steps, least=0)
        max_steps = min(int(max_steps), MOST_STEPS)
    factor, limit = unroll_factor(unroll, max_steps), front.limit_of(memory)
    require_compilable("loopcost.while_loop", factor)
    if max_steps == 0:
        return init
    if jax.config.jax_disable_jit:
        return _in_python(cond, body, init, max_steps, factor, limit)
    return _while_loop(cond, body, init, max_steps, factor, limit)


def stepping_of(eqn: core.JaxprEqn) -> Stepping | None:
    """The loop and its bound, if the equation is a call of `while_loop`."""
    loop = loop_call.callee(eqn)
    return loop.stepping if isinstance(loop, _WhileLoop) else None


def _in_python(
    cond: Callable[[Carry], jax.Array | bool],
    body: Callable[[Carry], Carry],
    carry: Carry,
    max_steps: int | None,
    unroll: int,
    limit: Limit | None,
) -> Carry:
    """Run the loop under `jax.disable_jit`.

    As in JAX, it is traced once its test has no single value.
    """
    for done in itertools.count() if max_steps is None else range(max_steps):
        carry = jax.tree.map(jnp.asarray, carry)
        if not jaxprs.is_concrete(going := cond(carry)):  # As under `vmap`.
            with jax.disable_jit(False):
                return _while_loop(cond, body, carry, max_steps and max_steps - done, unroll, limit)
        if not going:
            break
        carry = body(carry)
    return carry


def _while_loop(
    cond: Callable[[Carry], jax.Array | bool],
    body: Callable[[Carry], Carry],
    init: Carry,
    max_steps: int | None,
    unroll: int,
    limit: Limit | None = None,
    slots: int | None = None,
) -> Carry:
    body, init = diverging.with_a_varying_carry(cond, body, init)

    def instead(eqn: core.JaxprEqn, operands: Leaves) -> Leaves:
        loop = TracedWhile.of(eqn)
        if not loop.diverging_axes:
            return run(eqn, operands)
        test, _, carry = loop.as_functions(operands)
        step = diverging.with_casts_outside(loop, loop.split(operands).of_body)
        return traced.intercepted(partial(lax.while_loop, test, step, carry), run)

    def run(eqn: core.JaxprEqn, operands: Leaves) -> Leaves:
        loop = TracedWhile.of(eqn)
        stepping = Stepping(loop, max_steps, unroll)
        if effect := kinds.unrepeatable(loop.body, loop.cond):
            error = ValueError(
                f"loopcost.while_loop cannot differentiate a loop that uses {effect}, since its "
                "gradient would replay that; move it out of the loop"
            )
            return stepping.run(loop.split(refusing_a_derivative(operands, error)))
        if kinds.has_checks(eqn):
            stepping.run(loop.split(jax.tree.map(lax.stop_gradient, operands)))
            loop = replace(loop, cond=checks.without(loop.cond), body=checks.without(loop.body))
        return _WhileLoop(limit, replace(stepping, loop=loop), slots)(operands)

    return traced.intercepted(partial(lax.while_loop, cond, body, init), instead)


@dataclass(frozen=True)
class _WhileLoop(ConfiguredLoop):
    stepping: Stepping
    slots: int | None
    """The checkpoints to keep, if that is settled. A higher derivative keeps as many as the
    first."""

    def value(self, operands: Leaves) -> Leaves:
        return batch_first(self.stepping.run(self.stepping.loop.split(operands)))

    def jvp(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        loop = self.stepping.loop
        # What only `cond` reads moves the end by whole steps, which has no derivative.
        tested = loop.cond_consts
        of_body, given = operands[tested:], tangents[tested:]
        passes = self._choose(of_body, present(given))
        varying = passes.step.varying_carry
        if not any(varying):
            final = self.value(jax.tree.map(lax.stop_gradient, operands))
            return final, [avals.symbolic_zero(leaf) for leaf in final]
        inputs = [*present(given[: loop.body_consts]), *varying]
        if loop.diverging_axes and diverging.axes_that_would_wait(loop, of_body, inputs):
            together = partial(diverging.in_lockstep, self._with_the_same_options(self.limit), loop)
            final, found = autodiff.jvp(together, operands, tangents)
            return final, autodiff.or_symbolic_zeros(found, final)
        return derivatives.jvp(passes, operands, [*[None] * tested, *given], varying)

    def _with_the_same_options(self, limit: Limit | None) -> Callable[..., object]:
        max_steps, unroll = self.stepping.max_steps, self.stepping.unroll
        return partial(
            _while_loop, max_steps=max_steps, unroll=unroll, limit=limit, slots=self.slots
        )

    def _choose(self, operands: Leaves, varying: list[bool]) -> WhilePasses:
        def plans(body: core.ClosedJaxpr) -> WhilePasses:
            loop, max_steps = replace(self.stepping.loop, body=body), self.stepping.max_steps
            step = StepAnalysis.of(loop.as_a_scan(), operands, varying, with_peak=bool(self.limit))
            one = Slots.of(body, loop.body_consts, len(body.out_avals), count=1)
            slots = self.slots or online.default_slots(max_steps, one.bytes)
            return WhilePasses(replace(self.stepping, loop=loop), step, slots, _while_loop)

        body = self.stepping.loop.body
        if self.limit is None:
            return plans(body)
        smallest = plans(limits.tightened(body, self.limit, 0))
        if self.limit.allowed(smallest.least) < smallest.least:
            raise self.limit.too_low("loopcost.while_loop", smallest.least)
        return limits.shared(self.limit, body, smallest, plans)

    def batched(self, vmap: Vmap, operands: Leaves, axes: Axes) -> tuple[Leaves, Axes]:
        stepping, limit = self.stepping, self.for_a_batch(vmap).limit

        def ours(eqn: core.JaxprEqn, batched: Leaves) -> Leaves:
            if not (loop := TracedWhile.of(eqn)).is_batched:
                return _WhileLoop(limit, replace(stepping, loop=loop), self.slots)(batched)
            # To borrow a stand-in from another device, each step would have to wait for it.
            if vmap.is_sharded or not batched_while.can_use_stand_ins(stepping.loop):
                # Each element then keeps its own gradient, and drops the steps not taken.
                return vmap(self.differentiable, (list(axes),))(operands)
            return batched_while.with_stand_ins(
                self._with_the_same_options(limit), loop, batched, axes
            )

        return traced.intercepted_under(vmap, stepping.loop.bind, operands, axes, ours)
