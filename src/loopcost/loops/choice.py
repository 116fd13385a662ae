"""From a setting and a step's sizes to a schedule, by arithmetic: nothing is compiled."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from loopcost.loops import schedules
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.chunks import Chunks
from loopcost.loops.schedules.stock import Stock
from loopcost.loops.units import Units

WORTHWHILE = 0.75
"""The default leaves stock JAX only if that should hold less than this share of its memory. The
rest is a margin, for XLA may not keep all that JAX saves."""
TIE = 1.05


class Choice(NamedTuple):
    units: Units
    schedule: Schedule

    @property
    def bytes(self) -> int:
        return self.units.fixed_bytes + self.schedule.bytes(self.units)


def _offers(units: Units, name: str | None, room: int | None) -> Iterator[Choice]:
    for kind in schedules.kinds():
        if name is None or name in kind.names:
            yield from (Choice(units, schedule) for schedule in kind.offers(units, room))


def without_a_limit(units: Units) -> Choice:
    setting = units.setting
    name = setting.checkpoint
    says_what_to_save = setting.slots is not None or setting.policy is not None or units.size > 1
    if name is None and not says_what_to_save:
        return Choice(units, _never_worse(units))
    # Hoisted chunks are already about the root of the length, so they need no second level.
    if name in (None, "nested"):
        name = "step" if units.hoisted and setting.slots is None else "nested"
    return next(_offers(replace(units, setting=replace(setting, checkpoint=name)), name, None))


def _never_worse(units: Units) -> Schedule:
    """The smaller of JAX's two lines, unless chunks clearly beat it. None takes a second pass."""
    plain, checkpointed = Stock(checkpointed=False), Stock(checkpointed=True)
    stock = plain if plain.bytes(units) <= TIE * checkpointed.bytes(units) else checkpointed
    chunks = Chunks.smallest(units)
    # XLA may keep residuals where the weights' gradient will go, so less than that saves nothing.
    if chunks.bytes(units) + units.step.weights <= WORTHWHILE * stock.bytes(units):
        return chunks
    return stock


def _under(limit: int, units: Units) -> Iterator[Choice]:
    """Fastest first. Hoisting and unrolling are given up if no schedule fits with them."""
    rolled = replace(units, hoisted=False, setting=replace(units.setting, unroll=1))
    for cut in (units, replace(units, hoisted=False), rolled):
        yield from _offers(cut, units.setting.checkpoint, limit - cut.fixed_bytes)


def within(limit: int, units: Units) -> Choice | None:
    return next((choice for choice in _under(limit, units) if choice.bytes <= limit), None)


def least(units: Units) -> int:
    return min(choice.bytes for choice in _under(0, units))


def ignoring_outputs(units: Units) -> Units:
    return replace(units, step=replace(units.step, y=0))
