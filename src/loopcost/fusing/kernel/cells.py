"""Arrays that outlive a trip of a loop, or a branch."""

from collections.abc import Sequence

import numpy as np

from loopcost.fusing.kernel import indices, moves
from loopcost.fusing.kernel.indices import Condition, Indices
from loopcost.fusing.kernel.program import Shape
from loopcost.fusing.kernel.statements import Scalar, Variable
from loopcost.fusing.kernel.team import Array, Team, Update


class _InRegisters:
    def __init__(self, team: Team, shape: Shape, dtype: np.dtype) -> None:
        self.team, self.shape, self.dtype = team, shape, dtype
        self.variables = [Variable(team.code, dtype) for _ in team.own_places(shape)]

    def get(self) -> Array:
        return self.team.holding(self.shape, self.dtype, [v.get() for v in self.variables])

    def set(self, array: Array) -> None:
        for variable, value in zip(self.variables, self.team.own_elements(array), strict=True):
            variable.set(value)


class _InMemory:
    def __init__(self, team: Team, shape: Shape, dtype: np.dtype) -> None:
        self.team, self.buffer = team, team.buffer(shape, dtype)
        self.buffer.is_rewritten = True
        self.array = team.view(self.buffer, shape)

    def get(self) -> Array:
        return self.array

    def set(self, array: Array) -> None:
        self.write(array, [0] * len(array.shape))

    def write(self, window: Array, corner: Indices) -> None:
        def store(entries: Sequence[tuple[Indices, Condition, Scalar]]) -> None:
            places = [
                indices.ravel(moves.added(at, corner), self.array.shape) for at, *_ in entries
            ]
            stores = [(place, *entry[1:]) for place, entry in zip(places, entries, strict=True)]
            self.team.store(self.buffer, stores)

        self.team.copy(window, store)

    def updates_to_reach(self, array: Array) -> list[Update]:
        """The windows to write, none of which reads this memory any more."""
        updates, earliest = [], array
        while earliest.update:
            updates.append(earliest.update)
            earliest = earliest.update.earlier
        if earliest is self.array:
            return updates[::-1]
        return [Update(self.array, self.team.kept(array), [0] * len(array.shape))]


class Cells:
    def __init__(self, team: Team, types: Sequence[tuple[Shape, np.dtype]]) -> None:
        self._cells: list[_InRegisters | _InMemory] = [
            (_InRegisters if team.fits_in_registers(shape) else _InMemory)(team, shape, dtype)
            for shape, dtype in types
        ]

    @classmethod
    def holding(cls, team: Team, arrays: Sequence[Array]) -> "Cells":
        cells = cls(team, [(array.shape, array.dtype) for array in arrays])
        cells.fill(arrays)
        return cells

    def get(self) -> list[Array]:
        return [cell.get() for cell in self._cells]

    def fill(self, arrays: Sequence[Array]) -> None:
        """For arrays that do not read these cells."""
        for cell, array in zip(self._cells, arrays, strict=True):
            cell.set(array)

    def advance(self, arrays: Sequence[Array]) -> None:
        """For the next trip's carries. All is read before any memory is overwritten."""
        writes = []
        for cell, array in zip(self._cells, arrays, strict=True):
            if isinstance(cell, _InMemory):
                writes += [(cell, update) for update in cell.updates_to_reach(array)]
            else:
                cell.set(array)
        for memory, update in writes:
            memory.write(update.window, update.start)
