"""Run a traced scan: as `lax.scan` until it is differentiated, and then on a schedule.

Only a derivative rule knows which values vary, so that is where the schedule is chosen.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp

from loopcost.loops import choice, compat, hoist, jaxprs, limits
from loopcost.loops.body import Signature, State
from loopcost.loops.choice import Choice
from loopcost.loops.jaxprs import Leaves, Mask, fill, keep_only, present
from loopcost.loops.limits import Limit, LimitTooLowError
from loopcost.loops.primitives import batch_first, refusing_a_derivative, warning_of_a_derivative
from loopcost.loops.schedules.everything import Everything
from loopcost.loops.setting import Setting
from loopcost.loops.step import NO_DERIVATIVE, Step
from loopcost.loops.units import Units


def scheduled(signature: Signature, setting: Setting, operands: Leaves) -> Leaves:
    """The final carry, and then `ys`. Under `jit`, so that a second eager call compiles nothing."""
    if setting.memory is None:
        return _inlined(signature, setting, None, *operands)
    return limits.call(partial(_as_a_call, signature, setting), Limit(setting.memory), operands)


def loopcost_scan(
    signature: Signature, setting: Setting, limit: Limit | None, *operands: jax.Array
) -> Leaves:
    scan = _Scan(signature, setting, limit)
    if compat.has_custom_vjp(signature.jaxpr):
        return scan.ahead_of_time(list(operands))
    loop = jax.custom_jvp(scan.value)
    loop.defjvp(scan.derivative, symbolic_zeros=True)
    return loop(list(operands))


# Inlined, because a constant cotangent of `ys` that has to cross a call is stored whole.
_inlined = jax.jit(loopcost_scan, static_argnums=(0, 1, 2), inline=compat.INLINES_ONLY_WHEN_STAGING)
_as_a_call = jax.jit(loopcost_scan, static_argnums=(0, 1, 2))


@dataclass(frozen=True)
class _Scan:
    signature: Signature
    setting: Setting
    limit: Limit | None

    def value(self, operands: Leaves) -> Leaves:
        nothing = [None] * len(operands)
        units = self._units(operands, present(nothing), Step.constant(self.signature))
        return batch_first(self._run(Choice(units, Everything()), operands, nothing))

    def derivative(self, primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
        (operands,), given = primals, jaxprs.nonzero(tangents[0])
        chosen, warning = self._choose(operands, present(given))

        def loop(varied: Leaves) -> tuple[Leaves, Leaves]:
            out = self._run(chosen, operands, varied, warning)
            return keep_only(chosen.units.step.varying, out), out

        varied = keep_only(present(given), operands)
        _, found, out = jax.jvp(loop, (varied,), (given,), has_aux=True)
        return batch_first(out), jaxprs.or_zero(batch_first(found), out)

    def ahead_of_time(self, operands: Leaves) -> Leaves:
        """Schedule now, as if every operand that can have a derivative had one."""
        able = [jaxprs.differentiable(operand) for operand in operands]
        try:
            try:
                chosen, warning = self._choose(operands, able)
            except LimitTooLowError:
                raise
            except NO_DERIVATIVE:
                operands, able = self._with_refusals(operands, able)
                chosen, warning = self._choose(operands, able)
        except LimitTooLowError as error:  # Only a gradient has to keep within the limit.
            return self.value(refusing_a_derivative(operands, error))
        return self._run(chosen, operands, keep_only(able, operands), warning)

    def _with_refusals(self, operands: Leaves, able: list[bool]) -> tuple[Leaves, list[bool]]:
        """Some float can have no derivative, such as a clock that a callback reads. Find which."""
        operands, able = list(operands), list(able)
        for i in compress(range(len(able)), list(able)):
            try:
                Step.of(self.signature, operands, [i == j for j in range(len(able))])
            except NO_DERIVATIVE as error:
                able[i], (operands[i],) = False, refusing_a_derivative([operands[i]], error)
        return operands, able

    def _units(self, operands: Leaves, varying: Mask, step: Step | None = None) -> Units:
        body, init = self.signature.split(operands)
        inputs_vary = any(self.signature.split(list(varying))[0].inputs)
        hoisted = self.setting.hoist and hoist.can_move(body, init, inputs_vary)
        step = step or Step.of(self.signature, operands, varying, with_peak=self.limit is not None)
        knows_what_varies = not compat.has_custom_vjp(self.signature.jaxpr)
        return Units(body, step, self.setting, hoisted, taps_weights=knows_what_varies)

    def _choose(self, operands: Leaves, varying: Mask) -> tuple[Choice, str]:
        """The schedule, and anything to warn of."""
        if self.limit is None:
            return choice.without_a_limit(self._units(operands, varying)), ""

        def sharing(above_least: int) -> Units:
            assert self.limit
            jaxpr = limits.tightened(self.signature.jaxpr, self.limit, above_least)
            tighter = replace(self, signature=self.signature._replace(jaxpr=jaxpr))
            return tighter._units(operands, varying)

        smallest = sharing(0)
        least, least_without_ys = map(choice.least, (smallest, choice.ignoring_outputs(smallest)))
        limit, warning = self.limit.given(least), ""
        if limit < least_without_ys:
            remark = f" with checkpoint={name!r}" if (name := self.setting.checkpoint) else ""
            if least_without_ys < least:
                remark += f", or {least_without_ys:,} would do if the loss drops its outputs"
            raise LimitTooLowError("loopcost.scan", limit, least, remark)
        counts_ys = limit >= least
        if not counts_ys:
            warning = (
                f"loopcost.scan keeps within memory={limit:,} bytes only if the loss drops its "
                f"stacked outputs; with them it needs {least:,}"
            )

        spare = limit - (least if counts_ys else least_without_ys)
        for share in limits.shares(self.signature.jaxpr, spare):
            units = sharing(share) if share else smallest
            if chosen := choice.within(
                limit, units if counts_ys else choice.ignoring_outputs(units)
            ):
                return chosen, warning
        raise AssertionError("the least that a schedule offers must fit")

    def _run(self, chosen: Choice, operands: Leaves, varied: Leaves, warning: str = "") -> Leaves:
        """`varied` are the operands again, where they bring a derivative."""
        units, schedule = chosen
        if warning:
            varied = warning_of_a_derivative(varied, warning)
        tapped, varied_init = self.signature.split(varied)
        if not (units.taps_weights or schedule.needs_taps):
            tapped = replace(tapped, consts=[None] * len(tapped.consts))
        init = fill(varied_init, self.signature.split(operands)[1])
        # Unlike a constant, a sum belongs to the current mesh, which JAX 0.10 needs to unroll.
        start = jnp.int32(0) + (units.body.length - 1 if units.body.reverse else 0)
        parts = [schedule.build(units)]
        if units.rest:
            parts.append(schedule.build_rest(units))
        state, ys = units.stretches.chain(*parts)(State(start, init, tapped.inputs))
        return [*state.carry, *ys]
