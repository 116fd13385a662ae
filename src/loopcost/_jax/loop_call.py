"""One of our loops as a single equation, until something differentiates it.

A `custom_jvp` alone would not do. `vmap` batches its rule after the rule has run, so the rule sees
one element's shapes, and keeps a shared weight's gradient for each element. And an outer loop could
not find it, to share a memory limit with it.
"""

from itertools import compress
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from loopcost._jax import autodiff, avals, jaxprs
from loopcost._jax.leaves import Leaves, fill, spread
from loopcost._jax.vmap import Axes, Vmap, define_batching


class Callee(Protocol):
    def differentiable(self, operands: Leaves) -> Leaves:
        """The loop, with its derivative rule."""

    def batched(self, vmap: Vmap, operands: Leaves, axes: Axes) -> tuple[Leaves, Axes]:
        """The loop of the batched body."""


class _LoopCall(core.Primitive):
    multiple_results = True

    def to_lojax(self, *operands: jax.Array, jaxpr: core.ClosedJaxpr, loop: Callee) -> Leaves:
        """JAX calls this before it lowers a loop that holds a high-level type or primitive."""
        return jaxprs.evaluate(jaxpr, operands)


_call = _LoopCall("loopcost_loop")


def call(loop: Callee, operands: Leaves) -> Leaves:
    """Bind a loop as one equation. It must be called under `jit`."""
    traced = jax.make_jaxpr(lambda *operands: loop.differentiable(list(operands)))(*operands)
    return list(_call.bind(*operands, jaxpr=traced, loop=loop))


def callee(eqn: core.JaxprEqn) -> Callee | None:
    return eqn.params["loop"] if eqn.primitive is _call else None


def _evaluate(*operands: jax.Array, jaxpr: core.ClosedJaxpr, loop: Callee) -> Leaves:
    return jaxprs.evaluate(jaxpr, operands)


def _jvp(
    primals: Leaves, tangents: Leaves, jaxpr: core.ClosedJaxpr, loop: Callee
) -> tuple[Leaves, Leaves]:
    given = autodiff.nonzero(tangents)
    out, found = autodiff.jvp(lambda flat: jaxprs.evaluate(jaxpr, flat), list(primals), given)
    return out, fill(found, (ad.Zero(jax.typeof(leaf).to_tangent_aval()) for leaf in out))


def _transpose(cotangents: Leaves, *args: Any, jaxpr: core.ClosedJaxpr, loop: Callee) -> Leaves:
    """Transpose a linear scan, for `jax.linear_transpose`. A gradient never comes here."""
    is_linear = [ad.is_undefined_primal(arg) for arg in args]
    shapes = [avals.shaped_like(arg.aval) for arg in compress(args, is_linear)]

    def function(linear: Leaves) -> Leaves:
        return jaxprs.evaluate(jaxpr, fill(spread(is_linear, linear), args))

    given = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    return spread(is_linear, *jax.linear_transpose(function, shapes)(given))


_call.def_effectful_abstract_eval(lambda *_, jaxpr, loop: (jaxpr.out_avals, jaxpr.effects))
_call.def_impl(_evaluate)
mlir.register_lowering(_call, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
define_batching(_call, lambda vmap, args, axes, jaxpr, loop: loop.batched(vmap, list(args), axes))
