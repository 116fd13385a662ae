"""What a marked program becomes when it is lowered, and nothing will transform it any more."""

from dataclasses import dataclass

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, marks, one_kernel, traced, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.marks import Target
from loopcost._jax.rewriting import FinalRewrite
from loopcost._jax.traced import TracedScan
from loopcost.fusing import chunks, invariants, sizes
from loopcost.fusing.algebra import columns
from loopcost.fusing.decision import decide
from loopcost.fusing.kernel import whole_loop
from loopcost.fusing.operations import operation_of, written_out


@dataclass(frozen=True)
class Fusing:
    """The `marks.Marker` of `fuse`."""

    is_in_a_loop: bool = False
    """True for a part of a loop that could not be marked whole."""

    def lowered(self, jaxpr: core.ClosedJaxpr, args: Leaves, target: Target) -> Leaves:
        return jaxprs.evaluate(laid_open(jaxpr), args, _Deciding(target, self.is_in_a_loop))

    def before_splitting(self, jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
        return invariants.hoisted(jaxpr) if versions.STACKS_INVARIANT_RESIDUALS else jaxpr


def laid_open(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program, without its marks, its custom derivative rules and its unused work."""
    rule = _DroppingRules()
    if rule.finds_any(jaxpr.jaxpr):
        jaxpr = jaxprs.retraced(rule.function(jaxpr), jaxpr)
    return jaxprs.pruned_whole(jaxpr)


class _DroppingRules(FinalRewrite):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        has_rules = kinds.has_custom_derivative(eqn) or kinds.is_high_level_numpy(eqn)
        return marks.is_mark(eqn) or has_rules

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return self.function(traced.primal_program(eqn, args))()


@dataclass(frozen=True)
class _Deciding(FinalRewrite):
    """Decides for each loop. In one that stays with the runtime, it decides for the inner loops."""

    target: Target
    is_in_a_loop: bool

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if kinds.is_loop(eqn):
            return True
        operation = operation_of(eqn) if self.is_in_a_loop else None
        return bool(operation and sizes.gains_by_itself(operation, self.target.platform))

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if not kinds.is_loop(eqn):
            return _written_out(eqn, args, self.target.platform)
        if self.target.platform == "cuda":
            outputs = whole_loop.as_one_kernel(eqn, args, self.target)
            if outputs is not None:
                return outputs
        decision = decide(eqn, self.target)
        if not decision.makes_one_kernel:
            return _Deciding(self.target, is_in_a_loop=True).inside(eqn, args)
        if decision.steps_in_a_chunk:
            step = _WritingAllOut().function(TracedScan.of(eqn).body)
            return chunks.scan_in_chunks(eqn, args, step, decision.steps_in_a_chunk)
        if not (decision.removed or decision.asks_xla):  # It is one kernel already.
            return jaxprs.bind(eqn, args)

        def loop(*args: jax.Array) -> Leaves:
            return _WritingAllOut().inside(eqn, list(args))

        return one_kernel.as_one_kernel(loop, args) if decision.asks_xla else loop(*args)


class _WritingAllOut(FinalRewrite):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        return sizes.is_small_algebra(eqn) and not one_kernel.fits_in_a_kernel(eqn)

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return _written_out(eqn, args, "cpu")


def _written_out(eqn: core.JaxprEqn, args: Leaves, platform: str) -> Leaves:
    operation = operation_of(eqn)
    assert operation
    if platform != "cpu":
        return written_out(operation, columns.unrolled, args)
    # Each element of an operand is read many times. Without the barrier XLA computes it anew each
    # time, and `w @ sin(h)` takes a sine for each of its terms.
    return written_out(operation, columns.rolled, jax.lax.optimization_barrier(args))
