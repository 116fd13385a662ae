"""What `tune` is asked about: a loss, the step around it, and the loops in it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, sources
from loopcost._jax.nnx_modules import Modules
from loopcost._jax.primitives import forward_mode_only
from loopcost.codegen import refusals
from loopcost.fusing.fuse import would_change
from loopcost.measure import idleness
from loopcost.measure.arguments import Arguments
from loopcost.measure.records import describe_error
from loopcost.tuning.plan import Plan
from loopcost.tuning.setting import LAX_WHILE, WHILE
from loopcost.tuning.sites import Loss, Site, merged, noting_sites

StepOfLoss = Callable[[Loss], Callable[..., object]]

THE_RIGHT_CALL = (
    "Give tune the loss itself, written with jax.lax.scan, and the arguments of step(loss): "
    "loopcost.tune(loss, params, batch, step=jax.value_and_grad)"
)
_REVERSED = "the step takes the gradient of the loss"


class Problem:
    def __init__(self, loss: Loss, step: StepOfLoss, args: tuple[object, ...]) -> None:
        if not (callable(loss) and callable(step)):
            raise TypeError(f"loss and step must be functions. {THE_RIGHT_CALL}")
        self.loss, self._step, self.arguments = loss, step, Arguments(args)
        try:
            with refusals.of_cudnn():
                self.sites, self.is_reversed = self._survey()
                self.plain = self._plainest()
                # With no site the plan is empty, and only a rewritten loss says what JAX refuses.
                plain = self.plain.apply(loss) if self.sites else noting_sites(loss, lambda _: None)
                self.plain_jaxpr = self._traced(plain)
        except Exception as error:
            said = f"step(loss)(*args) fails to trace ({describe_error(error)})."
            raise ValueError(f"{said} {self._remedy(error)}".strip()) from error
        if not (self.sites or self.may_gain_from_fuse):
            raise ValueError(
                "the loss has no loop that tune can reach, so there is nothing to choose. Behind a "
                "custom derivative rule it can only try fuse. It leaves alone a lax.while_loop "
                "that stops on a float: write that as loopcost.while_loop"
            )
        idleness.require_a_result(self.plain_jaxpr)

    def _remedy(self, error: Exception) -> str:
        if isinstance(error, NotImplementedError):  # A refusal says what to do.
            return ""
        if Modules((self.arguments.args, {})).modules and self._step is jax.value_and_grad:
            return "For an NNX model, give step=nnx.value_and_grad"
        if "scalar-output" in str(error) and "shape" not in str(error):
            return "If the loss returns more, give step=partial(jax.value_and_grad, has_aux=True)"
        return THE_RIGHT_CALL

    def _plainest(self) -> Plan:
        """JAX's own while loop will do, unless the step differentiates that loop in reverse."""
        ours = [WHILE if site.plain == LAX_WHILE else site.plain for site in self.sites]
        plan = Plan.of(self.sites, ours)
        for place in (place for place, site in enumerate(self.sites) if site.plain == LAX_WHILE):
            with suppress(ValueError):
                if self.is_reversed:
                    self._traced(plan.having(place, LAX_WHILE).apply(self.loss))
                plan = plan.having(place, LAX_WHILE)
        return plan

    def _survey(self) -> tuple[list[Site], bool]:
        """The loss's loops, and whether the step differentiates it in reverse."""
        visits: list[Site] = []
        loss = noting_sites(self.loss, visits.extend)
        is_reversed = False
        try:
            self._traced(
                lambda *args, **kwargs: forward_mode_only(loss(*args, **kwargs), _REVERSED)
            )
        except ValueError as error:
            if _REVERSED not in str(error):
                raise
            is_reversed = True
        sites = [merged([v for v in visits if v == site]) for site in dict.fromkeys(visits)]
        return sites, is_reversed

    def _traced(self, loss: Loss) -> core.ClosedJaxpr:
        return jax.jit(self.arguments.flat(self._step(loss))).trace(*self.arguments.data).jaxpr

    @cached_property
    def may_gain_from_fuse(self) -> bool:
        return would_change(self.plain_jaxpr.jaxpr)

    @cached_property
    def takes_its_own_gradient(self) -> bool:
        """Whether the loss holds the backward pass of a loop, which no setting can change."""
        eqns = jaxprs.equations(self.plain_jaxpr.jaxpr.eqns)
        backward = (eqn for eqn in eqns if "transpose(" in sources.scopes(eqn))
        return not self.is_reversed and any(map(kinds.is_loop, jaxprs.equations(list(backward))))

    def step(self, plan: Plan) -> Callable[..., object]:
        return self._step(plan.apply(self.loss))

    def jaxpr(self, plan: Plan) -> core.ClosedJaxpr:
        return self.plain_jaxpr if plan == self.plain else self._traced(plan.apply(self.loss))
