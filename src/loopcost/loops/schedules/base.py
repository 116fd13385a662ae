"""What every schedule says of itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

from loopcost.loops.stretches import Stretch
from loopcost.loops.units import Units


class Schedule(ABC):
    names: ClassVar[tuple[str, ...]]
    """The values of `checkpoint=` that ask for it. Under a limit, None asks for every kind."""
    extra_passes: ClassVar[float]
    """About how often it computes a step again."""
    needs_taps: ClassVar[bool] = False
    """Whether a weight's derivative reaches it through `State.tapped` alone."""

    @classmethod
    @abstractmethod
    def offers(cls, units: Units, room: int | None) -> list["Schedule"]:
        """Fastest first, sized to `room` bytes if there is a limit. One must be the smallest."""

    @abstractmethod
    def bytes(self, units: Units) -> int:
        """What its gradient holds, beyond `units.fixed_bytes`."""

    @abstractmethod
    def build(self, units: Units) -> Stretch:
        """The whole units."""

    def build_rest(self, units: Units) -> Stretch:
        """The steps that are too few to make a unit."""
        rest = units.of_steps(units.rest, units.body)
        return units.stretches.checkpointed(rest, 1, 1, units.setting.saves)
