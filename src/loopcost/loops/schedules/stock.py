"""The two lines of stock JAX: `lax.scan` of the body, and of `jax.checkpoint` of it.

The default falls back on these very programs, which is how it is never worse than they are.
"""

from dataclasses import dataclass

from loopcost.loops import compat
from loopcost.loops.body import State
from loopcost.loops.jaxprs import Leaves, fill
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.stretches import Stretch
from loopcost.loops.units import Units


@dataclass(frozen=True)
class Stock(Schedule):
    checkpointed: bool

    names = ()
    extra_passes = 0

    @classmethod
    def offers(cls, units: Units, room: int | None) -> list[Schedule]:
        return []

    def bytes(self, units: Units) -> int:
        if self.checkpointed:
            return units.count * units.step.needed_by_one + units.step.saved
        return units.count * units.step.saved

    def build(self, units: Units) -> Stretch:
        def run(state: State) -> tuple[State, Leaves]:
            body = units.body.reading(fill(state.tapped, units.body.inputs))
            step = compat.checkpoint(body.__call__) if self.checkpointed else None
            out = body.plain(state.carry, units.unroll, step)
            return state._replace(carry=out[: len(state.carry)]), out[len(state.carry) :]

        return run
