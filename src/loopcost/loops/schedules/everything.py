"""No checkpoints: every step keeps what it makes."""

from dataclasses import dataclass

from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.stock import Stock
from loopcost.loops.stretches import Stretch
from loopcost.loops.units import Units


def _is_plain_scan(units: Units) -> bool:
    """Unrolled, `lax.scan` would copy `xs` to cut off a remainder, and fence no gradient."""
    is_differentiated = any(units.step.varying)
    needs_our_loop = units.count % units.unroll > 0 or units.body.fences_gradients
    return units.size == 1 and not (is_differentiated and needs_our_loop)


@dataclass(frozen=True)
class Everything(Schedule):
    names = ("none",)
    extra_passes = 0

    @classmethod
    def offers(cls, units: Units, room: int | None) -> list[Schedule]:
        return [cls()]

    def bytes(self, units: Units) -> int:
        if _is_plain_scan(units):
            return Stock(checkpointed=False).bytes(units) + units.step.saved
        return (units.count + 1) * units.open_bytes + units.joining_bytes(units.count)

    def build(self, units: Units) -> Stretch:
        if _is_plain_scan(units):
            return Stock(checkpointed=False).build(units)
        return units.open_loop(units.count)

    def build_rest(self, units: Units) -> Stretch:
        return units.saving_all(units.of_steps(units.rest, units.body))
