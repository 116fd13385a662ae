"""The arithmetic of an equation, and the type in which it is done."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds

_ONLY_MOVE_DATA = frozenset({
    "broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "gather", "pad", "reshape", "rev",
    "select_n", "slice", "split", "squeeze", "transpose",
})  # fmt: skip
_FAST_PRODUCTS_IN = {"gpu": np.dtype("float16"), "tpu": np.dtype(jnp.bfloat16)}
"""A GPU's TensorFloat-32 has the digits of float16."""


def flops(eqn: core.JaxprEqn) -> int:
    """The operations of a product or a convolution on one device, and 0 for anything else."""
    if not (kinds.is_product(eqn) or kinds.is_convolution(eqn)):
        return 0
    left, right = (avals.shape_of(atom.aval) for atom in eqn.invars)
    result = eqn.outvars[0].aval
    numbers = eqn.params["dimension_numbers"]
    if kinds.is_product(eqn):
        terms = math.prod(left[axis] for axis in numbers[0][0])
    else:
        terms = math.prod(right) // max(right[numbers.rhs_spec[0]], 1)
    return 2 * terms * avals.device_bytes(result) // avals.dtype_of(result).itemsize


def _is_a_fast_product(eqn: core.JaxprEqn) -> bool:
    """Whether an accelerator may round a product's float32 operands, as it does by default."""
    if not (kinds.is_product(eqn) or kinds.is_convolution(eqn)):
        return False
    is_exact = eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    return not is_exact and avals.dtype_of(eqn.invars[0].aval) in ("float32", "complex64")


def floats_computed(closed: core.ClosedJaxpr, output: int | None, platform: str) -> set[np.dtype]:
    """The types that anything on the way to one output, or to any, is rounded to.

    A bfloat16 argument that is widened before use is exact, and so does not count.
    """
    jaxpr = jaxprs.opened(closed)[0]
    needed = jaxprs.pruned(jaxpr, [output in (i, None) for i in range(len(jaxpr.outvars))])
    dtypes = {
        var.aval.dtype
        for eqn in jaxprs.equations(needed.eqns)
        if eqn.primitive.name not in _ONLY_MOVE_DATA and not any(core.jaxprs_in_params(eqn.params))
        for var in eqn.outvars
        if isinstance(var.aval, jax.core.ShapedArray)
    }
    if platform in _FAST_PRODUCTS_IN and kinds.holds(_is_a_fast_product, needed):
        dtypes.add(_FAST_PRODUCTS_IN[platform])
    return {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)}
