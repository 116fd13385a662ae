"""`loopcost.tune`: compile candidates while time allows, then race the close ones."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from statistics import median
from typing import Any

from loopcost.loops.options import parse_bytes
from loopcost.measure import machine
from loopcost.measure.bench import Bench
from loopcost.measure.contest import Contest
from loopcost.measure.progress import reporter
from loopcost.measure.timing import Effort
from loopcost.measure.units import require_seconds
from loopcost.tuning import candidates, finals, for_card
from loopcost.tuning.advice import OVER_LIMIT, Advice, Candidate
from loopcost.tuning.candidates import BINOMIAL
from loopcost.tuning.finals import MAX_ROUNDS, MIN_ROUNDS, Series
from loopcost.tuning.setting import Setting
from loopcost.tuning.step import Step

EXPLORING, HEATS = 0.7, 0.85
"""The shares of the budget by which compiling ends, and the heats. The rest is for the final."""


def tune(
    make_step: Callable[..., Any],
    *args: Any,
    memory: str | float | None = None,
    budget: float = 60,
    progress: bool = True,
    card: str | None = None,
) -> Advice:
    """Find the scan that makes `make_step(scan)(*args)` fastest within a memory limit.

    Args:
        make_step: Builds the whole step, gradient included, on the loop that it is given, which
            it calls as `lax.scan` or as `loopcost.while_loop`. If it does so several times,
            every call gets the same setting.
        args: The step's arguments. Arrays are traced, and so are floats outside modules.
        memory: The most temporary memory, as bytes or as text like "2GB". By default, what the
            device has free. No candidate that needs more is ever run.
        budget: Seconds to spend, give or take one compile.
        progress: Whether to show progress on standard error.
        card: Advise for this card from `explain` alone. Nothing is run, so `args` may be abstract.
    """
    require_seconds("budget", budget)
    start, report = time.monotonic(), reporter(progress)
    limit = None if memory is None else parse_bytes(memory)
    step = Step(make_step, args)
    if card is not None:
        return for_card.advise(step, card, limit, start, budget, report)
    search = _Search(step, limit, start, budget, report)
    search.explore()
    return search.race()


class _Search:
    def __init__(
        self,
        step: Step,
        limit: int | None,
        start: float,
        budget: float,
        report: Callable[[str], None],
    ) -> None:
        self.step, self.limit, self.start, self.budget = step, limit, start, budget
        self.report, self.call, self.contest = report, max(step.calls), Contest(step.arguments)
        self.bench = Bench(Effort(0, MIN_ROUNDS, MAX_ROUNDS))
        free = machine.free_bytes(self.contest.data)
        known = [size for size in (limit, free) if size is not None]
        self.room = min(known, default=math.inf)
        self.tried: dict[Setting, Candidate] = {}
        self.rough_s: dict[Setting, float] = {}
        """Of the candidates that fit and are right."""
        self.basics, self.ladders = candidates.basics(self.call), candidates.ladders(self.call)
        self.exploring_s = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def explore(self) -> None:
        pending: Setting | None = self.basics[0]
        while pending:
            self.tried[pending] = candidate = self._try(pending)
            self.report(candidate.summary())
            basics = (setting for setting in self.basics if setting not in self.tried)
            pending = next(basics, None) or self._sized() or self._next_rung()
            # With nothing to race, all of the budget goes to finding something that fits.
            if self.elapsed > self.budget * (EXPLORING if self.rough_s else 1):
                break
        self.exploring_s = self.elapsed

    def _try(self, setting: Setting) -> Candidate:
        entry = self.contest.entry(self.step.using(setting))
        record = self.bench.enter(setting.name, entry, self.room)
        candidate = Candidate.of(setting, self.call, record)
        if record.second_call_s is None:
            return candidate
        seconds = record.second_call_s
        if seconds < self.budget / 300:
            seconds = self._first_look(setting)
        self.rough_s[setting] = seconds
        return replace(candidate, seconds=seconds)

    def _first_look(self, setting: Setting) -> float:
        """A rough time, taken in turns with the leader's so that the machine's drift cancels."""
        leader = min(self.rough_s, key=self.rough_s.__getitem__, default=setting)
        samples = self.bench.sample({setting.name, leader.name}, MIN_ROUNDS)
        ours, theirs = samples[setting.name], samples[leader.name]
        over_leader = median(a / b for a, b in zip(ours, theirs, strict=True))
        return over_leader * self.rough_s.get(leader, median(theirs))

    def _sized(self) -> Setting | None:
        """`memory=`, lowered until it fits; then, while nothing fits, ever fewer binomial slots."""
        first = self.tried[self.basics[0]]
        limited = [c for c in self.tried.values() if c.setting.memory is not None]
        if not limited and first.temp_bytes:
            # A plain scan may gain by saving less, and a while loop by recomputing less.
            another = 4 * first.temp_bytes if self.call.stops_early else first.temp_bytes / 2
            size = self.room if first.status == OVER_LIMIT else min(another, self.room)
            return candidates.limited(self.call, int(size))
        binomial = [c for c in self.tried.values() if replace(c.setting, slots=None) == BINOMIAL]
        to_shrink = limited[-1:] if len(limited) < 4 else []
        if not self.rough_s:
            to_shrink += binomial[-1:]
        for last in to_shrink:
            if last.status == OVER_LIMIT and last.temp_bytes:
                excess = int(last.temp_bytes - self.room)
                smaller = candidates.smaller(last.setting, self.step.calls, excess)
                if smaller and smaller not in self.tried:
                    return smaller
        return None

    def _hopeful(self) -> list[tuple[float, Candidate | None, list[Setting]]]:
        """For each ladder worth climbing, best first: its outlook, last rung and the rest."""
        found = []
        for ladder in self.ladders:
            climbed = [self.tried[s] for s in takewhile(self.tried.__contains__, ladder)]
            if rest := ladder[len(climbed) :]:
                outlook = self._outlook(climbed, rest[0]) if climbed else 1
                found.append((outlook, climbed[-1] if climbed else None, rest))
        return sorted((item for item in found if item[0] < math.inf), key=lambda item: item[0])

    def _next_rung(self) -> Setting | None:
        for _, last, rest in self._hopeful():
            # Each rung doubles the code, which often more than doubles the time to compile it.
            compile_s = 3 * (last.compile_s or 0) if last else 0
            if not self.rough_s or self.elapsed + compile_s <= self.budget:
                return rest[0]
        return None

    def _outlook(self, climbed: list[Candidate], rung: Setting) -> float:
        """Roughly what the next rung's time will be over the best so far. Infinite if hopeless."""
        last, fastest = climbed[-1], min(self.rough_s.values(), default=math.inf)
        if last.status == OVER_LIMIT:
            # Of all the options, only longer blocks save memory, by half at each rung at best.
            shrinking = len(climbed) == 1 or (last.temp_bytes or 0) < (climbed[-2].temp_bytes or 0)
            return (
                1.5
                if rung.block > 1 and shrinking and (last.temp_bytes or 0) < 16 * self.room
                else math.inf
            )
        if last.seconds is None:
            return math.inf
        times = [c.seconds for c in climbed if c.seconds is not None]
        # A ladder is left after two rungs that did not help, or one that did great harm.
        if times[-1] > 2.5 * min(times) or (len(times) > 2 and min(times[-2:]) > 1.1 * min(times)):
            return math.inf
        return times[-1] / fastest

    def _round(self, running: Sequence[Setting]) -> dict[Setting, float]:
        taken = self.bench.sample([setting.name for setting in running], 1)
        return {setting: taken[setting.name][0] for setting in running}

    def _has_time(self, share: float, running: Sequence[Setting], done: int) -> bool:
        round_s = sum(self.rough_s[setting] for setting in running)
        # A long last compile must not cost the race its first rounds, if they are cheap.
        is_cheap = done < 2 * MIN_ROUNDS and 2 * MIN_ROUNDS * round_s < self.budget / 10
        return is_cheap or self.elapsed + round_s <= share * self.budget

    def race(self) -> Advice:
        if not self.rough_s:
            return self._advice(None)
        reference, fastest = next(iter(self.rough_s)), min(self.rough_s.values())
        close = [s for s, seconds in self.rough_s.items() if seconds < 2 * fastest]
        entrants = list(dict.fromkeys([reference, *close]))
        self.report(f"racing {len(entrants)} candidates")
        heats, final = Series(self._round), Series(self._round)
        running = finals.heats(heats, entrants, partial(self._has_time, HEATS))

        # To be advised, one of ours has to beat the best of stock JAX, and that the simplest.
        finalists = {reference, min(self.rough_s, key=candidates.complexity)}
        for group in ([s for s in entrants if s.stock], running):
            if group and heats.samples:
                finalists.add(heats.simplest_of_the_fastest(group))
            elif group:
                finalists.add(min(group, key=self.rough_s.__getitem__))
        in_order = [setting for setting in self.rough_s if setting in finalists]
        best, in_doubt = finals.final(final, in_order, partial(self._has_time, 1))

        for series in (heats, final):
            for setting, samples in series.samples.items():
                self.tried[setting] = replace(
                    self.tried[setting],
                    seconds=series.seconds(setting),
                    rounds=len(samples),
                    speedup=series.speedup(setting, reference),
                )
        advice = self._advice(self.tried[best])
        return replace(advice, in_doubt=self.tried[in_doubt]) if in_doubt else advice

    def _advice(self, best: Candidate | None) -> Advice:
        planned = [*self.basics, *(setting for ladder in self.ladders for setting in ladder)]
        untried = [setting for setting in dict.fromkeys(planned) if setting not in self.tried]
        wanted = {*self.basics, *(setting for *_, rest in self._hopeful() for setting in rest)}
        left = [setting for setting in untried if setting in wanted]
        left += filter(None, [self._sized()])
        each_s = self.exploring_s / len(self.tried)
        more_s = sum(each_s * max(s.unroll * s.block / 4, 1) for s in left)
        return Advice(
            best,
            list(self.tried.values()),
            self.limit,
            0 if self.call.stops_early else self.call.length,
            self.elapsed,
            untried,
            needs_s=(self.exploring_s + more_s) / EXPLORING if left else None,
        )
