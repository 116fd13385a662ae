"""LU with partial pivoting, as LAPACK's `getrf` gives it."""

import jax
import jax.numpy as jnp
from jax import lax

from loopcost._jax import avals
from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, row_and_column_indices

Factors = tuple[jax.Array, jax.Array, jax.Array]


def lu(loop: ColumnLoop, a: jax.Array) -> list[jax.Array]:
    """Both factors in one matrix, the pivots and the permutation, as `lax.linalg.lu` returns."""
    row, column = row_and_column_indices(a)
    rows, steps = row[:, 0], lax.iota("int32", min(a.shape))

    def eliminate(j: Index, factors: Factors) -> Factors:
        a, pivots, permutation = factors
        # LAPACK takes the first of the largest, and sizes a complex number by |re| + |im|.
        candidates = index_in(a, j, axis=1)
        sizes = jnp.where(rows >= j, abs(candidates.real) + abs(candidates.imag), -1)
        # Not an argmax, which JAX cannot lower for a float64 once a local `enable_x64` has ended.
        largest = jnp.where((sizes < sizes.max()) | (rows < j), len(a), rows).min()

        def swapped(array: jax.Array, place: jax.Array) -> jax.Array:
            others = jnp.where(place == largest, index_in(array, j), array)
            return jnp.where(place == j, index_in(array, largest), others)

        pivot = index_in(candidates, largest)
        # Under a pivot of zero the column is zero already, and a singular matrix gets no NaN.
        multiples = swapped(candidates, rows)[:, None] / jnp.where(pivot == 0, 1, pivot)
        top, a = index_in(a, largest), swapped(a, row)
        below = jnp.where(column > j, a - multiples * top, jnp.where(column == j, multiples, a))
        pivots = jnp.where(steps == j, largest, pivots)
        return jnp.where(row > j, below, a), pivots, swapped(permutation, rows)

    init = a, avals.varying_like(a, steps), avals.varying_like(a, rows)
    return list(loop(len(steps), eliminate, init))


def permutation(pivots: jax.Array, size: int) -> jax.Array:
    """As `lax.linalg.lu_pivots_to_permutation`, with any batch in front."""
    places = lax.iota(pivots.dtype, size)

    def swap(j: jax.Array, order: jax.Array) -> jax.Array:
        is_the_pivot = places == index_in(pivots, j, axis=-1)[..., None]
        at_the_pivot = jnp.where(is_the_pivot, order, 0).sum(-1, order.dtype, keepdims=True)
        others = jnp.where(is_the_pivot, index_in(order, j, axis=-1)[..., None], order)
        return jnp.where(places == j, at_the_pivot, others)

    start = avals.varying_like(pivots, jnp.broadcast_to(places, (*pivots.shape[:-1], size)))
    return lax.fori_loop(0, pivots.shape[-1], swap, start)
