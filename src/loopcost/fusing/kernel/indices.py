"""Arithmetic on indices, some of which are known while the kernel is written.

A known index is a Python `int`. So one rule for an operation serves a thread that holds a whole
small matrix in registers, and a thread that finds its own element of a larger one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from loopcost.fusing.kernel.program import Shape
from loopcost.fusing.kernel.statements import BOOL, INDEX, SIMPLE, Code, Cost, Scalar, literal

_DIVISION_BY_A_CONSTANT, _CLAMP = Cost(3, 15), Cost(2, 10)


@dataclass(frozen=True)
class Unknown:
    """An index that only a run will tell, and the least and the most that it can be."""

    scalar: Scalar
    code: Code = field(compare=False)
    low: int = field(compare=False)
    high: int = field(compare=False)
    part_of: "tuple[Unknown, Shape, int] | None" = field(default=None, compare=False)
    """If `unravel` made it: from which place, in an array of which sizes, and along which."""

    def __str__(self) -> str:
        return self.scalar.text

    def __add__(self, other: "Index") -> "Index":
        if other == 0:
            return self
        low, high = bounds(other)
        return self.derived(f"{self} + {other}", self.low + low, self.high + high, other)

    __radd__ = __add__

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __mul__(self, factor: int) -> "Index":
        if factor == 1:
            return self
        low, high = sorted([self.low * factor, self.high * factor])
        return self.derived(f"{self} * {factor}", low, high)

    def __floordiv__(self, divisor: int) -> "Index":
        assert self.low >= 0
        if divisor == 1:
            return self
        low, high = self.low // divisor, self.high // divisor
        text = f"(unsigned){self} / {divisor}"
        return self.derived(text, low, high, cost=_DIVISION_BY_A_CONSTANT)

    def __mod__(self, divisor: int) -> "Index":
        assert self.low >= 0
        if self.high < divisor:
            return self
        text = f"(unsigned){self} % {divisor}"
        return self.derived(text, 0, divisor - 1, cost=_DIVISION_BY_A_CONSTANT)

    def derived(
        self, text: str, low: int, high: int, *others: "Index", cost: Cost = SIMPLE
    ) -> "Index":
        if low == high:
            return low
        operands = scalars(self, *others)
        scalar = self.code.let(INDEX, text, *operands, cost=cost)
        return Unknown(scalar, self.code, low, high)


Index = int | Unknown
Indices = Sequence[Index]
Condition = bool | Scalar


def bounds(index: Index) -> tuple[int, int]:
    return (index, index) if isinstance(index, int) else (index.low, index.high)


def scalars(*indices: Index) -> list[Scalar]:
    return [literal(i, INDEX) if isinstance(i, int) else i.scalar for i in indices]


def clamped(index: Index, size: int) -> Index:
    """The nearest place in an axis of this size."""
    low, high = (min(max(bound, 0), size - 1) for bound in bounds(index))
    if isinstance(index, int):
        return low
    if (low, high) == bounds(index):
        return index
    text = f"{index} < {low} ? {low} : {index} > {high} ? {high} : {index}"
    return index.derived(text, low, high, cost=_CLAMP)


def from_data(code: Code, value: Scalar, size: int) -> Index:
    """An integer of any type as a place in an axis of this size, clamped as XLA does it."""
    if value.known is not None or size == 1:
        return clamped(value.known or 0, size)
    text = f"{value} <= 0 ? 0 : {value} >= {size - 1} ? {size - 1} : (int){value}"
    return Unknown(code.let(INDEX, text, value, cost=_CLAMP), code, 0, size - 1)


def data_is_within(code: Code, value: Scalar, size: int) -> Condition:
    if value.known is not None:
        return 0 <= value.known < size
    return code.let(BOOL, f"{value} >= 0 && {value} < {size}", value, cost=_CLAMP)


def is_within(index: Index, size: int) -> Condition:
    low, high = bounds(index)
    if high < 0 or low >= size:
        return False
    if isinstance(index, int) or (low >= 0 and high < size):
        return True
    return index.code.let(BOOL, f"(unsigned){index} < {size}", index.scalar)


def all_of(code: Code, conditions: Sequence[Condition]) -> Condition:
    open_ones = [condition for condition in conditions if isinstance(condition, Scalar)]
    if False in conditions or not open_ones:
        return False not in conditions
    if len(open_ones) == 1:
        return open_ones[0]
    return code.let(BOOL, " && ".join(map(str, open_ones)), *open_ones)


def choose(
    code: Code, condition: Condition, if_so: Callable[[], Scalar], if_not: Callable[[], Scalar]
) -> Scalar:
    """Unless the condition is known, both are computed, so neither may read out of bounds."""
    known = condition if isinstance(condition, bool) else condition.known
    if known is not None:
        return if_so() if known else if_not()
    assert isinstance(condition, Scalar)
    first, second = if_so(), if_not()
    if first.text == second.text:
        return first
    return code.let(first.dtype, f"{condition} ? {first} : {second}", condition, first, second)


def unravel(place: Index, shape: Shape) -> list[Index]:
    """The indices of an element, from its place in row-major order."""
    sizes = tuple(size for size in shape if size > 1)
    found = [place // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
    if isinstance(place, Unknown) and len(sizes) > 1:
        found = [
            i if isinstance(i, int) else Unknown(i.scalar, i.code, i.low, i.high, (place, sizes, n))
            for n, i in enumerate(found)
        ]
    each = iter(found)
    return [next(each) if size > 1 else 0 for size in shape]


def ravel(indices: Indices, shape: Shape) -> Index:
    """It undoes `unravel` without arithmetic, so that a thread knows its own element again."""
    pairs = [(index, size) for index, size in zip(indices, shape, strict=True) if size > 1]
    origins = [index.part_of if isinstance(index, Unknown) else None for index, _ in pairs]
    if origins and (first := origins[0]):
        sizes = tuple(size for _, size in pairs)
        if origins == [(first[0], sizes, n) for n in range(len(sizes))]:
            return first[0]
    # What is known is added last, where it becomes a part of the load's own instruction.
    terms = [index * math.prod(n for _, n in pairs[i + 1 :]) for i, (index, _) in enumerate(pairs)]
    total: Index = 0
    for term in sorted(terms, key=lambda term: isinstance(term, int)):
        total = total + term
    return total
