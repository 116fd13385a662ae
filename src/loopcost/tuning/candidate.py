"""A plan that has been compiled, and what was found."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple

from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds
from loopcost.tuning.plan import Plan
from loopcost.tuning.problem import Problem
from loopcost.tuning.setting import Setting
from loopcost.tuning.sites import Loss

OVER_LIMIT: Final = "over the limit"


class TunedLoop(NamedTuple):
    line: str
    length: int | None
    """For a while loop, its bound if it has one."""
    setting: Setting
    code: str
    """The change to make at that line, as a comment."""


@dataclass(frozen=True)
class Candidate:
    problem: Problem = field(repr=False)
    plan: Plan
    status: str = "ok"
    detail: str = ""
    temp_bytes: int | None = None
    compile_s: float | None = None
    """The time to trace and compile it."""
    seconds: float | None = None
    """The time of a call. With no `rounds`, it is that of a single call."""
    rounds: int = 0
    speedup: Ratio | None = None
    """Its speed over that of the first candidate that fitted."""

    @cached_property
    def loss(self) -> Loss:
        """The user's loss under this plan. It raises if a trace has other loops, or longer ones."""
        return self.plan.apply(self.problem.loss)

    @property
    def loops(self) -> list[TunedLoop]:
        pairs = zip(self.problem.sites, self.plan.settings, strict=False)
        return [TunedLoop(s.line, s.length, setting, s.code(setting)) for s, setting in pairs]

    @property
    def code(self) -> str:
        """The changes to the user's own lines that equal `loss`, each with where it goes."""
        return "\n".join(rewrite.code for rewrite in self.plan.rewrites)

    def summary(self) -> str:
        outcome = self.status if self.seconds is None else format_seconds(self.seconds)
        size = "" if self.temp_bytes is None else f", {format_bytes(self.temp_bytes)}"
        return f"{self.plan.name}: {outcome}{size}"
