"""`loopcost.while_loop`: `lax.while_loop` until it is differentiated."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
from jax import lax
from jax.extend import core

from loopcost.loops import checks, compat, jaxprs, limits, online
from loopcost.loops.jaxprs import Leaves, Mask
from loopcost.loops.limits import Limit, LimitTooLowError
from loopcost.loops.online import Layout
from loopcost.loops.primitives import batch_first, refusing_a_derivative
from loopcost.loops.reversal import Slots
from loopcost.loops.setting import MOST_WRITTEN_OUT, require_count
from loopcost.loops.sizes import parse_bytes
from loopcost.loops.step import Step, carry_read
from loopcost.loops.until import Operands, Until
from loopcost.loops.until_derivative import Derivative

Carry = TypeVar("Carry")
MOST_STEPS = 2**31 - 1
"""Steps are counted in 32 bits."""


def while_loop(
    cond: Callable[[Carry], jax.Array | bool],
    body: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int | None = None,
    unroll: int = 1,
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
    require_count("unroll", unroll)
    if max_steps is not None:
        require_count("max_steps", max_steps, least=0)
        max_steps = min(int(max_steps), MOST_STEPS)
        unroll = min(unroll, max(max_steps, 1))
    if unroll > MOST_WRITTEN_OUT:
        raise ValueError(
            f"unroll would write out {unroll:,} steps, which takes too long to compile; "
            f"loopcost.while_loop allows {MOST_WRITTEN_OUT:,}"
        )
    limit = None if memory is None else Limit(parse_bytes(memory))
    if max_steps == 0:
        return init
    if jax.config.jax_disable_jit:
        for _ in range(max_steps or MOST_STEPS):
            if not cond(init):
                break
            init = body(init)
        return init
    traced = partial(lax.while_loop, cond, body, init)
    return jaxprs.intercepted(traced, partial(_rule, max_steps, int(unroll), limit))


def _rule(
    max_steps: int | None, unroll: int, limit: Limit | None, eqn: core.JaxprEqn, operands: Leaves
) -> Leaves:
    if eqn.primitive.name != "while":
        return compat.bind(eqn, operands)
    loop = Until.of(eqn, max_steps, unroll)
    if effect := compat.unrepeatable(loop.body) or compat.unrepeatable(loop.cond):
        error = ValueError(
            f"loopcost.while_loop cannot differentiate a loop that uses {effect}, since its "
            "gradient would replay that; move it out of the loop"
        )
        return loop.run(loop.split(refusing_a_derivative(operands, error)))
    if compat.has_checks(eqn):
        loop.run(loop.split(jax.tree.map(lax.stop_gradient, operands)))
        loop = replace(loop, cond=checks.without(loop.cond), body=checks.without(loop.body))
    if limit is None:
        return _inlined(loop, None, *operands)
    return limits.call(partial(_as_a_call, loop), limit, operands)


def loopcost_while_loop(loop: Until, limit: Limit | None, *flat: jax.Array) -> Leaves:
    @jax.custom_jvp
    def run(operands: Operands) -> Leaves:
        return batch_first(loop.run(operands))

    @partial(run.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Operands], tangents: tuple[Operands]) -> tuple[Leaves, Leaves]:
        # What only `cond` reads moves the end by whole steps, which has no derivative.
        (operands,), given = primals, jaxprs.nonzero([*tangents[0].of_body, *tangents[0].init])
        derivative = _choose(loop, limit, operands, jaxprs.present(given))
        if not any(derivative.step.varying_carry):
            final = batch_first(loop.run(jax.tree.map(lax.stop_gradient, operands)))
            return final, [compat.zero_tangent(leaf) for leaf in final]
        return derivative(operands, jax.tree.leaves(given))

    return run(loop.split(list(flat)))


_inlined = jax.jit(
    loopcost_while_loop, static_argnums=(0, 1), inline=compat.INLINES_ONLY_WHEN_STAGING
)
_as_a_call = jax.jit(loopcost_while_loop, static_argnums=(0, 1))


def _spare_slots(unroll: int) -> int:
    """For `Reversal` to finish a trip in, which saves a wait only if a trip has over two steps."""
    return 1 if unroll > 2 else 0


def _bytes(step: Step, unroll: int, slots: int, slot_bytes: int) -> int:
    """The stack, the work of the steps in a trip, and the carries of the loops around them."""
    work = max(step.peak, step.forward_peak) + (unroll - 1) * max(step.peak - step.weights, 0)
    # Each slot has a step's number, in a few arrays, and the counters take a buffer each.
    bookkeeping = 16 * slots + 2048 * unroll
    stack = (slots + _spare_slots(unroll)) * slot_bytes
    return stack + work + 2 * step.carry + step.weights + bookkeeping


def _choose(loop: Until, limit: Limit | None, operands: Operands, varying: Mask) -> Derivative:
    is_read = carry_read(loop.body, loop.body_consts, len(operands.init))
    slot_bytes = Slots(1, is_read).bytes(loop.body.out_avals)

    def analysed(loop: Until) -> Step:
        flat = [*operands.of_body, *operands.init]
        return Step.of(loop.as_a_scan(), flat, varying, with_peak=limit is not None)

    def with_slots(loop: Until, step: Step, count: int) -> Derivative:
        layout = Layout.of(count, loop.max_steps)
        slots = Slots(layout.slots + _spare_slots(loop.unroll), is_read)
        return Derivative(loop, step, layout, slots, varying)

    if limit is None:
        return with_slots(loop, analysed(loop), online.default_slots(loop.max_steps, slot_bytes))

    def sharing(above_least: int) -> tuple[Until, Step]:
        tighter = replace(loop, body=limits.tightened(loop.body, limit, above_least))
        return tighter, analysed(tighter)

    smallest = sharing(0)
    least = _bytes(smallest[1], 1, online.FEWEST_SLOTS, slot_bytes)
    allowed = limit.given(least)
    if allowed < least:
        raise LimitTooLowError("loopcost.while_loop", allowed, least)
    for share in limits.shares(loop.body, allowed - least):
        tighter, step = sharing(share) if share else smallest
        # As in a scan, unrolling is given up if nothing fits with it.
        for unroll in (loop.unroll, 1):
            fixed = _bytes(step, unroll, 0, slot_bytes)
            count = (allowed - fixed) // (_bytes(step, unroll, 1, slot_bytes) - fixed)
            if count >= online.FEWEST_SLOTS:
                # Filling the slots takes time too, so even an ample limit gets only so many.
                return with_slots(
                    replace(tighter, unroll=unroll), step, min(count, online.MOST_SLOTS)
                )
    raise AssertionError("the fewest slots must fit")
