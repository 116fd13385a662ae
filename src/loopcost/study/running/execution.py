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
from loopcost.measure.large_array import LargeArray
from loopcost.measure.program import Program
from loopcost.measure.records import CONTROL, SEVERAL, Record, describe_error
from loopcost.measure.timing import Effort, interleave
from loopcost.study.experiments import BuildTimes, Job, Jobs, Staged, Timings, Work
from loopcost.study.running.messages import Traced

Started = Mapping[str, Future[Program]]
"""The builds of a point's variants, by label."""


@dataclass(frozen=True)
class Execution:
    effort: Effort
    rng: random.Random
    attempts: Attempts
    builds: Builds | None = None
    """The pool that builds variants side by side. Without one, each is built alone and from
    cold."""
    is_the_readers: bool = False
    """Whether the programs are a reader's, whose arguments may come from anywhere."""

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
        """Wait for all builds, of this point or a coming one, since nothing is timed while any is
        running."""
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
        if self.is_the_readers:
            entries = {str(name): entry for name, entry in work.entries.items()}
            kept = [
                replace(record, program=_digest(entries[record.variant], with_values=True))
                if record.program and record.variant in entries
                else record
                for record in kept
            ]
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
            replace(
                Record.of(name),
                samples_s=samples[name],
                program=_digest(entry, self.is_the_readers),
            )
            for name, entry in work.entries.items()
        ]

    def _jobs(self, work: Jobs) -> list[Record]:
        def run(job: Job) -> Record:
            return replace(job.run(), program=_digest(job, self.is_the_readers))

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


def _digest(about: Entry | Job, with_values: bool) -> str:
    if about.function is None:
        return ""
    values = [arg for arg in about.args if with_values and not isinstance(arg, LargeArray)]
    return digest.of_function(about.function, large_array.abstract(about.args), values)


def retraced(work: Work, stored: Mapping[str, Record], is_the_readers: bool = False) -> Traced:
    """Each variant's digest, if `stored` has one to compare it with. Nothing is compiled."""

    def traced(label: str, about: Entry | Job) -> str:
        record = stored.get(label)
        may_have_been_mended = is_the_readers and record and record.status == "failed"
        if not (record and (record.program or may_have_been_mended)):
            return ""
        try:
            return _digest(about, is_the_readers)
        except Exception as error:  # If it traced when it was stored, this is a change.
            return record.program and f"no longer traces ({describe_error(error)})"

    if isinstance(work, Staged):
        first = retraced(work.first, stored, is_the_readers)
        if not first.programs.keys() <= stored.keys():
            return first
        then = retraced(work.then(stored), stored, is_the_readers)
        not_replaced = first.jobs.difference(then.programs)
        return Traced({**first.programs, **then.programs}, not_replaced | then.jobs)
    variants = work.jobs if isinstance(work, Jobs) else work.entries
    programs = {str(name): traced(str(name), about) for name, about in variants.items()}
    return Traced(programs, frozenset(programs if isinstance(work, Jobs) else ()))
