"""The loop over a matrix's columns, which every factorisation has."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
from jax import lax

State = TypeVar("State")
Index = int | jax.Array


class ColumnLoop(Protocol):
    def __call__(self, count: int, step: Callable[[Index, State], State], init: State) -> State: ...


def unrolled(count: int, step: Callable[[Index, State], State], init: State) -> State:
    """A Python loop. It suits a GPU, where each trip of a traced loop would launch more kernels."""
    state = init
    for column in range(count):
        state = step(column, state)
    return state


def rolled(count: int, step: Callable[[Index, State], State], init: State) -> State:
    """A traced loop. It suits a CPU, where a loop inside one kernel is free and compiles sooner."""
    return lax.fori_loop(0, count, step, init)


def index_in(array: jax.Array, index: Index, axis: int = 0) -> jax.Array:
    """The slice at `index` along `axis`. The index must not be negative, which spares a check."""
    if isinstance(index, int):
        return lax.index_in_dim(array, index, axis, keepdims=False)
    return lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


def row_and_column_indices(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A column of 0, 1, 2, ... and a row of the same, which broadcast against the matrix."""
    rows, columns = matrix.shape
    return lax.iota("int32", rows)[:, None], lax.iota("int32", columns)[None, :]
