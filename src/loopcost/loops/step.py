"""What one step of a loop is, to one derivative: which values vary, and the bytes that it needs.

All is read from the gradient of `lax.scan`, traced and never run. So whatever JAX would do with a
checkpoint or a loop inside the step is already in the figures.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import jax
from jax.extend import core

from loopcost.loops import compat, jaxprs, liveness
from loopcost.loops.body import Signature
from loopcost.loops.jaxprs import Leaves, Mask, fill, keep_only
from loopcost.loops.liveness import size_of

NO_DERIVATIVE = ValueError, NotImplementedError
"""What JAX raises for an operation that it cannot differentiate."""


@dataclass(frozen=True)
class Step:
    """Sizes are bytes on one device."""

    varying_carry: Mask
    varying_ys: Mask
    carry: int = 0
    x: int = 0
    y: int = 0
    weights: int = 0
    """The constants that have a gradient."""
    saved: int = 0
    """What `lax.scan` keeps of each step."""
    needed_by_one: int = 0
    """The part of the carry from which that can be made again."""
    needed_by_many: int = 0
    """The part from which it can be made again for the steps that follow too."""
    forward_peak: int = 0
    peak: int = 0
    """The most that the gradient holds, apart from what is stacked. Found only for a limit."""

    @property
    def heavy(self) -> bool:
        """Whether a step saves, or reads, far more than its carry."""
        return self.x > self.carry or self.saved > 5 * self.carry

    @property
    def varying(self) -> list[bool]:
        return [*self.varying_carry, *self.varying_ys]

    @classmethod
    def constant(cls, signature: Signature) -> "Step":
        """When nothing is differentiated."""
        ys = len(signature.jaxpr.out_avals) - signature.carries
        return cls([False] * signature.carries, [False] * ys)

    @classmethod
    def of(
        cls, signature: Signature, operands: Leaves, varying: Mask, *, with_peak: bool = False
    ) -> "Step":
        outputs_vary: list[bool] = []

        def loop(some: Leaves) -> tuple[Leaves, Leaves]:
            body, init = signature.split(fill(some, operands))
            out = body.plain(init)
            outputs_vary[:] = jaxprs.perturbed(out)
            return keep_only(outputs_vary, out), out

        def linearized() -> tuple[Leaves, Callable[[Leaves], object], Leaves]:
            return jax.vjp(loop, keep_only(varying, operands), has_aux=True)

        forward = jax.make_jaxpr(lambda: linearized()[1])().jaxpr
        given, returned = signature.jaxpr.jaxpr.invars, signature.jaxpr.jaxpr.outvars
        step = cls(
            outputs_vary[: signature.carries],
            outputs_vary[signature.carries :],
            carry=size_of(returned[: signature.carries]),
            x=size_of(given[signature.consts + signature.carries :]),
            y=size_of(returned[signature.carries :]),
            weights=size_of(compress(given[: signature.consts], varying)),
        )._with_residuals(forward, signature.length)
        return (
            replace(step, peak=_peak(linearized, forward, signature.length)) if with_peak else step
        )

    def _with_residuals(self, forward: core.Jaxpr, length: int) -> "Step":
        """`forward` returns what the backward pass is given. Its last loop is ours."""
        loops = _loops(forward, length)
        if not loops:
            return self
        consts, carries = compat.scan_arity(loops[-1])
        body, _ = compat.opened(loops[-1].params["jaxpr"])
        kept = set(jaxprs.variables(forward.outvars))
        is_saved = [var in kept for var in loops[-1].outvars[carries:]]

        def carry_read(for_the_next: list[bool]) -> list[bool]:
            return compat.inputs_read(body, for_the_next + is_saved)[consts : consts + carries]

        by_one = by_many = carry_read([False] * carries)
        while (more := carry_read(by_many)) != by_many:
            by_many = more
        carry = body.invars[consts : consts + carries]
        return replace(
            self,
            saved=size_of(compress(body.outvars[carries:], is_saved)),
            needed_by_one=size_of(compress(carry, by_one)),
            needed_by_many=size_of(compress(carry, by_many)),
            forward_peak=liveness.peak(body),
        )


def _loops(jaxpr: core.Jaxpr, length: int) -> list[core.JaxprEqn]:
    scans = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan")
    return [eqn for eqn in scans if eqn.params["length"] == length]


def _peak(
    linearized: Callable[[], tuple[Leaves, Callable[[Leaves], object], Leaves]],
    forward: core.Jaxpr,
    length: int,
) -> int:
    def gradient() -> object:
        varying, pull_back, out = linearized()
        return out, pull_back(jax.tree.map(compat.zero_cotangent, varying))

    try:
        jaxpr = compat.pruned(jax.make_jaxpr(gradient)().jaxpr)
    except NO_DERIVATIVE:  # As with a `lax.while_loop` in the step, which has only forward mode.
        jaxpr = forward
    stacked: set[core.Var] = set()
    for loop in _loops(jaxpr, length):
        consts, carries = compat.scan_arity(loop)
        stacked.update(
            jaxprs.variables([*loop.invars[consts + carries :], *loop.outvars[carries:]])
        )
    # By the backward pass, the final carry has given way to its cotangent.
    passes = _loops(jaxpr, length)
    final_carry = set(passes[0].outvars) if len(passes) > 1 else set()
    terms = _terms_of_the_weights_gradient(passes[-1]) if passes else set()
    return liveness.peak(jaxpr, left_out=stacked | final_carry | terms)


def _terms_of_the_weights_gradient(backward: core.JaxprEqn) -> set[core.Var]:
    """The products that a step adds to it, which are no larger than it is.

    A weight's gradient counts once. The sum itself normally lies in a result of the user's step,
    which is no temporary memory, so its bytes stand for these.
    """
    body, _ = compat.opened(backward.params["jaxpr"])
    terms = {
        var for total in liveness.running_sums(backward) for var in jaxprs.variables(total.invars)
    }
    products: set[core.Var] = set()
    for eqn in reversed(body.eqns):
        if eqn.primitive.name in ("dot_general", "transpose") and eqn.outvars[0] in terms:
            products.add(eqn.outvars[0])
            if eqn.primitive.name == "transpose":
                terms.update(jaxprs.variables(eqn.invars))
    return products


def may_have_checkpoints(body: core.ClosedJaxpr) -> bool:
    """An inner loop may be one of ours, whose checkpoints only show once it is differentiated."""
    names = {eqn.primitive.name for eqn in compat.equations(body.jaxpr.eqns)}
    return not names.isdisjoint({"remat2", "checkpoint", "scan", "while", "call_hi_primitive"})


def carry_read(body: core.ClosedJaxpr, consts: int, carries: int) -> tuple[bool, ...]:
    """Which leaves of its carry a step reads. It overwrites the others, so none need be stored."""
    read = compat.inputs_read(body.jaxpr, [True] * len(body.out_avals))
    return tuple(read[consts : consts + carries])
