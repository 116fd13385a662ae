"""Where the threads of one instance keep its arrays.

A team is one thread, or one block. An array is kept in one of three ways, by its size.

- Every thread holds all of it in registers. A lone thread does so with a small matrix, and a block
  with a scalar.
- Each thread of a block holds its own elements in registers, and copies them to shared memory. If
  no thread ever reads another's element, that copy is dropped.
- It is too large for registers, and lies in memory alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from loopcost.fusing.kernel import indices
from loopcost.fusing.kernel.indices import Condition, Index, Indices, Unknown
from loopcost.fusing.kernel.program import Shape
from loopcost.fusing.kernel.statements import INDEX, Block, Buffer, Code, Cost, Scalar, Statement

WARP = 32
MOST_FOR_A_LONE_THREAD = 64
"""The elements of one array that a lone thread holds in registers: an 8 by 8 matrix."""
MOST_OWN_ELEMENTS = 8
"""The elements of one array that each thread of a block holds in registers."""
_LOAD, _STORE = Cost(1, 30, transfers=1), Cost(1, 0, transfers=1)


class Update(NamedTuple):
    """How an array differs from an earlier one: by one window."""

    earlier: "Array"
    window: "Array"
    start: Indices


@dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    dtype: np.dtype
    at: Callable[[Indices], Scalar]
    """Writes the statements that give one element. Its indices must be in bounds."""
    steps: float = math.inf
    """In how many operations any thread can compute an element without another's help."""
    update: Update | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def scalar(self) -> Scalar:
        return self.at([0] * len(self.shape))


Element = Callable[[Indices], Sequence[Scalar]]
"""Gives the element at some indices, for each result of one operation."""


