"""A plan that has been compiled, and what was found."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple

from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds
from loopcost.tuning.problem import Plan, Problem
from loopcost.tuning.setting import Setting
from loopcost.tuning.sites import Loss

OVER_LIMIT: Final = "over the limit"
FUSING = "loss = loopcost.fuse(loss)"


class TunedLoop(NamedTuple):
    line: str
    length: int | None
    """For a while loop, its bound if it has one."""
    setting: Setting
    code: str
    """What to paste at that line."""


@dataclass(frozen=True)
class Candidate:
    problem: Problem = field(repr=False)
    setting: Plan
    status: str = "ok"
    detail: str = ""
    temp_bytes: int | None = None
    compile_s: float | None = None
    """Tracing and compiling."""
    seconds: float | None = None
    """Per call. With no `rounds`, it is a first look that was enough to rule the candidate out."""
    rounds: int = 0
    speedup: Ratio | None = None
    """Over the reference."""

    @cached_property
    def loss(self) -> Loss:
        """The user's loss, with these settings. It raises if a trace of it has other loops."""
        return self.problem.loss(self.setting)

    @property
    def loops(self) -> list[TunedLoop]:
        pairs = zip(self.problem.sites, self.setting.settings, strict=True)
        return [TunedLoop(s.line, s.length, setting, s.code(setting)) for s, setting in pairs]

    @property
    def code(self) -> str:
        """The lines to paste, each with where it goes."""
        pairs = zip(self.loops, self.problem.sites, strict=True)
        lines = [f"{loop.code}  # At {site}." for loop, site in pairs]
        return "\n".join([*lines, FUSING] if self.setting.is_fused else lines)

    def summary(self) -> str:
        outcome = self.status if self.seconds is None else format_seconds(self.seconds)
        size = "" if self.temp_bytes is None else f", {format_bytes(self.temp_bytes)}"
        return f"{self.setting.name}: {outcome}{size}"
