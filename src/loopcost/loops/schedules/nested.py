"""Loops within loops, each keeping only the states that its trips start from.

With k levels, n steps take about k * n^(1/k) checkpoints and k extra forward passes. Two levels
give the square-root scheme of Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
"""

import math
from dataclasses import dataclass

from loopcost.loops.schedules.base import Schedule
from loopcost.loops.stretches import Stretch
from loopcost.loops.units import Units, near_divisor


def even_levels(count: int, depth: int) -> list[int]:
    """`depth` trip counts, as equal as can be, whose product reaches `count`."""
    trips = [max(int(count ** (1 / depth)), 1)] * depth
    while math.prod(trips) < count:
        trips[trips.index(min(trips))] += 1
    return trips


def levels(count: int, slots: int | None, checkpoint_units: bool) -> list[int]:
    """The trips of each loop, outermost first. Their sum is the number of checkpoints held."""
    # A second level has to save more memory than one unit's intermediates take to be worth a pass.
    if count <= (slots or (16 if checkpoint_units else 4)):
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

    names = ("nested",)
    extra_passes = 2

    @classmethod
    def offers(cls, units: Units, room: int | None) -> list[Schedule]:
        setting = units.setting
        if room is None:
            says_what_to_save = setting.slots is not None or setting.policy is not None
            each = says_what_to_save or units.size > 1 or units.step.heavy
            return [cls(tuple(levels(units.count, setting.slots, each)), each)]
        if setting.checkpoint is None:  # In as little memory, the binomial schedule does less work.
            return []
        depths = range(2, units.count.bit_length() + 1)
        return [cls(tuple(even_levels(units.count, d)), checkpoint_units=True) for d in depths]

    def bytes(self, units: Units) -> int:
        *outer, innermost = self.trips
        held = sum(outer) * units.checkpoint_bytes + units.loop_bytes(len(self.trips))
        if self.checkpoint_units:
            held += innermost * units.checkpoint_bytes + units.open_bytes
        else:
            held += innermost * units.open_bytes
        # A remainder at any level is joined to the rest, and each level stacks its own outputs.
        return held + 2 * units.output_bytes

    def build(self, units: Units) -> Stretch:
        stretches, unroll = units.stretches, units.unroll

        def nest(count: int, inner: tuple[int, ...]) -> Stretch:
            if not inner:
                if self.checkpoint_units or len(self.trips) == 1:
                    return stretches.checkpointed(units.unit, count, unroll, units.setting.saves)
                return stretches.repeat(units.unit, count, unroll)
            size = math.prod(inner)
            if count <= size:
                return nest(count, inner[1:])
            chunks, rest = divmod(count, size)
            main = stretches.checkpointed(
                nest(size, inner[1:]), chunks, max(unroll // size, 1), None
            )
            # The remainder comes last, so it is reversed before any chunk is opened.
            return stretches.chain(main, nest(rest, inner[1:])) if rest else main

        return nest(units.count, self.trips[1:])
