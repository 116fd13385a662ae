"""A tridiagonal solve with partial pivoting, as LAPACK's `gtsv` does it.

Thomas's algorithm, which does not pivot, would give NaN for a zero on the diagonal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.fusing.algebra.columns import ColumnLoop


class _Row(NamedTuple):
    """One equation, from the column that is being eliminated on."""

    first: jax.Array
    second: jax.Array
    third: jax.Array
    right_side: jax.Array


def tridiagonal_solve(
    _: ColumnLoop, below: jax.Array, diagonal: jax.Array, above: jax.Array, b: jax.Array
) -> list[jax.Array]:
    """As `lax.linalg.tridiagonal_solve`. All of it is NaN if the matrix is singular."""
    above = jnp.where(jnp.arange(len(above)) < len(above) - 1, above, 0)
    zero = jnp.zeros_like(diagonal[0])

    def eliminate(held: _Row, following: _Row) -> tuple[_Row, _Row]:
        swaps = _size(following.first) > _size(held.first)
        pivot = _Row(*(jnp.where(swaps, *pair) for pair in zip(following, held, strict=True)))
        other = _Row(*(jnp.where(swaps, *pair) for pair in zip(held, following, strict=True)))
        factor = other.first / pivot.first
        second, third, right_side = (
            x - factor * y for x, y in zip(other[1:], pivot[1:], strict=True)
        )
        return _Row(second, third, zero, right_side), pivot

    first = _Row(diagonal[0], above[0], zero, b[0])
    last, rows = lax.scan(eliminate, first, _Row(below[1:], diagonal[1:], above[1:], b[1:]))

    def substitute(solved: tuple[jax.Array, jax.Array], row: _Row) -> tuple[tuple, jax.Array]:
        x = (row.right_side - row.second * solved[0] - row.third * solved[1]) / row.first
        return (x, solved[0]), x

    end = last.right_side / last.first
    rest = lax.scan(substitute, (end, jnp.zeros_like(end)), rows, reverse=True)[1]
    is_singular = (last.first == 0) | (rows.first == 0).any()
    return [jnp.where(is_singular, jnp.nan, jnp.concatenate([rest, end[None]]))]


def _size(value: jax.Array) -> jax.Array:
    """LAPACK sizes a complex number by |re| + |im|."""
    return abs(value.real) + abs(value.imag)
