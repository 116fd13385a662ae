"""A matrix product, as a sum of outer products."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[Sequence[int], Sequence[int]]
"""Of the left operand, and of the right one."""


MOST_FUSED_TERMS = 8
"""A longer sum is kept apart from what reads it. Fused with a `tanh`, one of 12 terms takes
twice as long."""


class Sizes(NamedTuple):
    batch: int
    rows: int
    summed: int
    columns: int


def other_axes(ndim: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in some for some in taken)]


def sizes(left: Sequence[int], right: Sequence[int], summed: Axes, batch: Axes) -> Sizes:
    def size(shape: Sequence[int], axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    rows = size(left, other_axes(len(left), summed[0], batch[0]))
    columns = size(right, other_axes(len(right), summed[1], batch[1]))
    return Sizes(size(left, batch[0]), rows, size(left, summed[0]), columns)


def product(
    left: jax.Array, right: jax.Array, summed: Axes, batch: Axes, dtype: jnp.dtype
) -> list[jax.Array]:
    """As `lax.dot_general`. Like XLA, it sums 16-bit floats in 32 bits."""
    summing = jnp.result_type(left.dtype, right.dtype, dtype, jnp.float32)
    rows, columns = (
        other_axes(left.ndim, summed[0], batch[0]),
        other_axes(right.ndim, summed[1], batch[1]),
    )
    # Both become (summed, *batch, *rows, *columns), with a size of 1 for what the other has.
    left = lax.transpose(left, [*summed[0], *batch[0], *rows]).astype(summing)
    right = lax.transpose(right, [*summed[1], *batch[1], *columns]).astype(summing)
    left, right = (x.reshape(-1, *x.shape[len(summed[0]) :]) for x in (left, right))
    first_row = 1 + len(batch[0])
    left = lax.expand_dims(left, range(left.ndim, left.ndim + len(columns)))
    right = lax.expand_dims(right, range(first_row, first_row + len(rows)))
    # Not `(left * right).sum(0)`: XLA hands a large reduction to a library, which ends the kernel.
    # That is reported in https://github.com/jax-ml/jax/issues/37465.
    total = functools.reduce(operator.add, (a * b for a, b in zip(left, right, strict=True)))
    if len(left) > MOST_FUSED_TERMS:
        total = lax.optimization_barrier(total)
    return [total.astype(dtype)]
