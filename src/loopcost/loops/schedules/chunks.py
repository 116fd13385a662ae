"""One extra pass at most: a checkpoint for each chunk of units, which is recomputed as a whole."""

import bisect
import math
from dataclasses import dataclass

from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretch, Stretches
from loopcost.loops.schedules.units import Units, near_divisor


@dataclass(frozen=True)
class Chunks(Schedule):
    size: int
    """How many units lie between one checkpoint and the next."""
    count: int
    """How many full chunks there are. With 103 units in chunks of 10 there are 10. The 3 units left
    over come last, and keep all that they make."""

    @classmethod
    def smallest(cls, sizes: Sizes) -> "Chunks":
        """The chunks that hold least, which is when the checkpoints take as much as the one open
        chunk."""
        units = sizes.units
        ideal = math.sqrt(units.count * sizes.checkpoint / sizes.open_unit)
        trips = max(round(ideal / units.unroll), 1)
        if units.count % units.unroll == 0:
            trips = near_divisor(units.count // units.unroll, trips)
        # Unless that makes them far too long, chunks are whole trips of the unrolled loop.
        size = trips * units.unroll if 2 * ideal >= units.unroll else max(round(ideal), 1)
        size = min(size, units.count)
        return cls(size, units.count // size)

    def tail(self, units: Units) -> int:
        """How many units come after the chunks, and so are not recomputed."""
        return units.count - self.count * self.size

    def filling(self, sizes: Sizes, room: int) -> "Chunks":
        """The schedule with the fewest chunks for which the units after them still fit in
        `room`."""

        def fits(count: int) -> bool:
            return Chunks(self.size, count).bytes(sizes) <= room

        if not fits(self.count):
            return self
        return Chunks(self.size, bisect.bisect_left(range(self.count), True, 1, key=fits) or 1)

    def bytes(self, sizes: Sizes) -> int:
        tail = self.tail(sizes.units)
        held = self.count * sizes.checkpoint + (self.size + tail) * sizes.open_unit
        return held + sizes.loops(levels=1) + sizes.joining(self.count * self.size, tail)

    def build(self, stretches: Stretches) -> Stretch:
        chunk = stretches.unit if self.size == 1 else stretches.open_loop(self.size)
        unroll = max(stretches.units.unroll // self.size, 1)
        chunks = stretches.checkpointed(chunk, self.count, unroll, stretches.policy)
        tail = self.tail(stretches.units)
        return stretches.chain(chunks, stretches.open_loop(tail)) if tail else chunks
