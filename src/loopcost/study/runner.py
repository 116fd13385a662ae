"""Measure a plan's points into a folder, within a budget."""

import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import groupby, takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any

from loopcost.measure import machine, store
from loopcost.measure.store import StoredPoint
from loopcost.measure.writer import MadeOtherwiseError, Writer, writing
from loopcost.study import fingerprint, plan, provenance
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan, Task
from loopcost.study.supervisor import OutOfBudgetError, Supervisor

STOPPING_S = 0.5
FAILURES = ("wrong", "out of memory", "timed out", "crashed", "failed")
"""The statuses that `retry` measures again."""


class NothingMeasuredError(Exception):
    pass


class NoProgressError(NothingMeasuredError):
    """The budget ended before any point did."""


def _names(only: Iterable[str]) -> list[str]:
    modules = map(plan.experiment, only or plan.experiment_names())
    return list(dict.fromkeys(module.__name__.rpartition(".")[2] for module in modules))


def _machine(supervisor: Supervisor) -> dict[str, Any]:
    greeting = supervisor.describe()
    if greeting["unused_card"] and supervisor.parameters.device == "auto":
        print(
            f"WARNING: this machine has an {greeting['unused_card']}, but JAX IS USING THE CPU. "
            "Install loopcost's cuda extra (cuda12 for drivers before 580), and unset "
            "JAX_PLATFORMS; or choose the device 'cpu' to measure there on purpose.",
            file=sys.stderr,
            flush=True,
        )
    return dict(greeting["machine"])


def dry_run(
    parameters: Parameters, only: Iterable[str], headline: bool, card: str | None
) -> Sequence[Task]:
    """The points in order, for a card or else for this machine."""
    if card:
        return plan.schedule(_names(only), Plan.for_card(parameters, card), headline)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Supervisor(parameters, Path(folder, store.LOG), math.inf)) as supervisor,
    ):
        return plan.schedule(_names(only), Plan.on(parameters, _machine(supervisor)), headline)


