"""The one harness: build each variant, check it, then time those that passed."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean
from typing import Any, TypeVar

import jax

from loopcost.measure import digest, machine, variant
from loopcost.measure.builds import Builds
from loopcost.measure.records import CONTROL, SEVERAL, Kind, Record, describe_error, status_of
from loopcost.measure.statistics import paired_ratio
from loopcost.measure.timing import SAMPLE_S, Effort, Program, build, interleave

Name = TypeVar("Name", bound=variant.Variant | str)


@dataclass(frozen=True)
class Entry:
    """A function to time, its arguments, and how to tell that its answer is right."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    check: Callable[[Any], Mapping[str, Any]]
    """Raises WrongAnswerError for a wrong output, and returns facts about a right one."""
    facts: Mapping[str, Any] = field(default_factory=dict)


Variant = Entry
"""The name under which experiments written for version 0.1 import `Entry`."""


@dataclass(frozen=True)
class Job:
    """Work that is not a timing, and the program that it is about."""

    function: Callable[..., object]
    args: tuple[object, ...]
    work: Callable[[], Record]

    def __call__(self) -> Record:
        return replace(self.work(), program=digest.of_function(self.function, self.args))


@dataclass
class Bench:
    """What `race`, `tune` and the experiments measure with. No failure reaches another variant."""

    effort: Effort
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    announce: Callable[[str | None], None] = lambda variant: None
    """Told which variant is being built, so that a crash or a hang can be laid at its door."""
    fatal: Mapping[str, Record] = field(default_factory=dict)
    """The variants that crashed or hung in earlier tries of this point."""
    on_error: Callable[[Exception], None] = lambda error: None
    cold_builds: bool = True
    """Whether to clear JAX's caches, so that no variant reuses another's tracing."""
    gpu: bool = field(default_factory=lambda: jax.default_backend() == "gpu")
    builds: Builds | None = None
    """With them, variants are built side by side. They are kept by `point` and label."""
    point: str = ""
    programs: dict[str, Program] = field(default_factory=dict, init=False)
    """Of the variants that passed, by label."""
    _calls: dict[str, int] = field(default_factory=dict, init=False)
    _rough_s: dict[str, float] = field(default_factory=dict, init=False)

    def make(self, draw: Callable[[], jax.Array], needs_bytes: int, what: str) -> jax.Array:
        """A large argument. Where the point is only traced, it is not made."""
        machine.require_room(needs_bytes, what)
        return draw()

    def attempt(self, name: Name, work: Callable[[], Record], kind: Kind = "measured") -> Record:
        """The record that `work` returns, or one that says why it did not."""
        blank = Record.of(name)
        record = self.fatal.get(blank.variant)
        if record is None:
            self.announce(blank.variant)
            try:
                record = work()
            except Exception as error:
                record = self._failed(blank, error)
            self.announce(None)
        named = replace(record, variant=blank.variant, family=blank.family, options=blank.options)
        return replace(named, kind=kind)

    def attempt_all(self, jobs: Mapping[Name, Job], kind: Kind = "measured") -> list[Record]:
        """As `attempt` for each, side by side where the point allows it."""
        if self.builds is None:
            return [self.attempt(name, job, kind) for name, job in jobs.items()]
        self.announce(SEVERAL)
        started = {name: self.builds.pool.submit(job) for name, job in jobs.items()}
        for _ in as_completed(started.values()):
            self.announce(SEVERAL)
        records = (self.attempt(name, job.result, kind) for name, job in started.items())
        return [replace(record, shared_build=True) for record in records]

    def start_building(self, entries: Mapping[Name, Entry]) -> None:
        for name, entry in entries.items():
            if self.builds:
                self.announce(SEVERAL)
                self.builds.start((self.point, str(name)), entry.function, entry.args)

    def finish_building(self) -> None:
        if self.builds:
            self.builds.finish(partial(self.announce, SEVERAL))
            self.announce(None)

    def discard_builds(self) -> None:
        """Let go of what was built for this point and never entered."""
        if self.builds:
            started = self.builds.started
            self.builds.started = {k: b for k, b in started.items() if k[0] != self.point}

    def temp_bytes(self, name: Name, entry: Entry) -> int:
        """The memory of a variant that is to be compared, for another variant to be sized by."""
        if self.builds is None:
            return build(entry.function, entry.args).temp_bytes
        self.start_building({name: entry})
        return self.builds.started[self.point, str(name)].result().temp_bytes

    def _failed(self, record: Record, error: Exception) -> Record:
        self.on_error(error)
        return replace(record, status=status_of(error), detail=describe_error(error))

    def enter(self, name: Name, entry: Entry, limit_bytes: float = math.inf) -> Record:
        """Build a variant, and run and check it unless it needs too much temporary memory."""
        record = self.attempt(name, partial(self._enter, str(name), entry, limit_bytes))
        return replace(record, facts={**entry.facts, **record.facts})

    def _build(self, label: str, entry: Entry) -> Program:
        if self.builds:
            return replace(self.builds.take((self.point, label)), args=entry.args)
        if self.cold_builds:
            jax.clear_caches()
        return build(entry.function, entry.args)

    def _enter(self, label: str, entry: Entry, limit_bytes: float) -> Record:
        program = self._build(label, entry)
        record = Record(
            label,
            trace_s=program.trace_s,
            compile_s=program.compile_s,
            temp_bytes=program.temp_bytes,
            program=program.digest,
            shared_build=True if self.builds else None,
        )
        if program.temp_bytes > limit_bytes:
            return replace(record, status="over the limit")
        try:
            machine.require_room(program.temp_bytes + program.output_bytes, label, entry.args)
            first_s = program.call()[1]
            output, second_s = program.call()
            facts = dict(entry.check(output))
        except Exception as error:
            return self._failed(record, error)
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
        self.programs, self._calls = {}, {}
        self.start_building(entries)
        self.finish_building()
        records = {str(name): self.enter(name, entry) for name, entry in entries.items()}
        if not (timed and self.programs):
            return list(records.values())

        first = next(iter(self.programs))
        self.programs[CONTROL], self._rough_s[CONTROL] = self.programs[first], self._rough_s[first]
        records[CONTROL] = replace(
            records[first], variant=CONTROL, family="", options={}, facts={"control_of": first}
        )
        rounds = self.effort.rounds(mean(max(self._rough_s[p], SAMPLE_S) for p in self.programs))
        samples = self.sample(self.programs, rounds)
        if paired_ratio((samples[CONTROL], samples[first])).detectable:
            samples = self.sample(self.programs, rounds)  # Once: a second failure is reported.
        for label, taken in samples.items():
            calls = self._calls[label]
            records[label] = replace(records[label], calls_per_sample=calls, samples_s=taken)
        return list(records.values())

    def compare_builds(
        self, entries: Mapping[Name, Entry], rounds: int, compiling: bool = True
    ) -> list[Record]:
        """Records whose samples are each one whole build from cold caches, or its tracing alone."""

        def build_s(entry: Entry) -> float:
            jax.clear_caches()
            if compiling:
                program = build(entry.function, entry.args)
                return program.trace_s + program.compile_s
            start = time.perf_counter()
            jax.make_jaxpr(lambda *args: entry.function(*args))(*entry.args)
            return time.perf_counter() - start

        samplers = {name: partial(build_s, entry) for name, entry in entries.items()}
        samples = interleave(samplers, rounds, self.rng)
        return [
            replace(
                Record.of(name),
                samples_s=samples[name],
                program=digest.of_function(entry.function, entry.args),
            )
            for name, entry in entries.items()
        ]
