"""What every schedule says of itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretch, Stretches


class Schedule(ABC):
    needs_accumulators: ClassVar[bool] = False
    """Whether a weight's derivative reaches it through `State.grad_accumulators` alone."""

    @abstractmethod
    def bytes(self, sizes: Sizes) -> int:
        """What its gradient holds, beyond `sizes.fixed`."""

    @abstractmethod
    def build(self, stretches: Stretches) -> Stretch:
        """The whole units."""

    def build_rest(self, stretches: Stretches) -> Stretch:
        """The steps that are too few to make a unit."""
        rest = stretches.of_steps(stretches.units.rest)
        return stretches.checkpointed(rest, 1, 1, stretches.policy)
