"""Flat lists of arrays, in which None stands for one that is left out, such as a zero tangent."""

from collections.abc import Iterable, Sequence
from typing import Any

Leaves = list[Any]
Mask = Sequence[bool]


def present(values: Iterable[object]) -> list[bool]:
    return [value is not None for value in values]


def keep_only(mask: Mask, values: Iterable[object]) -> Leaves:
    """`values`, with None in the places that `mask` does not mark."""
    return [value if kept else None for kept, value in zip(mask, values, strict=True)]


def spread(mask: Mask, values: Iterable[object]) -> Leaves:
    """`values` in the places that `mask` marks, and None in the others."""
    rest = iter(values)
    return [next(rest) if marked else None for marked in mask]


def fill(holes: Iterable[object], values: Iterable[object]) -> Leaves:
    """`holes`, with each None taken from `values`."""
    return [value if hole is None else hole for hole, value in zip(holes, values, strict=True)]


def add(first: Leaves, second: Leaves) -> Leaves:
    """Sums of derivatives, where None is zero."""
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]
