"""A call that sees only arrays of numbers, and whose results have exactly the types asked for.

A kernel stands in for a loop, whose operands may be keys, be weakly typed, or vary over some axes
of a mesh and not others. What follows the loop was traced for the loop's own types.
"""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from loopcost._jax import avals
from loopcost._jax.leaves import Leaves

Function = Callable[[Leaves, list[jax.ShapeDtypeStruct]], Leaves]
"""It takes the operands, and the types of the results that it must give."""


def call_on_bits(
    function: Function, operands: Leaves, results: Sequence[jax.core.AbstractValue]
) -> Leaves:
    """It has no derivative and no batching rule, so it is for a program that is being lowered."""
    return list(_call.bind(*operands, function=function, results=tuple(results)))


def traced_on_bits(
    function: Callable[..., Leaves], types: Sequence[jax.core.AbstractValue]
) -> jax.stages.Traced:
    """A function of these types as a program of its own, even from inside `shard_map`."""

    def unchanged(operands: Leaves, _: object) -> Leaves:
        return operands

    def on_bits(*bits: jax.Array) -> Leaves:
        results = function(*call_on_bits(unchanged, list(bits), types))
        return call_on_bits(unchanged, results, _plain(map(jax.typeof, results)))

    return jax.jit(on_bits, keep_unused=True).trace(*map(_as_bits, types))


def _plain(types: Iterable[jax.core.AbstractValue]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(like.shape, like.dtype) for like in map(_as_bits, types)]


def _as_bits(aval: jax.core.AbstractValue) -> jax.ShapeDtypeStruct:
    like = jax.ShapeDtypeStruct(avals.shape_of(aval), avals.dtype_of(aval))
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        like = jax.eval_shape(jax.random.key_data, like)
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _lowering(
    context: mlir.LoweringRuleContext, *args: ir.Value, function: Function, results: object
) -> Sequence[ir.Value]:
    wanted = list(map(_as_bits, context.avals_out))
    lower = mlir.lower_fun(lambda *operands: function(list(operands), wanted))
    types = {"avals_in": _plain(context.avals_in), "avals_out": _plain(context.avals_out)}
    with jax.enable_x64(True):  # Or a 64-bit result would be taken for one of 32 bits.
        return lower(context.replace(**types), *args)


_call = core.Primitive("loopcost_on_bits")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(_call, _lowering)
