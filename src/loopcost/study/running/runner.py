"""Measure a plan's points into a folder, within a budget."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import groupby, takewhile
from operator import attrgetter
from pathlib import Path

from loopcost.measure import machine, store, verdicts
from loopcost.measure.machine import Machine
from loopcost.measure.records import CONTROL, WHOLE_POINT
from loopcost.measure.store import Identity, StoredPoint
from loopcost.measure.timing import Effort
from loopcost.measure.verdicts import Verdict
from loopcost.measure.writer import MadeOtherwiseError, Writer, writing
from loopcost.study import experiment_files
from loopcost.study.parameters import Parameters
from loopcost.study.plan import EFFORTS, NARROWING_S, SEED, Plan
from loopcost.study.running import retracing
from loopcost.study.running.messages import Measure
from loopcost.study.running.schedule import Task, is_the_readers, schedule
from loopcost.study.running.supervisor import OutOfBudgetError, Supervisor

STOPPING_S = 0.5
FAILURES = ("wrong", "out of memory", "timed out", "crashed", "failed")
"""The statuses that `retry` measures again."""
NARROWING_SHARE = 0.5
"""The part of a headline point's budget that goes to narrowing its intervals."""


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
    if not budget_s > 0:
        raise ValueError(f"the budget must be a positive number of seconds, not {budget_s}")
    started, files = time.monotonic() if started is None else started, experiment_files.chosen(only)
    schedule(files.values(), Plan(**asdict(parameters)))  # Refuses what cannot work, at once.
    deadline = started + budget_s - STOPPING_S
    own = experiment_files.of_the_reader(files.values())
    with (
        writing(folder) as writer,
        closing(
            Supervisor(parameters, folder / store.LOG, deadline, own_experiments=own)
        ) as supervisor,
    ):
        found, commit = _machine(supervisor), machine.commit()
        on_machine = Plan.on(parameters, found)
        tasks = schedule(files.values(), on_machine, headline)
        names = list(dict.fromkeys(task.experiment for task in tasks))
        header = {"profile": parameters.profile, "seed": SEED, "commit": commit}
        header |= {"machine": found, "experiments": dict.fromkeys(names, parameters.overrides)}
        kept = verdicts.read(folder)
        checker = retracing.Checker(supervisor, kept, files, lambda _: on_machine, report)
        try:
            finished = writer.begin(header)
            not_current = _check(writer, checker, [p for p in finished if p.experiment in names])
        except MadeOtherwiseError as error:
            if not afresh:
                raise
            report(f"{error.cause}. Starting afresh; that run is now in {writer.set_aside()}.")
            finished, not_current = writer.begin(header), {}
        failed = {p.identity for p in finished if any(r.status in FAILURES for r in p.records)}
        visit = _Visit(writer, supervisor, on_machine, commit, checker, budget_s, started, report)
        stored = {point.identity: point for point in finished}
        retried: dict[Identity, Verdict] = dict.fromkeys(failed if retry else (), "same")
        visit.run(tasks, stored, again=retried | not_current)


def _check(
    writer: Writer, checker: retracing.Checker, points: Sequence[StoredPoint]
) -> dict[Identity, Verdict]:
    """Refuse to add to points whose programs have changed. Returns those to measure again."""
    not_current: dict[Identity, Verdict] = {}
    for point in points:
        try:
            verdict = checker.verdict(point)
        except OutOfBudgetError:
            raise NoProgressError(
                "the budget ended while the stored points were checked against the edited code; "
                "run again to go on"
            ) from None
        writer.remember(checker.entry(point, verdict))
        if verdict == "changed":
            raise MadeOtherwiseError(
                f"{writer.folder} holds a run made otherwise (a program of {point} has changed "
                "since it was measured)"
            )
        if verdict != "same":
            not_current[point.identity] = verdict
    return not_current


def _lost(old: StoredPoint, new: StoredPoint) -> set[str]:
    """The variants that worked in the earlier try of a point, and have now failed."""
    failed = {record.variant for record in new.records} - new.worked
    return (old.worked if WHOLE_POINT in failed else old.worked & failed) - {CONTROL}


