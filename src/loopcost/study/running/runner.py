"""Measure a plan's points into a folder, within a budget."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from loopcost.measure import machine, store
from loopcost.measure.machine import Machine
from loopcost.measure.records import CONTROL, WHOLE_POINT
from loopcost.measure.store import Identity, StoredPoint
from loopcost.measure.writer import MadeOtherwiseError, Writer, writing
from loopcost.study import experiment_files
from loopcost.study.parameters import Parameters
from loopcost.study.plan import SEED, Plan
from loopcost.study.running import resuming
from loopcost.study.running.budget import Budget
from loopcost.study.running.messages import Measure, Measured
from loopcost.study.running.schedule import Task, built_with, schedule
from loopcost.study.running.supervisor import OutOfBudgetError, Supervisor

FAILURES = ("wrong", "out of memory", "timed out", "crashed", "failed")
"""The statuses that `retry` measures again."""


class NothingMeasuredError(Exception):
    pass


class NoProgressError(NothingMeasuredError):
    """The budget ended before any point did."""


def _machine(supervisor: Supervisor) -> Machine:
    described = supervisor.describe()
    if described.unused_card and supervisor.parameters.device == "auto":
        print(
            f"WARNING: this machine has an {described.unused_card}, but JAX IS USING THE CPU. "
            "Install loopcost's cuda extra (cuda12 for drivers before 580), and unset "
            "JAX_PLATFORMS; or choose the device 'cpu' to measure there on purpose.",
            file=sys.stderr,
            flush=True,
        )
    return described.machine


def dry_run(
    parameters: Parameters, only: Iterable[str | Path], headline: bool, card: str | None
) -> Sequence[Task]:
    """The points in order, for a card or else for this machine."""
    files = list(experiment_files.chosen(only).values())
    if card:
        return schedule(files, Plan.for_card(parameters, card), headline)
    with closing(Supervisor(parameters)) as supervisor:
        return schedule(files, Plan.on(parameters, _machine(supervisor)), headline)


def measure(
    folder: Path,
    parameters: Parameters,
    only: Iterable[str | Path] = (),
    budget_s: float = math.inf,
    headline: bool = False,
    report: Callable[[str], None] = print,
    *,
    retry: bool = False,
    afresh: bool = False,
    started: float | None = None,
) -> None:
    """Measure the points that `folder` lacks.

    Args:
        retry: Measure failed points again.
        afresh: Set aside a run that cannot be resumed, instead of refusing.
        started: When the budget began, by `time.monotonic`. By default, now.
    """
    budget = Budget(budget_s, time.monotonic() if started is None else started)
    files = list(experiment_files.chosen(only).values())
    schedule(files, Plan(**asdict(parameters)))  # Refuses what cannot work, at once.
    own = experiment_files.of_the_reader(files)
    supervisor = Supervisor(parameters, folder / store.LOG, budget.deadline, own)
    with writing(folder) as writer, closing(supervisor):
        found = _machine(supervisor)
        plan = Plan.on(parameters, found)
        tasks = schedule(files, plan, headline)
        visit = _Visit(writer, supervisor, plan, budget, report, machine.commit())
        try:
            due = visit.begin(found, tasks, retry)
        except MadeOtherwiseError as error:
            if not afresh:
                raise
            report(f"{error.cause}. Starting afresh; that run is now in {writer.set_aside()}.")
            due = visit.begin(found, tasks, retry)
        done = len(tasks) - len(due)
        report(f"{found['device']}: {len(due)} points to measure, {done} already done")
        visit.measure(due)
    if not any(visit.stored[t.identity].worked for t in tasks if t.identity in visit.stored):
        cause = "every variant failed" if tasks else "these experiments have no such points"
        raise NothingMeasuredError(f"nothing could be measured: {cause}")


@dataclass
class _Visit:
    """One command's work on a run."""

    writer: Writer
    supervisor: Supervisor
    plan: Plan
    budget: Budget
    report: Callable[[str], None]
    commit: str | None
    stored: dict[Identity, StoredPoint] = field(default_factory=dict)

    def begin(self, found: Machine, tasks: Sequence[Task], retry: bool) -> list[Task]:
        """Start the run or resume it, and return the points that are due, in order."""
        experiments = {task.experiment: self.plan.overrides for task in tasks}
        header = {"profile": self.plan.profile, "seed": SEED, "commit": self.commit}
        finished = self.writer.begin(header | {"machine": found, "experiments": experiments})
        self.stored = {point.identity: point for point in finished}
        self.budget.cut = store.read_header(self.writer.folder).get("cut", {})
        try:
            doubtful = resuming.in_doubt(
                tasks, self.stored, self.plan, self.commit, self.supervisor, self.report
            )
        except resuming.ChangedProgramError as error:
            raise MadeOtherwiseError(self.writer.folder, str(error)) from None
        except OutOfBudgetError:
            raise NoProgressError(
                "the budget ended while the stored points were traced again; give a larger one, "
                "or name the experiments that are left with --only"
            ) from None
        failed = {p.identity for p in finished if any(r.status in FAILURES for r in p.records)}
        standing = self.stored.keys() - doubtful - (failed if retry else set())
        # A point that can never be traced is in doubt every time, so it must not come first.
        return sorted(
            (task for task in tasks if task.identity not in standing),
            key=lambda task: (self.budget.place_of(task), task.identity in doubtful),
        )

    def measure(self, due: Sequence[Task]) -> None:
        for done, task in enumerate(due):
            start, effort = time.monotonic(), self.budget.effort(self.plan.profile, due[done:])
            coming = built_with(task, due[done + 1 :])
            try:
                measured = self.supervisor.measure(
                    Measure(task, self.plan, effort, coming, task.point.side_by_side)
                )
            except OutOfBudgetError:
                self._stop(due[done:], start, had_the_whole_budget=not done)
                return
            seconds = round(time.monotonic() - start, 1)
            self.report(f"[{done + 1}/{len(due)}] {task} ({seconds} s)")
            self._store(task, measured, seconds)
            if self.budget.cut.pop(str(task), None):
                self.writer.amend(cut=self.budget.cut)

    def _stop(self, left: Sequence[Task], start: float, had_the_whole_budget: bool) -> None:
        if had_the_whole_budget:
            self.budget.send_back(left[0], start, self.supervisor.built)
            self.writer.amend(cut=self.budget.cut)
        for line in self.budget.what_is_left(left):
            self.report(line)
        if had_the_whole_budget:
            raise NoProgressError("no point was finished within the budget") from None

    def _store(self, task: Task, measured: Measured, seconds: float) -> None:
        point = StoredPoint(
            task.experiment,
            task.point.params,
            task.point.repeat,
            seconds,
            self.commit,
            measured.records,
            measured.conditions,
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            harness=store.HARNESS,
        )
        for (status, detail), alike in groupby(point.records, attrgetter("status", "detail")):
            if status != "ok":
                self.report(f"    {', '.join(r.variant for r in alike)}: {status}: {detail}")
        old = self.stored.get(point.identity)
        # Times compare only within one try, so two tries cannot be merged.
        if old and (lost := _lost(old, point)):
            self.report(f"    The earlier try is kept, for {', '.join(sorted(lost))} worked in it.")
            return
        (self.writer.replace if old else self.writer.append)(point)
        self.stored[point.identity] = point


def _lost(old: StoredPoint, new: StoredPoint) -> set[str]:
    """The variants that worked in the earlier try of a point, and have now failed."""
    failed = {record.variant for record in new.records} - new.worked
    return (old.worked if WHOLE_POINT in failed else old.worked & failed) - {CONTROL}
