"""The Cholesky factor, as LAPACK's `potrf` gives it."""

import jax
import jax.numpy as jnp

from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, row_and_column_indices


def cholesky(loop: ColumnLoop, a: jax.Array) -> list[jax.Array]:
    """The lower factor, from the lower triangle. All of it is NaN if `a` is not definite."""
    row, column = row_and_column_indices(a)

    # Each column is left unscaled until the end, so that a step is one expression of `a`.
    def eliminate(j: Index, a: jax.Array) -> jax.Array:
        below = index_in(a, j, axis=1)
        multiples = jnp.conj(below) / index_in(below, j).real
        return jnp.where(column > j, a - below[:, None] * multiples, a)

    reduced = loop(len(a) - 1, eliminate, a)
    pivots = jnp.where(row == column, reduced.real, 0).sum(0)
    factor = jnp.where(row == column, jnp.sqrt(pivots), reduced / jnp.sqrt(pivots))
    return [jnp.where((pivots > 0).all(), jnp.where(row >= column, factor, a), jnp.nan)]