@dataclass
class _Visit:
    """One command's work on a run."""

    writer: Writer
    supervisor: Supervisor
    plan: Plan
    commit: str | None
    checker: retracing.Checker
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
        self,
        tasks: Sequence[Task],
        stored: dict[Identity, StoredPoint],
        again: Mapping[Identity, Verdict],
    ) -> None:
        """Measure what is not stored, and the stored points in `again`."""

        def due(task: Task) -> bool:
            return task.identity not in stored or task.identity in again

        def place(task: Task) -> tuple[int, bool]:
            # What can never be checked is due every time, and must not use up every budget.
            verdict = again.get(task.identity)
            may_lack_for_ever = verdict == "lacking" and is_the_readers(task.file, self.plan)
            is_in_doubt = verdict in ("outdated", "unchecked") or may_lack_for_ever
            return back.get(str(task), 0), is_in_doubt

        back = {name: place for place, name in enumerate(self._too_long(), 1)}
        todo = sorted(filter(due, tasks), key=place)
        device = self.header["machine"]["device"]
        self.report(
            f"{device}: {len(todo)} points to measure, {len(tasks) - len(todo)} already done"
        )
        for done, task in enumerate(todo):
            start = time.monotonic()
            coming = self._built_with(task, todo[done + 1 :])
            effort = self._effort(todo[done:])
            try:
                measured = self.supervisor.measure(
                    Measure(task, self.plan, effort, coming, task.point.side_by_side)
                )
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
                measured.records,
                measured.conditions,
                finished=datetime.now(UTC).isoformat(timespec="seconds"),
                harness=store.HARNESS,
                source=self.checker.source(task.experiment),
            )
            self.report(f"[{done + 1}/{len(todo)}] {task} ({seconds} s)")
            self._store(point, stored, again.get(task.identity))
            if self.cut.pop(str(task), None):
                self.writer.amend(cut=self.cut)
        points = [stored[task.identity] for task in tasks if task.identity in stored]
        if not any(record.status == "ok" for point in points for record in point.records):
            raise NothingMeasuredError(
                "nothing could be measured: "
                + ("every variant failed" if tasks else "these experiments have no such points")
            )

    def _effort(self, left: Sequence[Task]) -> Effort:
        """How long to sample the first of the points that are left.

        Headline points share the budget equally.
        """
        effort = EFFORTS[self.plan.profile]
        if not left[0].point.priority.is_headline:
            return effort
        sharing = sum(task.point.priority.is_headline for task in left)
        share_s = (self.supervisor.deadline - time.monotonic()) / sharing
        return replace(
            effort, narrowing_s=min(NARROWING_S[self.plan.profile], NARROWING_SHARE * share_s)
        )

    def _store(
        self, point: StoredPoint, stored: dict[Identity, StoredPoint], earlier: Verdict | None
    ) -> None:
        for (status, detail), alike in groupby(point.records, attrgetter("status", "detail")):
            if status != "ok":
                self.report(f"    {', '.join(r.variant for r in alike)}: {status}: {detail}")
        old = stored.get(point.identity)
        # Times compare only within one try, so two tries cannot be merged.
        if old and (lost := _lost(old, point)):
            self.report(f"    The earlier try is kept, for {', '.join(sorted(lost))} worked in it.")
            if earlier == "lacking":  # That variant has been tried, and must not hold up others.
                self.writer.remember(self.checker.entry(old, "same"))
            return
        (self.writer.replace if old else self.writer.append)(point)
        self.writer.remember(self.checker.entry(point, "same"))
        stored[point.identity] = point

    @staticmethod
    def _built_with(task: Task, later: Sequence[Task]) -> list[Task]:
        """The points to build ahead. Those in between that are built alone are passed over."""
        same_rank = takewhile(lambda other: other.point.priority == task.point.priority, later)
        return [other for other in same_rank if task.point.can_be_built_with(other.point)][:16]

    def _send_back(self, task: Task, start: float) -> None:
        """Put a point that did not finish at the back.

        What it needs is guessed from the share of its variants built, with a third more to time.
        """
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
