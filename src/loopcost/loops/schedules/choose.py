"""From the options and a step's sizes to a schedule, by arithmetic: nothing is compiled."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from loopcost.loops.memory import model
from loopcost.loops.options import ScanOptions
from loopcost.loops.reverse import revolve
from loopcost.loops.schedules import nested
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.binomial import Binomial
from loopcost.loops.schedules.chunks import Chunks
from loopcost.loops.schedules.everything import Everything
from loopcost.loops.schedules.nested import Nested
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stock import Stock
from loopcost.loops.schedules.units import Units

MOST_SHARE_OF_STOCK = 0.75
"""The default leaves stock JAX only if that should hold less than this share of its memory. The
rest is a margin, for XLA may not keep all that JAX saves."""
TIE = 1.05
"""`lax.scan` recomputes nothing, so it wins unless it holds this much more than its checkpoint."""
CLEARLY_MORE = 1 / 20
"""A simpler schedule loses to another only if it recomputes this share of the units more."""


class Choice(NamedTuple):
    sizes: Sizes
    schedule: Schedule

    @property
    def bytes(self) -> int:
        return model.widening(self.sizes.step) * (
            self.sizes.fixed + self.schedule.bytes(self.sizes)
        )


def require_enough_slots(options: ScanOptions, length: int) -> None:
    """Refuse at once what cannot be built, whether or not a gradient is ever taken."""
    count = Units.of(length, options.block, options.unroll, options.hoist, can_move=True).count
    if options.slots and options.checkpoint in (None, "nested"):
        nested.levels(count, options.slots, checkpoint_units=True)
    elif options.slots and options.slots < (fewest := revolve.fewest_slots(count)):
        raise ValueError(
            f"loopcost.scan with checkpoint='binomial' needs at least {fewest} slots for {count:,} "
            f"steps, not {options.slots}, to keep its table within {revolve.MOST_MOVES:,} moves; "
            "give more, or use checkpoint='nested'"
        )


def without_a_limit(sizes: Sizes, options: ScanOptions) -> Schedule:
    count, name = sizes.units.count, options.checkpoint
    is_told_what_to_save = options.say_what_to_save or sizes.units.size > 1
    if name is None and not is_told_what_to_save:
        return _never_worse(sizes)
    if name == "none":
        return Everything()
    if name == "binomial" and count > 1:
        return Binomial(min(options.slots or revolve.default_slots(count), count - 1))
    # Hoisted chunks are already about the root of the length, so they need no second level.
    if name in ("step", "binomial") or (sizes.units.is_hoisted and options.slots is None):
        return Chunks(1, count)
    checkpoint_units = is_told_what_to_save or sizes.step.is_heavy
    return Nested(tuple(nested.levels(count, options.slots, checkpoint_units)), checkpoint_units)


def _never_worse(sizes: Sizes) -> Schedule:
    """The smaller of `lax.scan` and its checkpoint, unless chunks clearly hold less.

    None of the three takes a second extra pass.
    """
    plain, checkpointed = Stock(checkpointed=False), Stock(checkpointed=True)
    stock = plain if plain.bytes(sizes) <= TIE * checkpointed.bytes(sizes) else checkpointed
    chunks = Chunks.smallest(sizes)
    # XLA may keep residuals where the weights' gradient will go, so less than that saves nothing.
    if chunks.bytes(sizes) + sizes.step.weight_bytes <= MOST_SHARE_OF_STOCK * stock.bytes(sizes):
        return chunks
    return stock


def _offers(sizes: Sizes, name: str | None, room: int) -> Iterator[Schedule]:
    """The schedules that `checkpoint=name` allows, fastest first, and sized to `room` if they can
    be."""
    count = sizes.units.count
    if name in (None, "none"):
        yield Everything()
    short, long = (
        chunks.filling(sizes, room) for chunks in (Chunks(1, count), Chunks.smallest(sizes))
    )
    if name is None:
        # A checkpoint for each unit is the simpler program, so it goes first in a near tie.
        more = long.tail(sizes.units) - short.tail(sizes.units)
        yield from (long, short) if more > int(CLEARLY_MORE * count) else (short, long)
    if name == "step":
        yield short
    # With no name there are no further levels. In as little memory, a binomial does less work.
    if name == "nested":
        yield long
        for depth in range(2, count.bit_length() + 1):
            yield Nested(tuple(nested.even_levels(count, depth)), checkpoint_units=True)
    if name in (None, "binomial"):
        yield Binomial.filling(sizes, room) if count > 1 else Chunks(1, 1)


@dataclass(frozen=True)
class UnderALimit:
    """The ways to differentiate a scan under a memory limit, as a `limits.Plans`."""

    sizes: Sizes
    options: ScanOptions

    def _choices(self, limit: int) -> Iterator[Choice]:
        """The schedules to try, fastest first.

        Hoisting and unrolling are given up if none fits with them.
        """
        options, length = self.options, self.sizes.units.length
        not_hoisted, rolled = (
            Units.of(length, options.block, unroll, options.hoist, can_move=False)
            for unroll in (options.unroll, 1)
        )
        for units in (self.sizes.units, not_hoisted, rolled):
            sizes = replace(self.sizes, units=units)
            room = limit // model.widening(sizes.step) - sizes.fixed
            yield from (Choice(sizes, found) for found in _offers(sizes, options.checkpoint, room))

    def within(self, limit: int) -> Choice | None:
        return next((choice for choice in self._choices(limit) if choice.bytes <= limit), None)

    @cached_property
    def least(self) -> int:
        return min(choice.bytes for choice in self._choices(0))

    def ignoring_outputs(self) -> "UnderALimit":
        return replace(self, sizes=replace(self.sizes, step=replace(self.sizes.step, y_bytes=0)))
