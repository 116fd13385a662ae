"""`loopcost.fuse`: make a small loop one kernel, on a CPU or a GPU."""

from collections.abc import Callable

from jax.extend import core

from loopcost._jax import jaxprs, kinds
from loopcost._jax.wrapping import Arguments, Output, rewritten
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
    return any(map(may_gain, filter(kinds.is_loop, jaxprs.equations(jaxpr.eqns))))


def _why_nothing_changes(jaxpr: core.Jaxpr, name: str) -> str | None:
    if would_change(jaxpr):
        return None
    if not kinds.holds(kinds.is_loop, jaxpr):
        return (
            f"changed nothing in {name}, which has no loop; wrap the function that calls the loop"
        )
    return (
        f"changed nothing in {name}, whose loops hold no linear algebra small enough to gain; "
        "loopcost.explain(..., card='cpu') says what each loop is"
    )
