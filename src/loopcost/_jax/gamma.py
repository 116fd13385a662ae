"""`lgamma` and `digamma` as plain arithmetic, which is what they were before JAX 0.12.1.

Since then each is a library's call, which no kernel can hold. Every Poisson, gamma and Student
likelihood has them.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.extend.core import primitives as p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo
from jax.interpreters import mlir

from loopcost._jax import versions


def _lowered_to(operation: Callable[[ir.Value], ir.Value], name: str) -> core.Primitive:
    """It has no derivative and no batching rule, since it is bound only while lowering."""

    def lowering(_: mlir.LoweringRuleContext, x: ir.Value) -> Sequence[ir.Value]:
        return [operation(x)]

    primitive = core.Primitive(f"loopcost_{name}")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lowering)
    return primitive


_PLAIN = {
    p.lgamma_p: _lowered_to(chlo.lgamma, "lgamma"),
    p.digamma_p: _lowered_to(chlo.digamma, "digamma"),
}


def is_a_call(eqn: core.JaxprEqn) -> bool:
    return versions.CALLS_A_LIBRARY_FOR_GAMMA and eqn.primitive in _PLAIN


def plain_form_of(eqn: core.JaxprEqn) -> Callable[[jax.Array], jax.Array]:
    return _PLAIN[eqn.primitive].bind
