"""The one timer: check each variant, then time those that passed against one another."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean
from typing import Any, TypeVar

from loopcost.measure import large_array, machine
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.attempts import Attempts
from loopcost.measure.program import SAMPLE_S, Lowered, Program, lower
from loopcost.measure.records import CONTROL, Record
from loopcost.measure.statistics import paired_ratio
from loopcost.measure.timing import Effort, interleave, rounds_lacking
from loopcost.measure.variant import Variant

Name = TypeVar("Name", bound=Variant | str)


@dataclass(frozen=True)
class Entry:
    """A function to time, its arguments, and how to tell that its answer is right."""

    function: Callable[..., object]
    args: tuple[object, ...]
    """The function's arguments, any of which may be a `LargeArray`."""
    check: Callable[[Any], Mapping[str, object]]
    """Raises WrongAnswerError for a wrong output, and returns facts about a right one."""
    facts: Mapping[str, object] = field(default_factory=dict)

    def lower(self) -> Lowered:
        return lower(self.function, large_array.abstract(self.args))

    def ready(self, program: Program) -> Program:
        """The compiled function with its arguments, ready to be called."""
        return replace(program, args=large_array.drawn(self.args))

    def checked(self, output: object, program: Program) -> dict[str, object]:
        if isinstance(self.check, AgreesWithFirst):
            return dict(self.check(output, program))
        return dict(self.check(output))


@dataclass
class Bench:
    """One comparison. `race`, `tune`, the guard and the experiments all measure with it."""

    effort: Effort
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    attempts: Attempts = field(default_factory=Attempts)
    compiled: Callable[[str, Entry], Program] = lambda label, entry: entry.lower().compile()
    """Where a variant's program comes from. By default it is built there and then."""
    require_room: Callable[[int, str, object], None] = machine.require_room
    programs: dict[str, Program] = field(default_factory=dict, init=False)
    """The programs of the variants that passed their check, by label."""
    _calls: dict[str, int] = field(default_factory=dict, init=False)
    _rough_s: dict[str, float] = field(default_factory=dict, init=False)

    def enter(self, name: Name, entry: Entry, limit_bytes: float = math.inf) -> Record:
        """Build a variant, and run and check it unless it needs too much temporary memory."""
        record = self.attempts.of(name, partial(self._enter, str(name), entry, limit_bytes))
        return replace(record, facts={**entry.facts, **record.facts})

    def _enter(self, label: str, entry: Entry, limit_bytes: float) -> Record:
        program = self.compiled(label, entry)
        record = Record(
            label,
            trace_s=program.trace_s,
            compile_s=program.compile_s,
            temp_bytes=program.temp_bytes,
            program=program.digest,
        )
        if program.temp_bytes > limit_bytes:
            return replace(record, status="over the limit")
        try:
            program = entry.ready(program)
            self.require_room(program.temp_bytes + program.output_bytes, label, program.args)
            first_s = program.call()[1]
            output, second_s = program.call()
            facts = entry.checked(output, program)
        except Exception as error:
            return self.attempts.failed(record, error)
        self.programs[label], self._rough_s[label] = program, second_s
        return replace(record, first_call_s=first_s, second_call_s=second_s, facts=facts)

    def sample(self, labels: Iterable[str], rounds: int) -> dict[str, list[float]]:
        """Seconds for a call of each variant, in each of some shuffled rounds."""
        samplers = {}
        for label in labels:
            if label not in self._calls:
                self._calls[label] = self.programs[label].calibrate(self._rough_s[label])
            samplers[label] = partial(self.programs[label].sample, self._calls[label])
        return interleave(samplers, rounds, self.rng)

    def compare(self, entries: Mapping[Name, Entry], timed: bool = True) -> list[Record]:
        """A record for each variant, and one for the first that works, timed against itself."""
        records = {str(name): self.enter(name, entry) for name, entry in entries.items()}
        if not (timed and self.programs):
            return list(records.values())

        first = next(iter(self.programs))
        self.programs[CONTROL], self._rough_s[CONTROL] = self.programs[first], self._rough_s[first]
        records[CONTROL] = replace(
            records[first], variant=CONTROL, family="", options={}, facts={"control_of": first}
        )
        for label, taken in self.race(list(self.programs)).items():
            calls = self._calls[label]
            records[label] = replace(records[label], calls_per_sample=calls, samples_s=taken)
        return list(records.values())

    def race(self, labels: list[str]) -> dict[str, list[float]]:
        """Fresh samples of variants that have entered. The first is the baseline."""
        rounds = self.effort.rounds(mean(max(self._rough_s[label], SAMPLE_S) for label in labels))
        start = time.monotonic()
        samples = self.sample(labels, rounds)
        round_s = (time.monotonic() - start) / rounds
        if CONTROL in samples and paired_ratio((samples[CONTROL], samples[labels[0]])).detectable:
            samples = self.sample(labels, rounds)  # Once: a second failure is reported.
        return self._narrowed(samples, round_s)

    def _narrowed(self, samples: dict[str, list[float]], round_s: float) -> dict[str, list[float]]:
        """The samples, with more rounds until the intervals are narrow or the time for that is
        spent."""
        deadline = time.monotonic() + self.effort.narrowing_s
        while (affordable := int((deadline - time.monotonic()) / round_s)) > 0:
            if not (lacking := rounds_lacking(list(samples.values()))):
                break
            more = self.sample(samples, min(lacking, affordable))
            samples = {label: taken + more[label] for label, taken in samples.items()}
        return samples
