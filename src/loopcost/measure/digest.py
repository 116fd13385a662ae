"""A short name for a traced program, which changes when what it computes does.

Names, source lines and comments are left out. Nothing is compiled, so the program that a GPU ran
can be named on any machine.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from loopcost._jax import kinds
from loopcost._jax.describing import Describer, short


def of_function(
    function: Callable[..., object], args: Sequence[object], values: Sequence[object] = ()
) -> str:
    """A function's digest.

    `values` count too if they can change the work, as a `while_loop`'s bound can.
    """
    jaxpr = jax.jit(lambda *args: function(*args)).trace(*args).jaxpr
    if values and kinds.holds(lambda eqn: kinds.is_while(eqn) or kinds.is_cond(eqn), jaxpr):
        return short(Describer().describe([jaxpr, *jax.tree.leaves(values)]).encode())
    return of_jaxpr(jaxpr)


def of_jaxpr(jaxpr: core.ClosedJaxpr) -> str:
    return short(Describer().describe(jaxpr).encode())
