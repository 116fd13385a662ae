"""A scan, cut into the units that a schedule counts: steps, blocks of them, or hoisted chunks."""

import math
from dataclasses import dataclass

SHORTEST_HOISTED_CHUNK = 4


def near_divisor(count: int, size: int) -> int:
    """A size near `size` that divides `count`, if there is one.

    No remainder then needs a second copy of the body.
    """
    return next((k for k in range(size, size // 2, -1) if count % k == 0), size)


@dataclass(frozen=True)
class Units:
    length: int
    size: int
    """The steps in a unit."""
    unroll: int
    """The units in one trip of a loop over them."""
    unroll_inside: int | None
    """The steps in one trip, if a unit is itself a loop. Otherwise all are written out."""
    is_hoisted: bool

    @classmethod
    def of(cls, length: int, block: int, unroll: int, hoist: bool, can_move: bool) -> "Units":
        """The units of a scan with these options.

        With `hoist` a unit is a loop, even if no work can move.
        """
        size, is_hoisted = block, hoist and can_move
        if is_hoisted and block == 1:
            size = near_divisor(
                length, max(math.isqrt(length), min(length, SHORTEST_HOISTED_CHUNK))
            )
        if hoist and size > 1:
            return cls(length, size, 1, unroll, is_hoisted)
        return cls(length, size, unroll, None, is_hoisted)

    @property
    def count(self) -> int:
        """How many full units the scan has.

        With 103 steps in units of 10 there are 10, and `rest` is 3.
        """
        return self.length // self.size

    @property
    def rest(self) -> int:
        return self.length % self.size

    @property
    def written_out(self) -> int:
        """The steps in one trip of the innermost loop."""
        return self.unroll_inside or self.unroll * self.size
