"""`loopcost.fuse`: make a small loop one kernel, on a CPU or a GPU."""

from collections.abc import Callable

from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds, transformations, versions
from loopcost._jax.marks import Target
from loopcost._jax.wrapping import Arguments, Output, rewritten
from loopcost.fusing.decision import decide
from loopcost.fusing.marking import Marking, may_gain


def fuse(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """The same function, in which each small loop is one kernel.

    On an NVIDIA GPU it compiles that kernel itself. On a CPU, XLA does so once `fuse` has written
    out the loop's linear algebra. A loop that would not gain stays as it is, and only rounding
    changes. Wrap a loss or its gradient, and put the result under `jax.jit`.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, and returns one to call; not {function!r}")
    return rewritten(function, "fuse", lambda _: Marking(), _why_nothing_changes)


def would_change(jaxpr: core.Jaxpr) -> bool:
    loops = filter(kinds.is_loop, jaxprs.equations(jaxpr.eqns))
    return any(may_gain(loop) and not _stays_one_kernel(loop) for loop in loops)


def _stays_one_kernel(loop: core.JaxprEqn) -> bool:
    """Whether XLA makes it one kernel as it is, and will under the transformations around us.

    A `vmap` makes the products of vectors into those of matrices, and a gradient adds stacks.
    """
    gets_large_stacks = versions.DECLINES_LARGE_STACKS and transformations.is_under_a_derivative()
    if transformations.is_under_vmap() or gets_large_stacks or not avals.tracing_for_a_cpu():
        return False
    decision = decide(loop, Target("cpu"))
    is_helped = decision.removed or decision.asks_xla or decision.steps_in_a_chunk
    return decision.makes_one_kernel and not is_helped


def _why_nothing_changes(jaxpr: core.Jaxpr, name: str) -> str | None:
    if would_change(jaxpr):
        return None
    if not kinds.holds(kinds.is_loop, jaxpr):
        return (
            f"changed nothing in {name}, which has no loop; wrap the function that calls the loop"
        )
    return (
        f"changed nothing in {name}, whose loops are one kernel already, or too large to gain; "
        "loopcost.explain(..., card='cpu') says what each loop is"
    )
