"""Two environments, each with a worker, sampled in turn.

Taking turns cancels the machine's drift. But one process can be a few per cent faster than the
next for as long as it lives, so each pair of processes counts as one observation.
"""

import os
import random
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import cast

from loopcost.measure import judge, store
from loopcost.measure.comparison import ABSENT, Comparison, Finding, Side, Thresholds
from loopcost.measure.machine import Machine
from loopcost.measure.program import SAMPLE_S
from loopcost.measure.records import WHOLE_POINT, Record, UndecidedError, WrongAnswerError
from loopcost.measure.statistics import Ratio, across_processes, paired_ratio
from loopcost.measure.timing import interleave
from loopcost.study import experiment_files, user_file
from loopcost.study.guard import worker
from loopcost.study.guard.worker import Build, LeewayOf, Output, Outputs, Sample
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan
from loopcost.study.running import environment
from loopcost.study.running.isolation import Child, CrashError
from loopcost.study.running.messages import Describe
from loopcost.study.running.schedule import Task, schedule
from loopcost.study.running.supervisor import BUSY_LIMIT_S

FEWEST_PAIRS = 3
MORE_PAIRS = 3
"""The factor by which the pairs of a fresh measurement may grow, while it is in doubt."""
STARTING_LIMIT_S = 120


@dataclass(frozen=True)
class Environment:
    python: str
    variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, path: str) -> "Environment":
        """`path` is a Python, or the folder of a virtual environment. No link is followed."""
        given = Path(path).expanduser()
        inside = [given / "bin" / "python", given / "Scripts" / "python.exe"]
        # As a Path, "./python3" would lose its dot and be looked up on the PATH.
        typed = os.path.expanduser(path)  # noqa: PTH111
        found = next(filter(None, map(shutil.which, inside if given.is_dir() else [typed])), None)
        if found is None:
            raise ValueError(f"there is no Python at {path}")
        return cls(str(Path(found).absolute()))


class _Worker:
    """One side of a pair. After a crash it starts again, for the next point."""

    def __init__(self, where: Environment, parameters: Parameters, files: Sequence[Path]) -> None:
        # On a GPU, the first worker would take three quarters of the memory.
        own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **where.variables}
        variables = environment.of_worker(parameters.device, own, os.environ)
        first = user_file.importing(parameters.files.values(), files)
        child = Child[worker.Request, worker.Reply]
        self._start = partial(child, worker.__name__, variables, None, first, where.python)
        self._child = self._start()
        self.records: dict[str, Record] = {}
        """The records of the point that it holds. A crash leaves one record, for the whole
        point."""

    def ask(self, request: worker.Request) -> worker.Reply:
        limit_s = STARTING_LIMIT_S if isinstance(request, Describe) else BUSY_LIMIT_S
        try:
            self._child.send(request)
            if (reply := self._child.receive(limit_s)) is None:
                raise CrashError(f"no answer within {limit_s} s")
        except CrashError as error:
            self.close()
            self._child = self._start()
            self.records = {WHOLE_POINT: Record(WHOLE_POINT, status="crashed", detail=str(error))}
            raise
        if isinstance(request, Build):
            self.records = cast(dict[str, Record], reply)
        return reply

    def close(self) -> None:
        self._child.stop()


@dataclass
class _Case:
    """What the pairs so far have found of one variant at one point."""

    records: list[tuple[Record | None, ...]] = field(default_factory=list)
    seconds: list[tuple[float, float]] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    wrong_answer: str = ""
    doubt: str = ""

    @property
    def ratio(self) -> Ratio | None:
        return across_processes(self.ratios) if self.ratios else None

    def side(self, index: int) -> Side:
        records = [record for pair in self.records if (record := pair[index])]
        if not records:
            return Side(ABSENT)
        if failed := [record for record in records if record.status != "ok"]:
            return Side(failed[0].status, failed[0].detail)
        seconds = median(pair[index] for pair in self.seconds) if self.seconds else None
        build_s = median((record.trace_s or 0) + (record.compile_s or 0) for record in records)
        return Side("ok", "", seconds, records[0].temp_bytes, build_s)

    def finding(self, name: str) -> Finding:
        base, new = ((record or Record("")).facts.get("digests", {}) for record in self.records[0])
        changed = [what for what in base if new and base[what] != new[what]]
        changed += ["output"] if self.wrong_answer or self.doubt else []
        sides = self.side(0), self.side(1)
        return Finding(name, *sides, self.ratio, changed, self.wrong_answer, self.doubt)


Cases = dict[tuple[str, str], _Case]
"""The keys are a point's name and a variant's label."""


def require_the_same_answer(base: _Worker, new: _Worker, label: str) -> None:
    sent = {side: cast(dict[str, Output], side.ask(Outputs(label))) for side in (base, new)}
    expected, actual = ({name: x.array for name, x in sent[side].items()} for side in (base, new))

    def leeways(name: str) -> Iterator[judge.Leeway]:
        yield judge.Leeway(0)  # A difference that nothing excuses stands.
        with suppress(CrashError):
            parts = cast(list, base.ask(LeewayOf(label, name)))
            yield judge.Leeway._make(x.array if isinstance(x, Output) else x for x in parts)

    judge.require_the_same(actual, expected, leeways)


