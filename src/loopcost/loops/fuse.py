"""`loopcost.fuse`: keep a loop in one kernel, by writing out its small linear algebra."""

from collections.abc import Callable

import jax
from jax.extend import core

from loopcost.loops._jax import jaxprs, kinds
from loopcost.loops._jax.fusible import Marking, is_small_algebra
from loopcost.loops.wrapping import Arguments, Output, rewritten


def fuse(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """The same function, with the small linear algebra in its loops written so that XLA fuses it.

    It covers products, Cholesky, triangular solves, LU, QR and short sorts, at the sizes that
    gain. Only rounding changes. Wrap a loss or its gradient, and put the result under `jax.jit`.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, and returns one to call; not {function!r}")
    return rewritten(function, "fuse", lambda _: Marking(), _shortfall)


def would_change(jaxpr: core.Jaxpr) -> bool:
    loops = filter(kinds.is_loop, jaxprs.equations(jaxpr.eqns))
    bodies = [body for loop in loops for body in jaxprs.inner_jaxprs(loop)]
    return kinds.holds(is_small_algebra, *bodies)


def _shortfall(jaxpr: core.Jaxpr, name: str) -> str | None:
    if would_change(jaxpr):
        return None
    if not kinds.holds(kinds.is_loop, jaxpr):
        return (
            f"changed nothing in {name}, which has no loop; wrap the function that calls the loop"
        )
    return (
        f"changed nothing in {name}, whose loops hold no linear algebra small enough to gain on "
        f"JAX {jax.__version__}; loopcost.explain(..., card='cpu') says what each loop is"
    )
