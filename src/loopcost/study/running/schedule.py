"""The experiments' points, in the order in which they are measured."""

import importlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from loopcost.measure.privacy import is_a_path
from loopcost.measure.records import describe_error
from loopcost.measure.store import Identity, name_of, point_key
from loopcost.study import experiment_files, experiments, user_file
from loopcost.study.experiments import Work
from loopcost.study.plan import Plan, Point

TAKES_A_FUNCTION = {"own_kernel": "kernel", "own_loop": "loop", "transformer": "variant"}
"""The experiments of ours that take a reader's function, and the parameter that names it."""
MOST_BUILT_AHEAD = 16


class Task(NamedTuple):
    path: str
    """The experiment's file. It is text, since Python 3.12 cannot unpickle a Path of 3.13's."""
    point: Point

    @property
    def file(self) -> Path:
        return Path(self.path)

    @property
    def experiment(self) -> str:
        return self.file.stem

    @property
    def identity(self) -> Identity:
        return self.experiment, point_key(self.point.params), self.point.repeat

    def __str__(self) -> str:
        return name_of(self.identity)

    def work(self, plan: Plan) -> Work:
        return _module(self.file).work(plan, **self.point.params)


def is_the_readers(file: Path, plan: Plan) -> bool:
    """Whether an experiment's programs come, even in part, from a file that is not ours."""
    return not experiment_files.is_ours(file) or TAKES_A_FUNCTION.get(file.stem) in plan.files


def _module(file: Path) -> ModuleType:
    if file.parent == experiment_files.STUDY:
        return importlib.import_module(f"{experiments.__name__}.{file.stem}")
    try:
        module = user_file.module(file)
    except Exception as error:
        raise ValueError(f"{file.name} could not be loaded ({describe_error(error)})") from error
    if not (hasattr(module, "points") and hasattr(module, "work")):
        raise ValueError(
            f"the experiment {file.name} must define points(plan) and work(plan, **params). "
            "CHANGELOG.md shows how to upgrade one that has measure(bench, ...)"
        )
    return module


def _points(file: Path, plan: Plan) -> list[Point]:
    points = list(_module(file).points(plan))
    for point in points:
        if not isinstance(point, Point):
            raise ValueError(f"points(plan) in {file.name} must yield Points, not {point!r}")
        if paths := [name for name, value in point.params.items() if is_a_path(value)]:
            raise ValueError(
                f"{file.name} has a path as its parameter {paths[0]}, and a run names no folder "
                "of this machine; give the point the file's name, and find the file in work"
            )
    return points


def schedule(only: Iterable[str | Path], plan: Plan, headline: bool = False) -> Sequence[Task]:
    """Every point, most important first. Experiments take turns, for a short run's sake."""
    ranked: dict[Identity, tuple[tuple[object, ...], Task]] = {}
    for file in experiment_files.chosen(only).values():
        points = _points(file, plan)
        for i, point in enumerate(points):
            earlier = sum(p.priority == point.priority for p in points[:i])
            share = earlier / sum(p.priority == point.priority for p in points)
            # Points that need a process of their own come after those that can share one.
            rank = point.priority, point.repeat, sorted(point.env.items()), share
            if point.priority.is_headline or not headline:
                task = Task(str(file), point)
                ranked.setdefault(task.identity, (rank, task))
    return [task for _, task in sorted(ranked.values(), key=lambda item: item[0])]


def built_with(task: Task, later: Sequence[Task]) -> list[Task]:
    """The points to build ahead. Those in between that are built alone are passed over."""
    same_rank = takewhile(lambda other: other.point.priority == task.point.priority, later)
    return [t for t in same_rank if task.point.can_be_built_with(t.point)][:MOST_BUILT_AHEAD]
