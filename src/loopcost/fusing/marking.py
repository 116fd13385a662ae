"""Which equations `fuse` marks when it first sees a function."""

from dataclasses import dataclass

from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds, marks, sources, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.marks import Target
from loopcost._jax.rewriting import Rewrite
from loopcost.fusing.decision import decide
from loopcost.fusing.kernel import outcomes
from loopcost.fusing.kernel.program import DeclinedError
from loopcost.fusing.lowering import Fusing
from loopcost.fusing.sizes import is_small_algebra


def may_gain(loop: core.JaxprEqn) -> bool:
    """Whether the loop may gain, or a derivative or a batch of it that is yet to be taken."""
    may_be_for_a_gpu = not avals.tracing_for_a_cpu()  # There any loop may become one kernel.
    if may_be_for_a_gpu or kinds.holds(is_small_algebra, *jaxprs.inner_jaxprs(loop)):
        return True
    xla_needs_help = versions.DECLINES_LARGE_STACKS or not versions.LOOPS_BECOME_ONE_KERNEL
    return xla_needs_help and decide(loop, Target("cpu")).makes_one_kernel


def why_no_mark(eqn: core.JaxprEqn) -> str | None:
    """A mark has no rule for a ref or a check, nor one that JAX's newer primitives could use."""
    newer = filter(kinds.is_high_level, jaxprs.equations([eqn]))
    unknown = next(
        (f"a {kinds.name_of(e)}" for e in newer if not kinds.is_high_level_numpy(e)), None
    )
    return kinds.unrepeatable(eqn) or ("a check" if kinds.has_checks(eqn) else unknown)


def can_be_marked(eqn: core.JaxprEqn) -> bool:
    return not why_no_mark(eqn)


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
        if obstacle := why_no_mark(eqn):
            declined = DeclinedError(f"it holds {obstacle}")
            outcomes.record(outcomes.Outcome(sources.calling_line(eqn), False, declined))
            return Marking(is_in_a_loop=True).inside(eqn, args)
        return marks.marked(lambda: jaxprs.bind(eqn, args), Fusing(self.is_in_a_loop))
