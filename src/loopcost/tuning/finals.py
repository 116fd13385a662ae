"""Choosing among candidates whose times are close, without being fooled by luck.

Of many equal candidates one always looks fastest. So a first series of rounds only picks the
finalists, and a second, with fresh samples, has to show that a change is worth making.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import median

from loopcost.measure.statistics import Ratio, paired_ratio
from loopcost.tuning.problem import Plan
from loopcost.tuning.proposals import TIE

MIN_ROUNDS, MAX_ROUNDS = 5, 120
FIRST_LOOK = 40
"""The final is judged at most twice, here and at its end, since each look is a chance to err."""

Sample = Callable[[Sequence[Plan]], Mapping[Plan, float]]
"""One shuffled round."""
HasTime = Callable[[Sequence[Plan], int], bool]
"""Whether there is time for another round of these, after so many."""


@dataclass
class Series:
    sample: Sample
    samples: dict[Plan, list[float]] = field(default_factory=dict)

    def add_round(self, running: Sequence[Plan]) -> None:
        for plan, seconds in self.sample(running).items():
            self.samples.setdefault(plan, []).append(seconds)

    def speedup(self, plan: Plan, over: Plan) -> Ratio:
        rounds = min(len(self.samples[plan]), len(self.samples[over]))
        return paired_ratio((self.samples[over][:rounds], self.samples[plan][:rounds]))

    def seconds(self, plan: Plan) -> float:
        return median(self.samples[plan])

    def simplest_of_the_fastest(self, plans: Sequence[Plan]) -> Plan:
        leader = max(plans, key=lambda s: self.speedup(s, plans[0]).value)
        return min(
            (s for s in plans if self.speedup(leader, s).value <= TIE), key=attrgetter("complexity")
        )


def heats(series: Series, entrants: Sequence[Plan], has_time: HasTime) -> list[Plan]:
    """Those that never fell clearly behind. The first is always sampled, for the others' ratios."""
    running = list(entrants)
    for done in range(MAX_ROUNDS):
        if not has_time(running, done) or (len(running) == 1 and done >= MIN_ROUNDS):
            break
        series.add_round(running)
        if (done + 1) % MIN_ROUNDS == 0:
            leader = max(running, key=lambda s: series.speedup(s, running[0]).value)
            running[1:] = [s for s in running[1:] if series.speedup(leader, s).low <= TIE]
    return running


def final(series: Series, finalists: Sequence[Plan], has_time: HasTime) -> tuple[Plan, Plan | None]:
    """The one to advise, and any other that looks faster but could not be told from it."""
    simplest, *others = sorted(finalists, key=attrgetter("complexity"))

    def judge() -> tuple[Plan, Plan | None]:
        advised, in_doubt = simplest, None
        for plan in others:
            if not series.samples:
                return advised, others[-1]
            gain = series.speedup(plan, advised)
            if gain.low > TIE:
                advised, in_doubt = plan, None
            elif gain.value > TIE:
                in_doubt = plan
        return advised, in_doubt

    for done in range(MAX_ROUNDS if others else 0):
        if not has_time(finalists, done):
            break
        series.add_round(finalists)
        if done + 1 == FIRST_LOOK and judge()[1] is None:
            break
    return judge()
