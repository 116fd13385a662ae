"""Loops within loops, each keeping only the states that its trips start from.

With k levels, n steps take about k * n^(1/k) checkpoints and k extra forward passes. Two levels
give the square-root scheme of Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
"""

import math
from dataclasses import dataclass

from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretch, Stretches
from loopcost.loops.schedules.units import near_divisor

LONGEST_SINGLE_LEVEL = {True: 16, False: 4}
"""The most units that get a single level of loop, by whether units are checkpointed. For so few, a
second level saves less than one unit's residuals, and is not worth its pass."""


def even_levels(count: int, depth: int) -> list[int]:
    """`depth` trip counts, as equal as can be, whose product reaches `count`."""
    trips = [max(int(count ** (1 / depth)), 1)] * depth
    while math.prod(trips) < count:
        trips[trips.index(min(trips))] += 1
    return trips


def levels(count: int, slots: int | None, checkpoint_units: bool) -> list[int]:
    """The trips of each loop, outermost first. Their sum is the number of checkpoints held."""
    if count <= (slots or LONGEST_SINGLE_LEVEL[checkpoint_units]):
        return [count]
    # A unit that saves everything holds about three carries, so its chunks are shorter.
    root = math.isqrt(count) if checkpoint_units else max(math.isqrt(count // 3), 2)
    size = near_divisor(count, root)
    options = [[math.ceil(count / size), size]]
    options += [even_levels(count, depth) for depth in range(2, count.bit_length() + 2)]
    for option in options:
        if slots is None or sum(option) <= slots:
            return option
    raise ValueError(
        f"checkpoint='nested' needs at least {min(count, *map(sum, options))} slots for {count} "
        f"steps, not {slots}; checkpoint='binomial' works with fewer"
    )


@dataclass(frozen=True)
class Nested(Schedule):
    trips: tuple[int, ...]
    checkpoint_units: bool
    """Whether the innermost of several loops checkpoints too, or saves all that it makes."""

    def bytes(self, sizes: Sizes) -> int:
        *outer, innermost = self.trips
        held = sum(outer) * sizes.checkpoint + sizes.loops(len(self.trips))
        if self.checkpoint_units:
            held += innermost * sizes.checkpoint + sizes.open_unit
        else:
            held += innermost * sizes.open_unit
        # A remainder at any level is joined to the rest, and each level stacks its own outputs.
        return held + 2 * sizes.outputs

    def build(self, stretches: Stretches) -> Stretch:
        unroll = stretches.units.unroll

        def nest(count: int, inner: tuple[int, ...]) -> Stretch:
            if not inner:
                if self.checkpoint_units or len(self.trips) == 1:
                    return stretches.checkpointed(stretches.unit, count, unroll, stretches.policy)
                return stretches.repeat(stretches.unit, count, unroll)
            size = math.prod(inner)
            if count <= size:
                return nest(count, inner[1:])
            chunks, rest = divmod(count, size)
            main = stretches.checkpointed(
                nest(size, inner[1:]), chunks, max(unroll // size, 1), None
            )
            # The remainder comes last, so it is reversed before any chunk is opened.
            return stretches.chain(main, nest(rest, inner[1:])) if rest else main

        return nest(stretches.units.count, self.trips[1:])
