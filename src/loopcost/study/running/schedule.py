"""The experiments' points, in the order in which they are measured."""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

from loopcost.measure.store import Identity, name_of, point_key
from loopcost.study import experiments
from loopcost.study.experiments import Work
from loopcost.study.parameters import one_of
from loopcost.study.plan import Plan, Point


class Task(NamedTuple):
    experiment: str
    point: Point

    @property
    def identity(self) -> Identity:
        return self.experiment, point_key(self.point.params), self.point.repeat

    def __str__(self) -> str:
        return name_of(self.identity)

    def work(self, plan: Plan) -> Work:
        return experiment(self.experiment).work(plan, **self.point.params)


def experiment_names(only: Iterable[str] = ()) -> list[str]:
    """Those chosen, as their files spell them. By default, all."""
    modules = pkgutil.iter_modules(experiments.__path__)
    known = {m.name.lower(): m.name for m in modules if not m.name.startswith("_")}
    chosen = [known[one_of("an experiment", name, known)] for name in only]
    return list(dict.fromkeys(chosen or known.values()))


def experiment(name: str) -> ModuleType:
    module = importlib.import_module(f"{experiments.__name__}.{name}")
    if not (hasattr(module, "points") and hasattr(module, "work")):
        raise ValueError(
            f"the experiment {name} must define points(plan) and work(plan, **params). "
            "CHANGELOG.md shows how to upgrade one that has measure(bench, ...)"
        )
    return module


def schedule(names: Iterable[str], plan: Plan, headline: bool = False) -> Sequence[Task]:
    """Every point, most important first. Experiments take turns, for a short run's sake."""
    ranked: dict[Identity, tuple[tuple[object, ...], Task]] = {}
    for name in names:
        points = list(experiment(name).points(plan))
        for i, point in enumerate(points):
            earlier = sum(p.priority == point.priority for p in points[:i])
            share = earlier / sum(p.priority == point.priority for p in points)
            # Points that need a process of their own come after those that can share one.
            rank = point.priority, point.repeat, sorted(point.env.items()), share
            if point.priority.is_headline or not headline:
                ranked.setdefault(Task(name, point).identity, (rank, Task(name, point)))
    return [task for _, task in sorted(ranked.values(), key=lambda item: item[0])]