class Team:
    def __init__(self, code: Code, threads: int) -> None:
        self.code, self.threads = code, threads
        self.thread: Index = 0
        if threads > 1:
            self.thread = Unknown(code.let(INDEX, "threadIdx.x"), code, 0, threads - 1)

    def fits_in_registers(self, shape: Shape) -> bool:
        most = MOST_FOR_A_LONE_THREAD if self.threads == 1 else MOST_OWN_ELEMENTS * self.threads
        return math.prod(shape) <= most

    def own_places(self, shape: Shape) -> list[tuple[Index, Condition]]:
        """This thread's elements, and whether each is really its own.

        A thread past the end gets the last element too, so that all threads take the same path.
        """
        size = math.prod(shape)
        return [self._place(self.thread + first, size) for first in range(0, size, self.threads)]

    def _place(self, wanted: Index, size: int) -> tuple[Index, Condition]:
        return indices.clamped(wanted, size), indices.is_within(wanted, size)

    def own_elements(self, array: Array) -> list[Scalar]:
        places = self.own_places(array.shape)
        return [array.at(indices.unravel(place, array.shape)) for place, _ in places]

    def computed(self, shape: Shape, dtypes: Sequence[np.dtype], element: Element) -> list[Array]:
        """The results of an operation, each element of which is computed now, and once."""
        if self.fits_in_registers(shape):
            found = [element(indices.unravel(at, shape)) for at, _ in self.own_places(shape)]
            return [
                self.holding(shape, dtype, [each[n] for each in found])
                for n, dtype in enumerate(dtypes)
            ]
        buffers = [self.buffer(shape, dtype) for dtype in dtypes]
        with self._sweep_over(math.prod(shape)) as (place, is_own):
            values = element(indices.unravel(place, shape))
            for buffer, value in zip(buffers, values, strict=True):
                self.store(buffer, [(place, is_own, value)])
        return [self.view(buffer, shape) for buffer in buffers]

    def kept(self, array: Array) -> Array:
        return self.computed(array.shape, [array.dtype], lambda at: [array.at(at)])[0]

    def holding(self, shape: Shape, dtype: np.dtype, own: Sequence[Scalar]) -> Array:
        """The array of which these are this thread's own elements."""
        if self.threads == 1 or math.prod(shape) == 1:
            return Array(shape, dtype, partial(self._among, own, shape), len(own) - 1)
        buffer, places = self.buffer(shape, dtype), self.own_places(shape)
        self.store(buffer, [(*place, value) for place, value in zip(places, own, strict=True)])
        held = {place: value for (place, _), value in zip(places, own, strict=True)}

        def at(where: Indices) -> Scalar:
            place = indices.ravel(where, shape)
            return held.get(place) or self._load(buffer, place)

        return Array(shape, dtype, at)

    def _among(self, registers: Sequence[Scalar], shape: Shape, where: Indices) -> Scalar:
        """Registers have no address, so an unknown index chooses among those that it may mean."""
        axis = next((axis for axis, i in enumerate(where) if isinstance(i, Unknown)), None)
        if axis is None:
            place = indices.ravel(where, shape)
            assert isinstance(place, int)
            return registers[place]

        def if_it_is(place: int) -> Scalar:
            return self._among(registers, shape, [*where[:axis], place, *where[axis + 1 :]])

        low, high = indices.bounds(where[axis])
        found = if_it_is(low)
        for place in range(low + 1, high + 1):
            is_it = indices.is_within(where[axis] - place, 1)
            found = indices.choose(self.code, is_it, partial(if_it_is, place), lambda x=found: x)  # type: ignore[misc]
        return found

    def buffer(self, shape: Shape, dtype: np.dtype) -> Buffer:
        return Buffer(self.code.name("b"), dtype, math.prod(shape))

    def view(self, buffer: Buffer, shape: Shape) -> Array:
        return Array(shape, buffer.dtype, lambda at: self._load(buffer, indices.ravel(at, shape)))

    def _load(self, buffer: Buffer, place: Index) -> Scalar:
        text, operands = f"{buffer.name}[{place}]", indices.scalars(place)
        return self.code.let(buffer.dtype, text, *operands, cost=_LOAD, stays=True, reads=buffer)

    def store(self, buffer: Buffer, stores: Sequence[tuple[Index, Condition, Scalar]]) -> None:
        """They are one statement, since they go to different places and need no order."""
        each = [assignment(buffer.name, *store, _STORE) for store in stores]
        text = " ".join(statement.text for statement in each)
        operands = [operand for statement in each for operand in statement.operands]
        cost = Cost(*(len(each) * part for part in _STORE))
        self.code.add(Statement(text, operands, cost, writes=buffer))

    def copy(
        self, array: Array, write: Callable[[Sequence[tuple[Indices, Condition, Scalar]]], None]
    ) -> None:
        """Hand each element to `write`, with its indices, and whether it is this thread's."""

        def entry(place: Index, is_own: Condition) -> tuple[Indices, Condition, Scalar]:
            where = indices.unravel(place, array.shape)
            return where, is_own, array.at(where)

        if self.fits_in_registers(array.shape):
            write([entry(*place) for place in self.own_places(array.shape)])
            return
        with self._sweep_over(array.size) as place:
            write([entry(*place)])

    @contextmanager
    def _sweep_over(self, size: int) -> Iterator[tuple[Index, Condition]]:
        with self.sweep(math.ceil(size / self.threads)) as number:
            yield self._place(number * self.threads + self.thread, size)

    @contextmanager
    def sweep(self, trips: int) -> Iterator[Index]:
        name = self.code.name("i")
        header = f"#pragma unroll 4\nfor (int {name} = 0; {name} < {trips}; {name}++)"
        with self.code.inside(Block("sweep", header, trips=trips)):
            yield Unknown(Scalar(name, INDEX, self.code.depth), self.code, 0, trips - 1)


def assignment(to: str, place: Index, if_so: Condition, value: Scalar, cost: Cost) -> Statement:
    if isinstance(if_so, bool):
        text = f"{to}[{place}] = {value};" if if_so else ""
        return Statement(text, [*indices.scalars(place), value], cost)
    text = f"if ({if_so}) {to}[{place}] = {value};"
    return Statement(text, [*indices.scalars(place), if_so, value], cost)