def measure(
    folder: Path,
    parameters: Parameters,
    only: Iterable[str] = (),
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
    if not budget_s > 0:
        raise ValueError(f"the budget must be a positive number of seconds, not {budget_s}")
    started, names = time.monotonic() if started is None else started, _names(only)
    plan.schedule(names, Plan(**asdict(parameters)))  # Refuses what cannot work, before any work.
    deadline = started + budget_s - STOPPING_S
    with (
        writing(folder) as writer,
        closing(Supervisor(parameters, folder / store.LOG, deadline)) as supervisor,
    ):
        found, commit = _machine(supervisor), machine.commit()
        on_machine = Plan.on(parameters, found)
        tasks = plan.schedule(names, on_machine, headline)
        names = list(dict.fromkeys(task.experiment for task in tasks))
        header = {"profile": parameters.profile, "seed": plan.SEED, "commit": commit}
        header |= {"machine": found, "experiments": dict.fromkeys(names, parameters.overrides)}
        sources = {name: fingerprint.of_experiment(name, parameters.kernel) for name in names}
        try:
            finished = writer.begin(header)
            asked_for = [point for point in finished if point.experiment in names]
            _require_unchanged(folder, asked_for, supervisor, on_machine)
        except MadeOtherwiseError as error:
            if not afresh:
                raise
            report(f"{error.cause}. Starting afresh; that run is now in {writer.set_aside()}.")
            finished = writer.begin(header)
        visit = _Visit(writer, supervisor, on_machine, commit, sources, budget_s, started, report)
        visit.run(tasks, {point.identity: point for point in finished}, retry)


def _require_unchanged(
    folder: Path, points: Sequence[StoredPoint], supervisor: Supervisor, on: Plan
) -> None:
    try:
        found = provenance.verdicts(folder, points, partial(supervisor.retrace, on=on), on.kernel)
    except OutOfBudgetError:
        raise NoProgressError(
            "the budget ended while the stored points were checked against the edited code; "
            "run again to go on"
        ) from None
    if "changed" in found:
        raise MadeOtherwiseError(
            f"{folder} holds a run made otherwise (a program of {points[found.index('changed')]} "
            "has changed since it was measured)"
        )


@dataclass
class _Visit:
    """One command's work on a run."""

    writer: Writer
    supervisor: Supervisor
    plan: Plan
    commit: str | None
    sources: dict[str, str]
    budget_s: float
    started: float
    report: Callable[[str], None]

    def __post_init__(self) -> None:
        self.header = store.read_header(self.writer.folder)
        self.cut: dict[str, dict[str, float]] = self.header.get("cut", {})
        """The points that had a whole budget and did not finish, least recently tried first."""

    def _too_long(self) -> list[str]:
        return [name for name, tried in self.cut.items() if self.budget_s <= tried["budget_s"]]

    def run(
        self, tasks: Sequence[Task], stored: dict[store.Identity, StoredPoint], retry: bool
    ) -> None:
        def due(task: Task) -> bool:
            point = stored.get(task.identity)
            return point is None or (retry and any(r.status in FAILURES for r in point.records))

        back = {name: place for place, name in enumerate(self._too_long(), 1)}
        todo = sorted(filter(due, tasks), key=lambda task: back.get(str(task), 0))
        device = self.header["machine"]["device"]
        self.report(
            f"{device}: {len(todo)} points to measure, {len(tasks) - len(todo)} already done"
        )
        for done, task in enumerate(todo):
            start = time.monotonic()
            coming = self._built_with(task, todo[done + 1 :])
            try:
                records, conditions = self.supervisor.measure(task, self.plan, coming)
            except OutOfBudgetError:
                if not done:
                    self._send_back(task, start)
                self._tell_what_is_left(todo[done:])
                if not done:
                    raise NoProgressError("no point was finished within the budget") from None
                break
            seconds, params = round(time.monotonic() - start, 1), task.point.params
            point = StoredPoint(
                task.experiment,
                params,
                task.point.repeat,
                seconds,
                self.commit,
                records,
                conditions,
                finished=datetime.now(UTC).isoformat(timespec="seconds"),
                harness=store.HARNESS,
                source=self.sources[task.experiment],
            )
            (self.writer.replace if task.identity in stored else self.writer.append)(point)
            stored[task.identity] = point
            if self.cut.pop(str(task), None):
                self.writer.amend(cut=self.cut)
            self.report(f"[{done + 1}/{len(todo)}] {task} ({seconds} s)")
            for (status, detail), alike in groupby(records, attrgetter("status", "detail")):
                if status != "ok":
                    self.report(f"    {', '.join(r.variant for r in alike)}: {status}: {detail}")
        points = [stored[task.identity] for task in tasks if task.identity in stored]
        if not any(record.status == "ok" for point in points for record in point.records):
            raise NothingMeasuredError(
                "nothing could be measured: "
                + ("every variant failed" if tasks else "these experiments have no such points")
            )

    @staticmethod
    def _built_with(task: Task, later: Sequence[Task]) -> list[Task]:
        """The points to build ahead. Those in between that are built alone are passed over."""
        same_rank = takewhile(lambda other: other.point.priority == task.point.priority, later)
        return [other for other in same_rank if task.point.can_be_built_with(other.point)][:16]

    def _send_back(self, task: Task, start: float) -> None:
        """Guess what it needs from the share of its variants built, with a third more to time."""
        variants = len(task.point.params.get("variants", ()))
        share = min((self.supervisor.built + 0.5) / variants, 1) if variants else 0.5
        needs_s = start - self.started + 1.33 * (time.monotonic() - start) / share
        self.cut.pop(str(task), None)
        needs_s = math.ceil(max(needs_s, 1.25 * self.budget_s))
        self.cut[str(task)] = {"budget_s": self.budget_s, "needs_s": needs_s}
        self.writer.amend(cut=self.cut)

    def _tell_what_is_left(self, left: Sequence[Task]) -> None:
        too_long = [name for name in map(str, left) if name in self._too_long()]
        again = "; run again to resume" if len(too_long) < len(left) else ""
        self.report(f"The budget is spent with {len(left)} points left{again}.")
        for name in too_long:
            self.report(
                f"    {name} does not fit in {self.cut[name]['budget_s']:g} s, and waits at the "
                f"back. It needs a budget of about {self.cut[name]['needs_s']:.0f} s."
            )