@dataclass
class Guard:
    base: Environment
    new: Environment
    parameters: Parameters
    thresholds: Thresholds = field(default_factory=Thresholds)
    pairs: int = FEWEST_PAIRS
    report: Callable[[str], None] = lambda _: None

    def __post_init__(self) -> None:
        if not FEWEST_PAIRS <= self.pairs <= 100:
            raise ValueError(f"--pairs must be from {FEWEST_PAIRS} to 100, not {self.pairs}")

    @contextmanager
    def _pair(self, files: Sequence[Path]) -> Iterator[tuple[list[_Worker], list[Machine]]]:
        with ExitStack() as stack:
            starting = (_Worker(side, self.parameters, files) for side in (self.base, self.new))
            workers, machines = [stack.enter_context(closing(one)) for one in starting], []
            for name, one in zip(("first", "second"), workers, strict=True):
                try:
                    machines.append(cast(Machine, one.ask(Describe())))
                except CrashError as error:
                    raise ValueError(
                        f"the {name} --python could not start JAX, or load your file ({error})"
                    ) from None
            yield workers, machines

    def _observe(self, workers: list[_Worker], task: Task, plan: Plan, cases: Cases) -> None:
        for one in workers:  # One after the other, since compile times are shown too.
            with suppress(CrashError):
                one.ask(Build(task, plan))
        labels = [label for one in workers for label in one.records if label != WHOLE_POINT]
        for label in dict.fromkeys(labels or [label for one in workers for label in one.records]):
            case = cases.setdefault((str(task), label), _Case())
            if all(label in one.records and one.records[label].status == "ok" for one in workers):
                with suppress(CrashError):  # The worker's records then say so.
                    self._time(workers, label, case)
            found = (one.records.get(label) or one.records.get(WHOLE_POINT) for one in workers)
            case.records.append(tuple(found))

    def _time(self, workers: list[_Worker], label: str, case: _Case) -> None:
        if not case.records:  # The first pair's outputs are enough, and may be large.
            try:
                require_the_same_answer(workers[0], workers[1], label)
            except WrongAnswerError as error:
                case.wrong_answer = str(error)
            except UndecidedError as error:
                case.doubt = str(error)
        if label not in workers[0].records:  # It crashed while it looked for a leeway.
            return

        def sample(one: _Worker) -> float:
            return cast(float, one.ask(Sample(label)))

        rounds = worker.EFFORT.rounds(max(SAMPLE_S, *map(sample, workers)))
        samplers = {side: partial(sample, one) for side, one in enumerate(workers)}
        base, new = interleave(samplers, rounds, random.Random()).values()
        case.seconds.append((median(base), median(new)))
        case.ratios.append(paired_ratio((new, base)).value)

    def _is_a_suspect(self, ratio: Ratio | None) -> bool:
        """Whether a case is to be measured afresh.

        This first look is generous, since a second follows.
        """
        looks_slower = bool(ratio and ratio.value > 1 + self.thresholds.slower / 100 / 2)
        return looks_slower or self.thresholds.cannot_tell(ratio)

    def _is_in_doubt(self, ratio: Ratio | None) -> bool:
        """Whether the interval holds both no change and the most that is allowed."""
        allowed = 1 + self.thresholds.slower / 100
        return bool(ratio and ratio.high > allowed and not self.thresholds.is_slower(ratio))

    def compare(self, experiments: Sequence[str | Path]) -> Comparison:
        files = experiment_files.of_the_reader(experiment_files.chosen(experiments).values())
        cases: Cases = {}
        for pair in range(self.pairs):
            self.report(f"pair {pair + 1} of {self.pairs}")
            with self._pair(files) as (workers, machines):
                plan = Plan.on(self.parameters, machines[0])
                # A point with an environment of its own would need workers of its own.
                scheduled = schedule(experiments, plan)
                tasks = [task for task in scheduled if not (task.point.env or task.point.repeat)]
                for task in tasks:
                    self._observe(workers, task, plan, cases)
            if not any(case.side(0).status == "ok" for case in cases.values()):
                causes = [case.side(0).detail for case in cases.values()]
                cause = causes[0] if causes else "these experiments have no timings"
                raise ValueError(f"nothing could be timed with the first --python: {cause}")

        # Of many equal cases one always looks slower, so only fresh samples may name it.
        suspects = {name for name, case in cases.items() if self._is_a_suspect(case.ratio)}
        doubtful, fresh = suspects, Cases()
        for pair in range(MORE_PAIRS * self.pairs):
            if pair >= self.pairs:
                doubtful = {name for name in suspects if self._is_in_doubt(fresh[name].ratio)}
            if not doubtful:
                break
            self.report(f"measuring afresh {len(doubtful)} that may be slower")
            with self._pair(files) as (workers, _):
                for task in tasks:
                    if any(point == str(task) for point, _ in doubtful):
                        self._observe(workers, task, plan, fresh)

        cases |= {name: fresh[name] for name in suspects}
        findings = [case.finding(" ".join(name)) for name, case in cases.items()]
        base, new = (f"JAX {m['versions']['jax']} on {m['device']}" for m in machines)
        notes = {"Differences of machine and version": store.differences(*machines)}
        return Comparison(base, new, findings, self.thresholds, notes)
