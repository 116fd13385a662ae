"""A step of a loop, as StableHLO's operations on arrays, in plain Python values."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopcost.fusing.algebra.product import other_axes

Shape = tuple[int, ...]


class DeclinedError(Exception):
    """The loop stays as it is. Its `reason` is a clause about the loop, as "it holds a sort"."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line


@dataclass(frozen=True, eq=False)
class Var:
    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None
    """A constant's elements, or its one element if they are all the same."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class WindowLayout(NamedTuple):
    """The dimension numbers of a gather or a scatter, which differ only in their names."""

    window_axes: Shape
    """The axes of a gather's result, or of a scatter's updates, that lie within one window."""
    collapsed: Shape
    """The operand's axes along which a window has one element, and no axis."""
    indexed: Shape
    """The operand's axes that the parts of an index are for."""
    batch_of_operand: Shape
    batch_of_indices: Shape
    index_axis: int

    def spanned(self, rank: int) -> list[int]:
        """The operand's axes that `window_axes` lie along."""
        return other_axes(rank, self.collapsed, self.batch_of_operand)


_WINDOW_LAYOUTS = {
    "gather": (
        "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims",
        "start_indices_batching_dims",
    ),
    "scatter": (
        "update_window_dims", "inserted_window_dims", "scattered_dims_to_operand_dims",
        "input_batching_dims", "scatter_indices_batching_dims",
    ),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    """Without its dialect, as in "dot_general"."""
    operands: Sequence[Var]
    results: Sequence[Var]
    numbers: Mapping[str, Shape] = field(default_factory=dict)
    """Its attributes that are integers, under the names that StableHLO gives them."""
    words: Mapping[str, str] = field(default_factory=dict)
    regions: Sequence["Region"] = ()
    line: Callable[[], str] = str
    """The line of the user's that it came from. It is slow to find, and seldom asked for."""

    def window_layout(self) -> WindowLayout:
        window, collapsed, indexed, *batch = map(
            self.numbers.__getitem__, _WINDOW_LAYOUTS[self.name]
        )
        (index_axis,) = self.numbers["index_vector_dim"]
        return WindowLayout(window, collapsed, indexed, batch[0], batch[1], index_axis)


class Region(NamedTuple):
    """It may also read the values of the regions around it."""

    arguments: Sequence[Var]
    ops: Sequence[Op]
    results: Sequence[Var]

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.all_ops()


class Loop(NamedTuple):
    """A scan. A while loop is a scan of one step, which holds that loop and has no carry."""

    step: Region
    """It takes (consts, carry, x), and returns (carry, y)."""
    consts: int
    carries: int
    length: int
    reverse: bool = False

    @property
    def carry(self) -> Sequence[Var]:
        return self.step.arguments[self.consts : self.consts + self.carries]


def counted_trips(loop: Op) -> int | None:
    """The trips of a while loop that counts from one constant to another, as an inner scan does."""
    cond, body = loop.regions
    test = _maker(cond, cond.results[0])
    if not (test and test.words.get("comparison_direction") == "LT"):
        return None
    counter, end = test.operands
    if counter not in cond.arguments or counter.dtype.kind not in "iu":
        return None
    place = cond.arguments.index(counter)
    start, count = loop.operands[place], _maker(body, body.results[place])
    if not (count and count.name == "add" and count.operands[0] is body.arguments[place]):
        return None
    if start.constant is None or end.constant is None or count.operands[1].constant != 1:
        return None
    return max(int(end.constant) - int(start.constant), 0)


def _maker(region: Region, var: Var) -> Op | None:
    return next((op for op in region.ops if var in op.results), None)
