"""A command's time: how its points share it, and which of them do not fit in it at all."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from loopcost.measure.timing import Effort
from loopcost.study.plan import EFFORTS, NARROWING_S
from loopcost.study.running.schedule import Task

STOPPING_S = 0.5
NARROWING_SHARE = 0.5
"""The part of a headline point's share that goes to narrowing its intervals."""
TIMING_OVER_BUILDING = 1.33
"""A guess at a point's whole time, over that of its builds."""


@dataclass
class Budget:
    seconds: float
    started: float
    """When it began, by `time.monotonic`."""
    cut: dict[str, dict[str, float]] = field(default_factory=dict)
    """The points that had a whole budget and did not finish, least recently tried first."""

    def __post_init__(self) -> None:
        if not self.seconds > 0:
            raise ValueError(f"the budget must be a positive number of seconds, not {self.seconds}")

    @property
    def deadline(self) -> float:
        return self.started + self.seconds - STOPPING_S

    @property
    def too_long(self) -> list[str]:
        return [name for name, tried in self.cut.items() if self.seconds <= tried["budget_s"]]

    def place_of(self, task: Task) -> int:
        """0 for a point that may fit, and else its place among those that wait at the back."""
        return self.too_long.index(str(task)) + 1 if str(task) in self.too_long else 0

    def effort(self, profile: str, left: Sequence[Task]) -> Effort:
        """How long to sample the first of the points that are left. Headline ones share equally."""
        if not left[0].point.priority.is_headline:
            return EFFORTS[profile]
        sharing = sum(task.point.priority.is_headline for task in left)
        share_s = (self.deadline - time.monotonic()) / sharing
        narrowing_s = min(NARROWING_S[profile], NARROWING_SHARE * share_s)
        return replace(EFFORTS[profile], narrowing_s=narrowing_s)

    def send_back(self, task: Task, start: float, built: int) -> None:
        """Note that a point did not finish. What it needs is guessed from the variants built."""
        variants = len(task.point.params.get("variants", ()))
        share = min((built + 0.5) / variants, 1) if variants else 0.5
        needs_s = start - self.started + TIMING_OVER_BUILDING * (time.monotonic() - start) / share
        self.cut.pop(str(task), None)
        needs_s = math.ceil(max(needs_s, 1.25 * self.seconds))
        self.cut[str(task)] = {"budget_s": self.seconds, "needs_s": needs_s}

    def what_is_left(self, left: Sequence[Task]) -> Iterator[str]:
        too_long = [str(task) for task in left if self.place_of(task)]
        again = "; run again to resume" if len(too_long) < len(left) else ""
        yield f"The budget is spent with {len(left)} points left{again}."
        for name in too_long:
            yield (
                f"    {name} does not fit in {self.cut[name]['budget_s']:g} s, and waits at the "
                f"back. It needs a budget of about {self.cut[name]['needs_s']:.0f} s."
            )
