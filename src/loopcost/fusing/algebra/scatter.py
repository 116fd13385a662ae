"""A small scatter, as one update after another.

Few loops scatter on purpose. But the gradient of `x[permutation]` does, and so does that of a sort
or of `jnp.diagonal`.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, unrolled

MOST_COMPARISONS = 256
"""Up to this many pairs of an update and a place, comparing each pair is quicker than a loop."""


def scatter(
    loop: ColumnLoop,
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

    def by_comparing(i: Index, out: jax.Array) -> jax.Array:
        target, update = (index_in(array, i, axis=-1)[..., None] for array in (targets, updates))
        return jnp.where(target == places, out + update if adds else update, out)

    def in_place(i: Index, out: jax.Array) -> jax.Array:
        target, update = index_in(targets, i), index_in(updates, i)
        old = index_in(out, target)  # A dropped update has the target -1, which is clamped to 0.
        new = jnp.where(target < 0, old, old + update if adds else update)
        return lax.dynamic_update_index_in_dim(out, new, target, 0, allow_negative_indices=False)

    count = updates.shape[-1]
    if count * len(places) <= MOST_COMPARISONS:
        out = unrolled(count, by_comparing, out)
    else:
        out = loop(count, by_comparing if batch or loop is unrolled else in_place, out)
    out = out.reshape(*out.shape[:-1], *shape)
    return [jnp.moveaxis(out, range(len(batch)), batch)]
