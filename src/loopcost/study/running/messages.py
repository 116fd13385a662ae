"""What the supervisor asks of the worker, and what the worker answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loopcost.measure.machine import Machine
from loopcost.measure.records import Record
from loopcost.measure.timing import Effort
from loopcost.study.plan import Plan
from loopcost.study.running.schedule import Task


@dataclass(frozen=True)
class Describe:
    pass


@dataclass(frozen=True)
class Description:
    machine: Machine
    unused_card: str | None


@dataclass(frozen=True)
class Measure:
    task: Task
    plan: Plan
    effort: Effort
    coming: Sequence[Task]
    """The next points, which may be built beside this one."""
    side_by_side: bool
    fatal: Sequence[Record] = ()
    """The variants that killed a worker in earlier tries."""


@dataclass(frozen=True)
class Building:
    """The variant that a worker is building, sent before `Measured`.

    The label is None when it is done.
    """

    label: str | None


@dataclass(frozen=True)
class Measured:
    records: list[Record]
    conditions: dict[str, str | int]


@dataclass(frozen=True)
class Retrace:
    task: Task
    plan: Plan
    stored: Sequence[Record]


@dataclass(frozen=True)
class Traced:
    programs: Mapping[str, str]
    """For each of today's variants, its digest, or nothing if none is stored to compare it with."""
    jobs: frozenset[str] = frozenset()
    """The variants whose records a `Job` makes."""
    error: str = ""
    """Why the point could not be traced at all."""


Request = Describe | Measure | Retrace
Reply = Description | Building | Measured | Traced
