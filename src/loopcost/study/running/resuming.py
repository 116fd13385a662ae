"""Which of a run's stored points still stand, when more are added to it.

Each record names its traced program. A point stands if tracing it today gives the same programs.
"""

from collections.abc import Callable, Iterable, Mapping

from loopcost.measure.machine import EDITED
from loopcost.measure.records import CONTROL, WHOLE_POINT
from loopcost.measure.store import HARNESS, Identity, StoredPoint
from loopcost.study.plan import Plan
from loopcost.study.running.messages import Retrace, Traced
from loopcost.study.running.schedule import Task, is_the_readers
from loopcost.study.running.supervisor import Supervisor


class ChangedProgramError(Exception):
    def __init__(self, point: StoredPoint) -> None:
        super().__init__(f"a program of {point} has changed since it was measured")


def _needs_no_tracing(point: StoredPoint, commit: str | None) -> bool:
    """Whether a point of our own stands without being traced, which saves a card's time.

    One commit makes one set of programs. That says nothing of a reader's, which may read any file.
    """
    is_from_this_commit = bool(commit and point.commit == commit and not commit.endswith(EDITED))
    failed_as_a_whole = any(record.variant == WHOLE_POINT for record in point.records)
    return is_from_this_commit or failed_as_a_whole


def is_whole(point: StoredPoint, today: Traced) -> bool:
    """Whether a point has all of today's variants, and names the program behind each result."""
    stored = {r.variant: r.program for r in point.records if r.variant != CONTROL}
    if any(old and today.programs.get(label, old) != old for label, old in stored.items()):
        raise ChangedProgramError(point)
    if stored.keys() != today.programs.keys():
        return False
    has_been_mended = any(now and not stored[label] for label, now in today.programs.items())
    return not has_been_mended and all(stored[label] for label in today.jobs & point.worked)


def in_doubt(
    tasks: Iterable[Task],
    stored: Mapping[Identity, StoredPoint],
    plan: Plan,
    commit: str | None,
    supervisor: Supervisor,
    report: Callable[[str], None],
) -> set[Identity]:
    """The stored points to measure again. Raises if any of their programs has changed."""
    doubtful = set()
    for task in (task for task in tasks if task.identity in stored):
        point = stored[task.identity]
        if point.harness != HARNESS:
            raise ChangedProgramError(point)
        if not is_the_readers(task.file, plan) and _needs_no_tracing(point, commit):
            continue
        today = supervisor.retrace(Retrace(task, plan, point.records))
        if today.error:
            report(f"{point} cannot be traced again: {today.error}")
        if today.error or not is_whole(point, today):
            doubtful.add(point.identity)
    return doubtful
