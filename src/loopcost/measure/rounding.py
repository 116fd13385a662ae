"""How far rounding alone can move the output of a function that we did not write."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from loopcost.loops._jax import jaxprs
from loopcost.measure.agreement import is_float

_ONLY_MOVE_DATA = frozenset({
    "broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "gather", "pad", "reshape", "rev",
    "select_n", "slice", "split", "squeeze", "transpose",
})  # fmt: skip


def eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)


def coarsest_arithmetic(closed: core.ClosedJaxpr, output: int) -> np.dtype | None:
    """The coarsest type that anything on the way to an output is rounded to.

    A bfloat16 argument that is widened before use is exact, and so does not count.
    """
    jaxpr = jaxprs.opened(closed)[0]
    needed = jaxprs.pruned(jaxpr, [i == output for i in range(len(jaxpr.outvars))])
    dtypes = {
        var.aval.dtype
        for eqn in jaxprs.equations(needed.eqns)
        if eqn.primitive.name not in _ONLY_MOVE_DATA and not any(core.jaxprs_in_params(eqn.params))
        for var in eqn.outvars
        if isinstance(var.aval, jax.core.ShapedArray)
    }
    return max((d for d in dtypes if jnp.issubdtype(d, jnp.inexact)), key=eps, default=None)


def nudged(data: Sequence[jax.Array], dtype: np.dtype, seed: int) -> tuple[jax.Array, ...]:
    """With each float moved up or down by about the last place of `dtype`."""
    rng = np.random.default_rng(seed)

    def nudge(array: jax.Array) -> jax.Array:
        factors = 1 + eps(dtype) * rng.choice([-1, 1], array.shape)
        values = (np.asarray(array) * factors).astype(array.dtype)
        return jax.device_put(values.item() if array.weak_type else values, array.sharding)  # type: ignore[attr-defined]

    return tuple(nudge(array) if is_float(array) else array for array in data)
