"""A traced scan, which is `lax.scan` until it is differentiated and then follows a schedule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import jax
from jax.extend import core

from loopcost._jax import autodiff, avals, kinds, next_checkpoint, traced, versions
from loopcost._jax.autodiff import NO_DERIVATIVE
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only, present
from loopcost._jax.primitives import (
    batch_first,
    refusing_a_derivative,
    warning_of_a_derivative,
)
from loopcost._jax.traced import TracedScan
from loopcost._jax.vmap import Axes, Vmap
from loopcost.loops.body import Body, State
from loopcost.loops.front import ConfiguredLoop
from loopcost.loops.hoisting import hoist
from loopcost.loops.memory import limits
from loopcost.loops.memory.analysis import StepAnalysis
from loopcost.loops.memory.limits import LimitTooLowError
from loopcost.loops.options import ScanOptions
from loopcost.loops.schedules import choose
from loopcost.loops.schedules.choose import Choice, UnderALimit
from loopcost.loops.schedules.everything import Everything
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretches
from loopcost.loops.schedules.units import Units


@dataclass(frozen=True)
class ScheduledScan(ConfiguredLoop):
    loop: TracedScan
    options: ScanOptions
    scan: Callable[..., tuple]
    """`loopcost.scan` itself, which this module cannot import."""

    @property
    def stays_an_equation(self) -> bool:
        """Whether it must stay one equation.

        A gradient made of JAX's own loops is batched well as it is.
        """
        has_own_transpose = self.options.checkpoint == "binomial" or versions.has_next_checkpoint()
        return self.limit is not None or has_own_transpose

    @property
    def _knows_what_varies(self) -> bool:
        """The forward-mode derivative of a `custom_vjp` holds a placeholder that cannot be batched.
        So a scan with one cannot wait for a derivative rule, which would say what varies.
        The rule for JAX's next checkpoint takes no such derivative."""
        return versions.has_next_checkpoint() or not kinds.holds(
            kinds.may_be_a_custom_vjp, self.loop.body
        )

    def differentiable(self, operands: Leaves) -> Leaves:
        if self._knows_what_varies:
            return super().differentiable(operands)
        return self._ahead_of_time(operands)

    def value(self, operands: Leaves) -> Leaves:
        nothing = [None] * len(operands)
        sizes = self._sizes(operands, present(nothing), StepAnalysis.undifferentiated(self.loop))
        return batch_first(self._run(Choice(sizes, Everything()), operands, nothing))

    def jvp(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        chosen, warning = self._choose(operands, present(tangents))

        def loop(varied: Leaves) -> tuple[Leaves, Leaves]:
            out = self._run(chosen, operands, varied, warning)
            return keep_only(chosen.sizes.step.varying, out), out

        if versions.has_next_checkpoint():
            out, found = next_checkpoint.jvp(loop, self._stock, operands, tangents)
        else:
            varied = keep_only(present(tangents), operands)
            _, found, out = jax.jvp(loop, (varied,), (tangents,), has_aux=True)
        return batch_first(out), autodiff.or_symbolic_zeros(batch_first(found), out)

    def _stock(self, operands: Leaves) -> Leaves:
        body, init = Body.of(self.loop, operands)
        return body.plain(init)

    def batched(self, vmap: Vmap, operands: Leaves, axes: Axes) -> tuple[Leaves, Axes]:
        def ours(eqn: core.JaxprEqn, operands: Leaves) -> Leaves:
            return replace(self.for_a_batch(vmap), loop=TracedScan.of(eqn))(operands)

        return traced.intercepted_under(vmap, self._stock, operands, axes, ours)

    def _ahead_of_time(self, operands: Leaves) -> Leaves:
        """Choose the schedule now, as if every operand that can have a derivative had one."""
        able = [avals.differentiable(operand) for operand in operands]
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
        """Choose the schedule when some float can have no derivative, such as a clock that a
        callback reads. It finds which by trying."""
        operands, able = list(operands), list(able)
        for i in compress(range(len(able)), list(able)):
            try:
                StepAnalysis.of(self.loop, operands, [i == j for j in range(len(able))])
            except NO_DERIVATIVE as error:
                able[i], (operands[i],) = False, refusing_a_derivative([operands[i]], error)
        return operands, able

    def _sizes(self, operands: Leaves, varying: Mask, step: StepAnalysis | None = None) -> Sizes:
        (body, init), options = Body.of(self.loop, operands), self.options
        of_consts, _, of_xs = self.loop.split(varying)
        can_move = options.hoist and hoist.can_move(body, init, any(of_consts + of_xs))
        units = Units.of(body.length, options.block, options.unroll, options.hoist, can_move)
        step = step or StepAnalysis.of(self.loop, operands, varying, with_peak=bool(self.limit))
        return Sizes(body, step, units, accumulates_weights=self._knows_what_varies)

    def _choose(self, operands: Leaves, varying: Mask) -> tuple[Choice, str]:
        """The schedule, and anything to warn of."""
        if (limit := self.limit) is None:
            sizes = self._sizes(operands, varying)
            return Choice(sizes, choose.without_a_limit(sizes, self.options)), ""

        def plans(body: core.ClosedJaxpr) -> UnderALimit:
            scan = replace(self, loop=replace(self.loop, body=body))
            return UnderALimit(scan._sizes(operands, varying), self.options)

        smallest = plans(limits.tightened(self.loop.body, limit, 0))
        least, allowed = smallest.least, limit.allowed(smallest.least)
        if allowed >= least:
            return limits.shared(limit, self.loop.body, smallest, plans), ""

        # A scan cannot see whether the loss drops its outputs, and then XLA never stacks them.
        without_ys = smallest.ignoring_outputs()
        if allowed < without_ys.least:
            remark = f" with checkpoint={name!r}" if (name := self.options.checkpoint) else ""
            if without_ys.least < least:
                enough = limit.for_one(without_ys.least)
                remark += f", or {enough:,} would do if the loss drops its outputs"
            raise limit.too_low("loopcost.scan", least, remark)
        chosen = limits.shared(
            limit, self.loop.body, without_ys, lambda body: plans(body).ignoring_outputs()
        )
        return chosen, (
            f"loopcost.scan keeps within memory={limit.bytes:,} bytes only if the loss drops its "
            f"stacked outputs; with them it needs {limit.for_one(least):,}"
        )

    def _run(self, chosen: Choice, operands: Leaves, varied: Leaves, warning: str = "") -> Leaves:
        """Run the scan on a schedule.

        `varied` holds those of the operands that bring a derivative.
        """
        sizes, schedule = chosen
        stretches = Stretches.of(sizes, self.options.policy, self.scan)
        if warning:
            varied = warning_of_a_derivative(varied, warning)
        weights, varied_init, xs = self.loop.split(varied)
        if not (sizes.accumulates_weights or schedule.needs_accumulators):
            weights = [None] * len(weights)
        init = fill(varied_init, self.loop.split(operands).carry)
        start = State(sizes.body.first_position(), init, [*weights, *xs])
        parts = [schedule.build(stretches)]
        if sizes.units.rest:
            parts.append(schedule.build_rest(stretches))
        state, ys = stretches.chain(*parts)(start)
        return [*state.carry, *ys]
