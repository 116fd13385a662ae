"""Whether today's code still makes the programs that a stored point measured.

The verdicts are kept with the run, for the side that reads. Tracing a whole run takes minutes, so
a point of ours is traced only when a file that its experiment imports has changed. A reader's
program is always traced.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from loopcost.measure import builds, store, verdicts
from loopcost.measure.records import CONTROL
from loopcost.measure.store import HARNESS, Identity, StoredPoint, StoreError
from loopcost.measure.verdicts import Verdict
from loopcost.measure.writer import writing
from loopcost.study import fingerprint
from loopcost.study.parameters import FILES, Parameters
from loopcost.study.plan import Plan
from loopcost.study.running import environment
from loopcost.study.running.messages import Retrace, Traced
from loopcost.study.running.schedule import Task, is_the_readers, schedule
from loopcost.study.running.supervisor import Supervisor

MOST_TRACERS = 4
"""The most processes that trace at once. Each takes seconds to start, so more would seldom pay."""


def judge(point: StoredPoint, today: Traced, source: str) -> Verdict:
    """The verdict on a point that has been traced again. `source` is today's fingerprint."""
    stored = {r.variant: r.program for r in point.records if r.variant != CONTROL}
    programs = today.programs
    if any(old and programs.get(label, old) != old for label, old in stored.items()):
        return "changed"
    if any(label not in stored or (now and not stored[label]) for label, now in programs.items()):
        return "lacking"
    if stored.keys() != programs.keys():
        return "unchecked"
    # A job's result is the work of Python code, which its traced program does not show.
    names_its_programs = all(stored[label] for label in today.jobs & point.worked)
    is_vouched_for = names_its_programs and fingerprint.same_untraced_code(point.source, source)
    return "outdated" if today.jobs and not is_vouched_for else "same"


@dataclass
class Checker:
    """The verdicts on one run's points."""

    tracer: Supervisor
    kept: Mapping[str, str] | None
    files: Mapping[str, Path]
    """The file of each experiment that can be checked, by name."""
    plan_of: Callable[[str], Plan]
    """How each experiment was measured."""
    report: Callable[[str], None]
    _tasks: dict[str, dict[Identity, Task]] = field(default_factory=dict, init=False)
    _sources: dict[str, str] = field(default_factory=dict, init=False)

    def source(self, experiment: str) -> str:
        if experiment not in self._sources:
            own_files = self.tracer.parameters.files
            self._sources[experiment] = fingerprint.of_file(self.files[experiment], own_files)
        return self._sources[experiment]

    def entry(self, point: StoredPoint, verdict: Verdict) -> dict[str, str]:
        """What `verdicts.json` should keep of a verdict."""
        if verdict == "unchecked":
            return {}
        return verdicts.entry(point, verdict, self.source(point.experiment))

    def verdict(self, point: StoredPoint) -> Verdict:
        name = point.experiment
        if point.harness != HARNESS:
            return verdicts.look_up(None, point, None)
        source = self.source(name)
        try:
            plan = self.plan_of(name)
            if not is_the_readers(self.files[name], plan):
                if point.source == source:
                    return "same"
                if (known := verdicts.look_up(self.kept, point, source)) != "unchecked":
                    return known
            if name not in self._tasks:
                self._tasks[name] = {t.identity: t for t in schedule([self.files[name]], plan)}
        except (KeyError, TypeError, ValueError) as error:
            return self._unchecked(point, str(error))
        if (task := self._tasks[name].get(point.identity)) is None:
            return "unchecked"  # Today's code has no such point.
        traced = self.tracer.retrace(Retrace(task, plan, point.records))
        if traced.error:
            return self._unchecked(point, traced.error)
        return judge(point, traced, source)

    def _unchecked(self, point: StoredPoint, cause: str) -> Verdict:
        self.report(f"{point} cannot be checked against today's code: {cause}")
        return "unchecked"


def _verdicts(
    run: store.Run,
    files: Mapping[str, Path],
    report: Callable[[str], None],
    points: Sequence[StoredPoint],
) -> dict[str, str]:
    """The verdicts on some points. Those from any device are traced on the CPU."""

    @cache
    def plan_of(experiment: str) -> Plan:
        chosen = run.header["experiments"].get(experiment, {}) | dict.fromkeys(FILES)
        plan = Plan.on(Parameters(run.header["profile"], **chosen), run.header["machine"])
        return replace(plan, device="cpu")

    variables = environment.as_stored(run.header["machine"].get("environment", ()))
    if (devices := run.header["machine"].get("devices", 1)) != 1:
        variables["JAX_NUM_CPU_DEVICES"] = str(devices)
    found: dict[str, str] = {}
    with closing(Supervisor(Parameters(device="cpu"), variables=variables)) as tracer:
        checker = Checker(tracer, verdicts.read(run.folder), files, plan_of, report)
        for point in points:
            # Another JAX makes other programs of the same code, so only its source can be compared.
            if run.jax == version("jax") or point.source == checker.source(point.experiment):
                found |= checker.entry(point, checker.verdict(point))
    return found


def check(
    runs: Iterable[store.Run], files: Mapping[str, Path], report: Callable[[str], None]
) -> list[dict[str, str]]:
    """Each run's verdicts, brought up to date for the experiments in `files`.

    They are written to the run if that is possible.
    """
    found, tracers = [], min(builds.builders(), MOST_TRACERS)
    for run in runs:
        kept = verdicts.read(run.folder) or {}
        ours_alone = files.keys() - fingerprint.given_a_readers_function(run)
        points = [point for point in run.points if point.experiment in ours_alone]
        shares = [points[first::tracers] for first in range(tracers)]
        entries = dict(kept)
        with ThreadPoolExecutor(tracers) as pool:
            for more in pool.map(partial(_verdicts, run, files, report), shares):
                entries |= more
        if entries != kept:
            # A folder that is locked, or that cannot be written to, is only slower to check.
            with suppress(StoreError), writing(run.folder) as writer:
                writer.remember(entries)
        found.append(entries)
    return found
