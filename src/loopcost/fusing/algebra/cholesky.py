"""The Cholesky factor, as LAPACK's `potrf` gives it."""

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, row_and_column_indices
from loopcost.fusing.algebra.product import product

LARGEST_TO_UPDATE_WHOLE = 6
"""Beyond that, rewriting the matrix for each column takes up to three times as long."""


def cholesky(loop: ColumnLoop, a: jax.Array) -> list[jax.Array]:
    """The lower factor, from the lower triangle. All of it is NaN if `a` is not definite."""
    row, column = row_and_column_indices(a)
    factorise = _updating_the_whole if len(a) <= LARGEST_TO_UPDATE_WHOLE else _column_by_column
    factor, is_definite = factorise(loop, a)
    return [jnp.where(is_definite, jnp.where(row >= column, factor, a), jnp.nan)]


def _diagonal(a: jax.Array) -> jax.Array:
    row, column = row_and_column_indices(a)
    return jnp.where(row == column, a.real, 0).sum(0)


def _updating_the_whole(loop: ColumnLoop, a: jax.Array) -> tuple[jax.Array, jax.Array]:
    row, column = row_and_column_indices(a)

    # Each column is left unscaled until the end, so that a step is one expression of `a`.
    def eliminate(j: Index, a: jax.Array) -> jax.Array:
        below = index_in(a, j, axis=1)
        multiples = jnp.conj(below) / index_in(below, j).real
        return jnp.where(column > j, a - below[:, None] * multiples, a)

    reduced = loop(len(a) - 1, eliminate, a)
    pivots = _diagonal(reduced)
    factor = jnp.where(row == column, jnp.sqrt(pivots), reduced / jnp.sqrt(pivots))
    return factor, (pivots > 0).all()


def _column_by_column(loop: ColumnLoop, a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns are kept as rows, whose elements lie side by side. Those to come are zero."""
    row, column = row_and_column_indices(a)
    given = jnp.where(row >= column, a, 0).T

    def add_a_column(j: Index, found: jax.Array) -> jax.Array:
        weights = jnp.conj(index_in(found, j, axis=1))
        (explained,) = product(weights, found, ((0,), (0,)), ((), ()), a.dtype)
        rest = lax.optimization_barrier(index_in(given, j) - explained)
        scaled = rest / jnp.sqrt(index_in(rest, j).real)
        return lax.dynamic_update_index_in_dim(found, scaled, j, 0, allow_negative_indices=False)

    factor = loop(len(a), add_a_column, jnp.zeros_like(a)).T
    diagonal = _diagonal(factor)
    return jnp.where(row == column, diagonal, factor), (diagonal > 0).all()
