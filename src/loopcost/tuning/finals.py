"""Choosing among candidates whose times are close, without being fooled by luck.

Of many equal candidates one always looks fastest. So a first series of rounds only picks the
finalists, and a second, with fresh samples, has to show that a change is worth making.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from loopcost.measure.statistics import Ratio, paired_ratio
from loopcost.tuning.candidates import TIE, complexity
from loopcost.tuning.setting import Setting

MIN_ROUNDS, MAX_ROUNDS = 5, 120
FIRST_LOOK = 40
"""The final is judged at most twice, here and at its end, since each look is a chance to err."""

Sample = Callable[[Sequence[Setting]], Mapping[Setting, float]]
"""One shuffled round."""
HasTime = Callable[[Sequence[Setting], int], bool]
"""Whether there is time for another round of these, after so many."""


@dataclass
class Series:
    sample: Sample
    samples: dict[Setting, list[float]] = field(default_factory=dict)

    def add_round(self, running: Sequence[Setting]) -> None:
        for setting, seconds in self.sample(running).items():
            self.samples.setdefault(setting, []).append(seconds)

    def speedup(self, setting: Setting, over: Setting) -> Ratio:
        rounds = min(len(self.samples[setting]), len(self.samples[over]))
        return paired_ratio((self.samples[over][:rounds], self.samples[setting][:rounds]))

    def seconds(self, setting: Setting) -> float:
        return median(self.samples[setting])

    def simplest_of_the_fastest(self, settings: Sequence[Setting]) -> Setting:
        leader = max(settings, key=lambda s: self.speedup(s, settings[0]).value)
        return min((s for s in settings if self.speedup(leader, s).value <= TIE), key=complexity)


def heats(series: Series, entrants: Sequence[Setting], has_time: HasTime) -> list[Setting]:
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


def final(
    series: Series, finalists: Sequence[Setting], has_time: HasTime
) -> tuple[Setting, Setting | None]:
    """The one to advise, and any other that looks faster but could not be told from it."""
    simplest, *others = sorted(finalists, key=complexity)

    def judge() -> tuple[Setting, Setting | None]:
        advised, in_doubt = simplest, None
        for setting in others:
            if not series.samples:
                return advised, others[-1]
            gain = series.speedup(setting, advised)
            if gain.low > TIE:
                advised, in_doubt = setting, None
            elif gain.value > TIE:
                in_doubt = setting
        return advised, in_doubt

    for done in range(MAX_ROUNDS if others else 0):
        if not has_time(finalists, done):
            break
        series.add_round(finalists)
        if done + 1 == FIRST_LOOK and judge()[1] is None:
            break
    return judge()
