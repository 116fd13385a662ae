"""A kernel's operands and results, in which each instance reads and writes its own part."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopcost.fusing.kernel import indices
from loopcost.fusing.kernel.indices import Condition, Index, Indices, Unknown
from loopcost.fusing.kernel.instances import Instances
from loopcost.fusing.kernel.program import DeclinedError, Var
from loopcost.fusing.kernel.statements import INDEX, OFFSET, Cost, Scalar, Statement
from loopcost.fusing.kernel.team import WARP, Array, Team, assignment

CACHE_LINE_BYTES, SECTOR_BYTES = 128, 32
FROM_THE_NEAREST_CACHE, FROM_THE_CARDS_CACHE = 40, 250
"""The cycles that a load takes."""
MOST_BYTES_IN_THE_NEAREST_CACHE = 32 << 10
REGISTERS_IN_A_BLOCK, MOST_WEIGHTS_IN_REGISTERS = 1 << 16, 96


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype
    is_a_result: bool


class Operands:
    def __init__(self, team: Team, instances: Instances) -> None:
        self.team, self.code, self.instances = team, team.code, instances
        number = Unknown(Scalar("instance", INDEX), self.code, 0, instances.total - 1)
        self._instance = indices.unravel(number, instances.shape)
        self.tables: list[tuple[Parameter, np.ndarray]] = []
        """The step's constant arrays, which are passed like operands."""
        self._spare_registers = min(
            REGISTERS_IN_A_BLOCK // team.threads // 2, MOST_WEIGHTS_IN_REGISTERS
        )

    def whole_indices(self, var: Var, at: Indices) -> list[Index]:
        """Where an element of this instance's part lies in the array of all instances."""
        axes = self.instances.axes
        return [self._instance[axes[var, a]] if (var, a) in axes else i for a, i in enumerate(at)]

    def table(self, elements: np.ndarray) -> Parameter:
        if not any(known is elements for _, known in self.tables):
            self.tables.append(
                (Parameter(self.code.name("table"), elements.dtype, False), elements)
            )
        return next(parameter for parameter, known in self.tables if known is elements)

    def read(self, parameter: Parameter, var: Var, row: Index | None = None) -> Array:
        """An operand, or one row of a stack. It is loaded where it is used."""

        def at(where: Indices) -> Scalar:
            (pointer, offsets), place = (
                self._start(parameter, var, row),
                indices.ravel(where, var.shape),
            )
            text, operands = f"({pointer})[{place}]", [*offsets, *indices.scalars(place)]
            if found := self.code.find(text, var.dtype):
                return found
            is_near = row is not None or self._bytes_in_one(var) <= MOST_BYTES_IN_THE_NEAREST_CACHE
            latency = FROM_THE_NEAREST_CACHE if is_near else FROM_THE_CARDS_CACHE
            cost = Cost(1, latency, self._transfers(var) * (1 if is_near else 4))
            # A weight that is loaded before the loop takes a register for all of it.
            leaves_a_loop = max(x.depth for x in operands) < self.code.depth
            self._spare_registers -= leaves_a_loop * math.ceil(var.dtype.itemsize / 4)
            stays = self._spare_registers < 0
            return self.code.let(var.dtype, text, *operands, cost=cost, stays=stays)

        return Array(self.instances.shape_in_one(var), var.dtype, at)

    def prefetch(self, parameter: Parameter, var: Var, row: Index) -> None:
        """Ask for a row that a later step reads. A lone thread asks once for each sector."""
        shape = self.instances.shape_in_one(var)
        places = [place for place, _ in self.team.own_places(shape)]
        if self.team.threads == 1:
            places = [*places[: -1 : max(SECTOR_BYTES // var.dtype.itemsize, 1)], *places[-1:]]
        pointer, offsets = self._start(parameter, var, row)
        for own in places:
            place = indices.ravel(indices.unravel(own, shape), var.shape)
            operands, cost = [*offsets, *indices.scalars(place)], Cost(1, 0, self._transfers(var))
            self.code.add(Statement(f"prefetch({pointer} + {place});", operands, cost))

    def write(self, parameter: Parameter, var: Var, array: Array, row: Index | None = None) -> None:
        # A value that is the same in several instances is written by the first of them.
        has = {self.instances.axes.get((var, axis)) for axis in range(len(var.shape))}
        is_first = [indices.is_within(i, 1) for n, i in enumerate(self._instance) if n not in has]
        cost = Cost(1, 0, self._transfers(var))

        def store(entries: Sequence[tuple[Indices, Condition, Scalar]]) -> None:
            pointer, offsets = self._start(parameter, var, row)
            for where, is_own, value in entries:
                is_ours = indices.all_of(self.code, [is_own, *is_first])
                line = assignment(
                    f"({pointer})", indices.ravel(where, var.shape), is_ours, value, cost
                )
                self.code.add(Statement(line.text, [*line.operands, *offsets], cost))

        self.team.copy(array, store)

    def _start(self, parameter: Parameter, var: Var, row: Index | None) -> tuple[str, list[Scalar]]:
        """A pointer to this instance's first element. A stack may have over 2**31 in all."""
        if var.size >= 2**31:
            raise DeclinedError("one step reads or writes an array of over 2**31 elements")
        first = indices.ravel(self.whole_indices(var, [0] * len(var.shape)), var.shape)
        text, operands = f"{row or 0} * {var.size}ll + {first}", indices.scalars(row or 0, first)
        offset = self.code.let(OFFSET, text, *operands)
        return f"{parameter.name} + {offset}", [offset]

    def _bytes_in_one(self, var: Var) -> int:
        return math.prod(self.instances.shape_in_one(var)) * var.dtype.itemsize

    def _transfers(self, var: Var) -> float:
        """About how many cache lines the threads of a warp touch with one instruction."""
        axes = [axis for axis in range(len(var.shape)) if (var, axis) in self.instances.axes]
        if self.team.threads > 1:
            is_interleaved = bool(axes) and math.prod(var.shape[axes[-1] + 1 :]) == 1
            return min(self._bytes_in_one(var) / var.dtype.itemsize, WARP if is_interleaved else 4)
        stride = math.prod(var.shape[axes[-1] + 1 :]) * var.dtype.itemsize if axes else 0
        lanes = min(self.instances.total, WARP)
        return max(min(lanes * stride / CACHE_LINE_BYTES, lanes), 1)
