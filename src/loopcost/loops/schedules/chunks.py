"""One extra pass at most: a checkpoint for each chunk of units, which is recomputed as a whole."""

import bisect
import math
from dataclasses import dataclass

from loopcost.loops.schedules.base import Schedule
from loopcost.loops.stretches import Stretch
from loopcost.loops.units import Units, near_divisor


@dataclass(frozen=True)
class Chunks(Schedule):
    size: int
    """The units from one checkpoint to the next."""
    count: int
    """The units that these chunks leave over come last, and keep all that they make."""

    names = ("step", "nested")
    extra_passes = 1

    @classmethod
    def smallest(cls, units: Units) -> "Chunks":
        """The checkpoints and the one open chunk hold least when they hold the same."""
        ideal = math.sqrt(units.count * units.checkpoint_bytes / units.open_bytes)
        trips = max(round(ideal / units.unroll), 1)
        if units.count % units.unroll == 0:
            trips = near_divisor(units.count // units.unroll, trips)
        # Unless that makes them far too long, chunks are whole trips of the unrolled loop.
        size = trips * units.unroll if 2 * ideal >= units.unroll else max(round(ideal), 1)
        size = min(size, units.count)
        return cls(size, units.count // size)

    @classmethod
    def offers(cls, units: Units, room: int | None) -> list[Schedule]:
        named = units.setting.checkpoint
        every_unit = cls(1, units.count)
        if room is None:
            return [every_unit] if named == "step" else []
        short, long = every_unit._filling(units, room), cls.smallest(units)._filling(units, room)
        if named:
            return [short if named == "step" else long]
        # A checkpoint for each unit is the simpler program, so it wins unless it recomputes more.
        recomputes_clearly_more = long._tail(units) > short._tail(units) + units.count // 20
        return [long, short] if recomputes_clearly_more else [short, long]

    def _tail(self, units: Units) -> int:
        return units.count - self.count * self.size

    def _filling(self, units: Units, room: int) -> "Chunks":
        """The fewest chunks with which the rest still fits."""

        def fits(count: int) -> bool:
            return Chunks(self.size, count).bytes(units) <= room

        if not fits(self.count):
            return self
        return Chunks(self.size, bisect.bisect_left(range(self.count), True, 1, key=fits) or 1)

    def bytes(self, units: Units) -> int:
        tail = self._tail(units)
        held = self.count * units.checkpoint_bytes + (self.size + tail) * units.open_bytes
        held += units.loop_bytes(levels=1) + units.joining_bytes(self.count * self.size, tail)
        return held

    def build(self, units: Units) -> Stretch:
        chunk = units.unit if self.size == 1 else units.open_loop(self.size)
        unroll = max(units.unroll // self.size, 1)
        chunks = units.stretches.checkpointed(chunk, self.count, unroll, units.setting.saves)
        tail = self._tail(units)
        return units.stretches.chain(chunks, units.open_loop(tail)) if tail else chunks
