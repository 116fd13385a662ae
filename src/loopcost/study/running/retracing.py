"""Whether today's code still makes the programs that a stored point measured.

The verdicts are kept with the run, for the side that reads. Tracing a whole run takes minutes, so
a point is traced only when a file that its experiment imports has changed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version

from loopcost.measure import store, verdicts
from loopcost.measure.records import CONTROL
from loopcost.measure.store import HARNESS, Identity, StoredPoint, StoreError
from loopcost.measure.verdicts import Verdict
from loopcost.measure.writer import writing
from loopcost.study import fingerprint
from loopcost.study.parameters import FILES, Parameters
from loopcost.study.plan import Plan
from loopcost.study.running import environment
from loopcost.study.running.messages import Retrace
from loopcost.study.running.schedule import Task, experiment_names, schedule
from loopcost.study.running.supervisor import Supervisor


def judge(point: StoredPoint, today: Mapping[str, str]) -> Verdict:
    """`today` has each of today's variants, with its digest."""
    stored = {r.variant: r.program for r in point.records if r.variant != CONTROL}
    if any(program and today.get(label, program) != program for label, program in stored.items()):
        return "changed"
    if today.keys() - stored.keys():
        return "lacking"
    return "same" if stored.keys() == today.keys() else "unchecked"


def entry(
    point: StoredPoint, verdict: Verdict, files: Mapping[str, str] | None = None
) -> dict[str, str]:
    """What to keep of a verdict. One on a reader's function holds only while that is at hand."""
    source = fingerprint.of_experiment(point.experiment, files)
    return verdicts.entry(point, verdict, source) if source and verdict != "unchecked" else {}


@dataclass
class Checker:
    """The verdicts on one run's points."""

    tracer: Supervisor
    kept: Mapping[str, str] | None
    plan_of: Callable[[str], Plan]
    """How each experiment was measured."""
    report: Callable[[str], None]
    _tasks: dict[str, dict[Identity, Task]] = field(default_factory=dict, init=False)

    def verdict(self, point: StoredPoint) -> Verdict:
        name = point.experiment
        if point.harness != HARNESS or name not in experiment_names():
            return verdicts.look_up(None, point, None)
        try:
            plan = self.plan_of(name)
            if name not in self._tasks:
                self._tasks[name] = {task.identity: task for task in schedule([name], plan)}
        except (KeyError, TypeError, ValueError) as error:
            return self._unchecked(point, str(error))
        source = fingerprint.of_experiment(name, plan.files)
        if point.source == source:
            return "same"
        if (known := verdicts.look_up(self.kept, point, source)) != "unchecked":
            return known
        if (task := self._tasks[name].get(point.identity)) is None:
            return "unchecked"  # Today's code has no such point.
        traced = self.tracer.retrace(Retrace(task, plan, point.records))
        if traced.error:
            return self._unchecked(point, traced.error)
        return judge(point, traced.programs)

    def _unchecked(self, point: StoredPoint, cause: str) -> Verdict:
        self.report(f"{point} cannot be checked against today's code: {cause}")
        return "unchecked"


def _verdicts(run: store.Run, report: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """The points may be from any device. They are traced on the CPU."""

    @cache
    def plan_of(experiment: str) -> Plan:
        # A run does not hold the path to a reader's own file.
        chosen = run.header["experiments"].get(experiment, {}) | dict.fromkeys(FILES)
        plan = Plan.on(Parameters(run.header["profile"], **chosen), run.header["machine"])
        return replace(plan, device="cpu")

    variables = environment.as_stored(run.header["machine"].get("environment", ()))
    if (devices := run.header["machine"].get("devices", 1)) != 1:
        variables["JAX_NUM_CPU_DEVICES"] = str(devices)
    with closing(Supervisor(Parameters(device="cpu"), variables=variables)) as tracer:
        checker = Checker(tracer, verdicts.read(run.folder), plan_of, report)
        for point in run.points:
            # Another JAX makes other programs of the same code, so only its source can be compared.
            is_unedited = point.source == fingerprint.of_experiment(point.experiment)
            if run.jax == version("jax") or is_unedited:
                yield entry(point, checker.verdict(point))


def check(runs: Iterable[store.Run], report: Callable[[str], None]) -> list[dict[str, str]]:
    """Each run's verdicts, brought up to date. They are written to it if that is possible."""
    found = []
    for run in runs:
        kept = verdicts.read(run.folder) or {}
        entries = kept | {name: v for one in _verdicts(run, report) for name, v in one.items()}
        if entries != kept:
            # A folder that is locked, or that cannot be written to, is only slower to check.
            with suppress(StoreError), writing(run.folder) as writer:
                writer.remember(entries)
        found.append(entries)
    return found
