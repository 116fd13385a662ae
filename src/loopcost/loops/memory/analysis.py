"""What one step of a loop is, to one derivative: which values vary, and the bytes that it needs.

All is read from the gradient of `lax.scan`, traced and never run. So whatever JAX would do with a
checkpoint or a loop inside the step is already in the figures.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import jax
from jax.extend import core

from loopcost._jax import autodiff, avals, jaxprs, kinds
from loopcost._jax.autodiff import NO_DERIVATIVE
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only
from loopcost._jax.traced import TracedScan
from loopcost.loops.body import Body
from loopcost.loops.memory import liveness
from loopcost.loops.memory.liveness import size_of

CARRIES_IN_A_HEAVY_STEP = 5
"""A step is heavy if it saves this many times its carry. An RNN's saves about three, and a
transformer's eighty."""


@dataclass(frozen=True)
class StepAnalysis:
    """What the gradient of one step keeps and needs, in bytes on one device."""

    varying_carry: Mask
    varying_ys: Mask
    carry_bytes: int = 0
    x_bytes: int = 0
    y_bytes: int = 0
    weight_bytes: int = 0
    """The size of the constants that have a gradient."""
    residual_bytes: int = 0
    """What `lax.scan` keeps of each step."""
    carry_bytes_to_recompute: int = 0
    """The part of the carry from which one step's residuals can be made again."""
    carry_bytes_to_restart: int = 0
    """The part of the carry from which the residuals of all later steps can be made again."""
    forward_peak_bytes: int = 0
    peak_bytes: int = 0
    """The most that the gradient holds, apart from what is stacked. It is found only under a
    limit."""
    keeps_narrow_floats: bool = False
    """Whether its carry, its output or a residual has floats of under 32 bits."""

    @property
    def is_heavy(self) -> bool:
        """Whether a step saves, or reads, far more than its carry."""
        return (
            self.x_bytes > self.carry_bytes
            or self.residual_bytes > CARRIES_IN_A_HEAVY_STEP * self.carry_bytes
        )

    @property
    def varying(self) -> list[bool]:
        return [*self.varying_carry, *self.varying_ys]

    @classmethod
    def undifferentiated(cls, scan: TracedScan) -> "StepAnalysis":
        return cls([False] * scan.carries, [False] * (len(scan.body.out_avals) - scan.carries))

    @classmethod
    def of(
        cls, scan: TracedScan, operands: Leaves, varying: Mask, *, with_peak: bool = False
    ) -> "StepAnalysis":
        outputs_vary: list[bool] = []

        def loop(some: Leaves) -> tuple[Leaves, Leaves]:
            body, init = Body.of(scan, fill(some, operands))
            out = body.plain(init)
            outputs_vary[:] = autodiff.perturbed(out)
            return keep_only(outputs_vary, out), out

        def linearized() -> tuple[Leaves, Callable[[Leaves], object], Leaves]:
            return jax.vjp(loop, keep_only(varying, operands), has_aux=True)

        forward = jax.make_jaxpr(lambda: linearized()[1])().jaxpr
        given, returned = scan.split(scan.body.jaxpr.invars), scan.body.jaxpr.outvars
        step = cls(
            outputs_vary[: scan.carries],
            outputs_vary[scan.carries :],
            carry_bytes=size_of(returned[: scan.carries]),
            x_bytes=size_of(given.xs),
            y_bytes=size_of(returned[scan.carries :]),
            weight_bytes=size_of(compress(given.consts, varying)),
        )._with_residuals(forward, scan.length)
        if not with_peak:
            return step
        return replace(step, peak_bytes=_peak(linearized, forward, scan.length))

    def _with_residuals(self, forward: core.Jaxpr, length: int) -> "StepAnalysis":
        """The analysis, with what `lax.scan` would save.

        `forward` returns what the backward pass is given, and its last loop is the one that is
        analysed.
        """
        if not (loops := _loops(forward, length)):
            if any(self.varying) and kinds.holds(kinds.is_scan, forward):
                raise NotImplementedError(
                    f"loopcost does not recognize the gradient of a scan in JAX {jax.__version__}, "
                    "and so cannot tell what it holds; upgrade loopcost"
                )
            return self  # Nothing that the loop computes is needed.
        scan = TracedScan.of(loops[-1])
        body, _ = jaxprs.opened(scan.body)
        kept = set(jaxprs.variables(forward.outvars))
        is_residual = [var in kept for var in loops[-1].outvars[scan.carries :]]

        def carry_read(for_the_next: list[bool]) -> list[bool]:
            return scan.split(jaxprs.inputs_read(body, for_the_next + is_residual)).carry

        by_one = by_many = carry_read([False] * scan.carries)
        while (more := carry_read(by_many)) != by_many:
            by_many = more
        carry = scan.split(body.invars).carry
        return replace(
            self,
            residual_bytes=size_of(compress(body.outvars[scan.carries :], is_residual)),
            carry_bytes_to_recompute=size_of(compress(carry, by_one)),
            carry_bytes_to_restart=size_of(compress(carry, by_many)),
            forward_peak_bytes=liveness.peak(body),
            keeps_narrow_floats=any(avals.is_narrow_float(var.aval) for var in body.outvars),
        )


def _loops(jaxpr: core.Jaxpr, length: int) -> list[core.JaxprEqn]:
    return [eqn for eqn in filter(kinds.is_scan, jaxpr.eqns) if TracedScan.of(eqn).length == length]


def _peak(
    linearized: Callable[[], tuple[Leaves, Callable[[Leaves], object], Leaves]],
    forward: core.Jaxpr,
    length: int,
) -> int:
    def gradient() -> object:
        varying, pull_back, out = linearized()
        return out, pull_back(jax.tree.map(avals.zero_cotangent, varying))

    try:
        jaxpr = jaxprs.pruned(jax.make_jaxpr(gradient)().jaxpr)
    except NO_DERIVATIVE:  # As with a `lax.while_loop` in the step, which has only forward mode.
        jaxpr = forward
    passes = _loops(jaxpr, length)
    stacked: set[core.Var] = set()
    for loop in passes:
        scan = TracedScan.of(loop)
        xs, ys = scan.split(loop.invars).xs, loop.outvars[scan.carries :]
        stacked.update(jaxprs.variables([*xs, *ys]))
    # By the backward pass, the final carry has given way to its cotangent.
    final_carry = set(passes[0].outvars) if len(passes) > 1 else set()
    terms = _terms_of_the_weights_gradient(passes[-1]) if passes else set()
    return liveness.peak(jaxpr, left_out=stacked | final_carry | terms)


def _terms_of_the_weights_gradient(backward: core.JaxprEqn) -> set[core.Var]:
    """The products that a step adds to a weight's gradient, which are no larger than that gradient.

    A weight's gradient counts once. The sum itself normally lies in a result of the user's step,
    which is no temporary memory, so its bytes stand for these.
    """
    body, _ = jaxprs.opened(TracedScan.of(backward).body)
    terms = {
        var for total in liveness.running_sums(backward) for var in jaxprs.variables(total.invars)
    }
    products: set[core.Var] = set()
    for eqn in reversed(body.eqns):
        if (kinds.is_product(eqn) or kinds.is_transpose(eqn)) and eqn.outvars[0] in terms:
            products.add(eqn.outvars[0])
            if kinds.is_transpose(eqn):
                terms.update(jaxprs.variables(eqn.invars))
    return products
