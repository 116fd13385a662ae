"""The loop over a matrix's columns, which every factorisation has."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
from jax import lax

State = TypeVar("State")
Index = int | jax.Array


class ColumnLoop(Protocol):
    def __call__(self, count: int, step: Callable[[Index, State], State], init: State) -> State: ...


def written_out(count: int, step: Callable[[Index, State], State], init: State) -> State:
    """For a GPU, where each trip of a loop would be more launches."""
    state = init
    for column in range(count):
        state = step(column, state)
    return state


def rolled(count: int, step: Callable[[Index, State], State], init: State) -> State:
    """For a CPU, where a loop inside one kernel is free, and compiles sooner."""
    return lax.fori_loop(0, count, step, init)


def at(array: jax.Array, index: Index, axis: int = 0) -> jax.Array:
    """`array[index]`, without the arithmetic for a negative index."""
    if isinstance(index, int):
        return lax.index_in_dim(array, index, axis, keepdims=False)
    return lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


def places(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The numbers of its rows and of its columns, shaped to broadcast against it."""
    rows, columns = matrix.shape
    return lax.iota("int32", rows)[:, None], lax.iota("int32", columns)[None, :]
