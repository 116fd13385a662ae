"""Which equations `fuse` marks when it first sees a function."""

from dataclasses import dataclass

from jax.extend import core

from loopcost._jax import jaxprs, kinds, marks, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.marks import Target
from loopcost._jax.rewriting import Rewrite
from loopcost.fusing.decision import decide
from loopcost.fusing.lowering import Fusing
from loopcost.fusing.sizes import is_small_algebra


def may_gain(loop: core.JaxprEqn) -> bool:
    """Whether the loop may gain, or a derivative or a batch of it that is yet to be taken."""
    if kinds.holds(is_small_algebra, *jaxprs.inner_jaxprs(loop)):
        return True
    xla_needs_help = versions.DECLINES_LARGE_STACKS or not versions.LOOPS_BECOME_ONE_KERNEL
    return xla_needs_help and decide(loop, Target("cpu")).makes_one_kernel


def can_be_marked(eqn: core.JaxprEqn) -> bool:
    """A mark has no rule for a ref or a check, nor one that JAX's newer primitives could use."""
    has_newer_primitives = any(map(kinds.is_high_level, jaxprs.equations([eqn])))
    return not (kinds.unrepeatable(eqn) or kinds.has_checks(eqn) or has_newer_primitives)


@dataclass(frozen=True)
class Marking(Rewrite):
    """Marks each outermost loop that may gain, and each custom rule that may hide one."""

    is_in_a_loop: bool = False
    """True inside a loop that cannot be marked whole, whose operations are marked one by one."""

    reaches_backward_passes = True

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if kinds.is_loop(eqn):
            return may_gain(eqn) or kinds.holds(kinds.runs_a_python_rule, *jaxprs.inner_jaxprs(eqn))
        if kinds.has_custom_derivative(eqn):
            holds_some = any(map(self.finds_any, jaxprs.inner_jaxprs(eqn)))
            return (holds_some or kinds.runs_a_python_rule(eqn)) and can_be_marked(eqn)
        return self.is_in_a_loop and is_small_algebra(eqn)

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if not can_be_marked(eqn):
            return Marking(is_in_a_loop=True).inside(eqn, args)
        return marks.marked(lambda: jaxprs.bind(eqn, args), Fusing(self.is_in_a_loop))
