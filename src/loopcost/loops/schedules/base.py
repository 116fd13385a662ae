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
        """The bytes that this schedule's gradient holds, beyond `sizes.fixed`."""

    @abstractmethod
    def build(self, stretches: Stretches) -> Stretch:
        """The function that takes the steps of all the full units.

        A unit is a `block` of steps, or one step.
        """

    def build_rest(self, stretches: Stretches) -> Stretch:
        """The function that takes the last steps, which are too few to fill a unit."""
        rest = stretches.of_steps(stretches.units.rest)
        return stretches.checkpointed(rest, 1, 1, stretches.policy)
