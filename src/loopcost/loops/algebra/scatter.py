"""A small scatter, by comparing every update's target with every place.

Few loops scatter on purpose. But the gradient of `x[permutation]` does, and so does that of a sort
or of `jnp.diagonal`.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def scatter(
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    numbers: lax.ScatterDimensionNumbers,
    clips: bool,
    adds: bool,
) -> list[jax.Array]:
    """As `lax.scatter_add`, or as `lax.scatter`, of whose duplicates the last one wins."""
    batch = numbers.operand_batching_dims
    others = [axis for axis in range(operand.ndim) if axis not in batch]
    of_an_index = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    batch_of_updates = [of_an_index[axis] for axis in numbers.scatter_indices_batching_dims]

    def flat(array: jax.Array, batch: Sequence[int]) -> jax.Array:
        array = jnp.moveaxis(array, batch, range(len(batch)))
        return array.reshape(*array.shape[: len(batch)], -1)

    # The gather that mirrors this scatter reads from each place where that would write.
    shape = [operand.shape[axis] for axis in others]
    places = lax.iota("int32", math.prod(shape))
    numbered = lax.broadcast_in_dim(places.reshape(shape), operand.shape, others)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    collapsed = (*numbers.inserted_window_dims, *batch)
    targets = lax.gather(
        numbered,
        indices,
        lax.GatherDimensionNumbers(*map(tuple, numbers)),
        [1 if axis in collapsed else next(window) for axis in range(operand.ndim)],
        mode="clip" if clips else "fill",
        fill_value=-1,
    )
    targets, updates = flat(targets, batch_of_updates), flat(updates, batch_of_updates)
    out = flat(operand, batch)
    for i in range(updates.shape[-1]):
        update = updates[..., i, None]
        out = jnp.where(targets[..., i, None] == places, out + update if adds else update, out)
    out = out.reshape(*out.shape[:-1], *shape)
    return [jnp.moveaxis(out, range(len(batch)), batch)]
