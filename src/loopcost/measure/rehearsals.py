"""Benches that go through an experiment without running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

import jax

from loopcost.measure import digest
from loopcost.measure.bench import Bench, Entry, Job, Name
from loopcost.measure.records import Kind, Record

NO_LONGER_TRACES = "no longer traces"


class RehearsalOverError(Exception):
    """The experiment needs a result to go on."""


@dataclass
class _Abstract(Bench):
    def make(self, draw: Callable[[], jax.Array], needs_bytes: int, what: str) -> jax.Array:
        return jax.eval_shape(draw)


@dataclass
class BuildingAhead(_Abstract):
    """Starts the builds of a point that is still to come, and stops at its first result."""

    def compare(self, entries: Mapping[Name, Entry], timed: bool = True) -> NoReturn:
        self.start_building(entries)
        raise RehearsalOverError

    def attempt(self, name: Name, work: Callable[[], Record], kind: Kind = "measured") -> NoReturn:
        raise RehearsalOverError

    def attempt_all(self, jobs: Mapping[Name, Job], kind: Kind = "measured") -> NoReturn:
        raise RehearsalOverError


@dataclass
class Retracing(_Abstract):
    """Answers with a point's stored records, and finds the programs that today's code makes."""

    stored: Mapping[str, Record] = field(default_factory=dict)
    traced: dict[str, str] = field(default_factory=dict)

    def attempt(self, name: Name, work: Callable[[], Record], kind: Kind = "measured") -> Record:
        return self.stored.get(str(name)) or replace(Record.of(name), status="failed")

    def temp_bytes(self, name: Name, entry: Entry) -> int:
        return self.stored[str(name)].temp_bytes or 0

    def _retrace(self, programs: Mapping[Name, Entry | Job]) -> list[Record]:
        records = [self.attempt(name, lambda: Record("")) for name in programs]
        for record, program in zip(records, programs.values(), strict=True):
            if record.program:
                try:
                    self.traced[record.variant] = digest.of_function(program.function, program.args)
                except Exception:
                    self.traced[record.variant] = NO_LONGER_TRACES
        return records

    def compare(self, entries: Mapping[Name, Entry], timed: bool = True) -> list[Record]:
        return self._retrace(entries)

    def compare_builds(
        self, entries: Mapping[Name, Entry], rounds: int, compiling: bool = True
    ) -> list[Record]:
        return self._retrace(entries)

    def attempt_all(self, jobs: Mapping[Name, Job], kind: Kind = "measured") -> list[Record]:
        return self._retrace(jobs)
