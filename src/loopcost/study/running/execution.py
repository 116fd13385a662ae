"""What can be done with an experiment's value: start its builds, carry it out, or trace it."""

import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import jax

from loopcost.measure import digest, large_array
from loopcost.measure.attempts import Attempts
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.builds import Builds
from loopcost.measure.program import Program
from loopcost.measure.records import CONTROL, SEVERAL, Record, describe_error
from loopcost.measure.timing import Effort, interleave
from loopcost.study.experiments import BuildTimes, Job, Jobs, Staged, Timings, Work

Started = Mapping[str, Future[Program]]
"""The builds of a point's variants, by label."""


@dataclass(frozen=True)
class Execution:
    effort: Effort
    rng: random.Random
    attempts: Attempts
    builds: Builds | None = None
    """With them, variants are built side by side. Without, each is built alone and from cold."""

    def start(self, work: Work) -> Started:
        if self.builds is None or not isinstance(work, Timings):
            return {}
        started = {}
        for name, entry in work.entries.items():
            self.attempts.announce(SEVERAL)
            started[str(name)] = self.builds.start(entry.lower)
        return started

    def records(self, work: Work, started: Started | None = None) -> list[Record]:
        match work:
            case Timings():
                return self._timings(work, started or self.start(work))
            case BuildTimes():
                return self._build_times(work)
            case Jobs():
                return self._jobs(work)
            case Staged(first, then):
                found = _by_label(self.records(first))
                return list((found | _by_label(self.records(then(found)))).values())
        raise TypeError(f"work must return Timings, BuildTimes, Jobs or Staged, not {work!r}")

    def _finish_building(self) -> None:
        """Nothing is timed while anything is being built, for this point or a coming one."""
        if self.builds:
            self.builds.finish(partial(self.attempts.announce, SEVERAL))
            self.attempts.announce(None)

    def _timings(self, work: Timings, started: Started) -> list[Record]:
        def compiled(label: str, entry: Entry) -> Program:
            if started:
                return started[label].result()
            jax.clear_caches()  # So that no variant's build gains from another's.
            return entry.lower().compile()

        self._finish_building()
        effort = replace(self.effort, min_rounds=int(work.more_rounds * self.effort.min_rounds))
        records = Bench(effort, self.rng, self.attempts, compiled).compare(work.entries, work.timed)
        kept = [record for record in records if work.control or record.variant != CONTROL]
        return [replace(record, shared_build=True) for record in kept] if started else kept

    def _build_times(self, work: BuildTimes) -> list[Record]:
        def build_s(entry: Entry) -> float:
            jax.clear_caches()
            if work.compiling:
                program = entry.lower().compile()
                return program.trace_s + program.compile_s
            start = time.perf_counter()
            jax.make_jaxpr(lambda *args: entry.function(*args))(*large_array.abstract(entry.args))
            return time.perf_counter() - start

        self._finish_building()
        samplers = {name: partial(build_s, entry) for name, entry in work.entries.items()}
        samples = interleave(samplers, work.rounds, self.rng)
        return [
            replace(Record.of(name), samples_s=samples[name], program=_digest(entry))
            for name, entry in work.entries.items()
        ]

    def _jobs(self, work: Jobs) -> list[Record]:
        def run(job: Job) -> Record:
            return replace(job.run(), program=_digest(job))

        results: dict[object, Callable[[], Record]]
        is_shared = self.builds is not None and not work.alone
        if self.builds and is_shared:
            self.attempts.announce(SEVERAL)
            submit = self.builds.submit
            results = {name: submit(partial(run, job)).result for name, job in work.jobs.items()}
        else:
            results = {name: partial(run, job) for name, job in work.jobs.items()}
        self._finish_building()
        records = [self.attempts.of(name, results[name], work.kind) for name in work.jobs]
        return [replace(record, shared_build=True) for record in records] if is_shared else records


def _by_label(records: list[Record]) -> dict[str, Record]:
    return {record.variant: record for record in records}


def _digest(about: Entry | Job) -> str:
    if about.function is None:
        return ""
    return digest.of_function(about.function, large_array.abstract(about.args))


def programs(work: Work, stored: Mapping[str, Record]) -> dict[str, str]:
    """Each variant's digest, if `stored` has one to compare it with. Nothing is compiled."""

    def traced(label: str, about: Entry | Job) -> str:
        try:
            return _digest(about) if label in stored and stored[label].program else ""
        except Exception as error:  # It traced when it was stored, so this is a change.
            return f"no longer traces ({describe_error(error)})"

    if isinstance(work, Staged):
        found = programs(work.first, stored)
        can_go_on = found.keys() <= stored.keys()
        return found | programs(work.then(stored), stored) if can_go_on else found
    variants = work.jobs if isinstance(work, Jobs) else work.entries
    return {str(name): traced(str(name), about) for name, about in variants.items()}
