"""A triangular solve, by substitution."""

import jax
import jax.numpy as jnp

from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, row_and_column_indices


def triangular_solve(
    loop: ColumnLoop,
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> list[jax.Array]:
    """With the options of `lax.linalg.triangular_solve`. The other triangle may hold anything."""
    a = jnp.conj(a) if conjugate_a else a
    # x @ a = b is a.T @ x.T = b.T, which undoes a transpose that was asked for.
    if transpose_a == left_side:
        a, lower = a.T, not lower
    b = b if left_side else b.T
    row, _ = row_and_column_indices(b)

    def substitute(step: Index, b: jax.Array) -> jax.Array:
        j = step if lower else len(a) - 1 - step
        column = index_in(a, j, axis=1)
        solved = index_in(b, j) if unit_diagonal else index_in(b, j) / index_in(column, j)
        is_unsolved = row > j if lower else row < j
        return jnp.where(is_unsolved, b - column[:, None] * solved, jnp.where(row == j, solved, b))

    x = loop(len(a), substitute, b)
    return [x if left_side else x.T]
