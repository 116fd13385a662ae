"""The points that the experiments make of a reader's parameters, and their order."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum, auto
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from loopcost.codegen.cards import card_named
from loopcost.loops import compat
from loopcost.measure.bench import Bench
from loopcost.measure.records import Record
from loopcost.measure.store import Identity, name_of, point_key
from loopcost.measure.timing import Effort
from loopcost.study import experiments
from loopcost.study.parameters import Parameters, one_of

T = TypeVar("T")

EFFORTS = {
    "smoke": Effort(seconds=0.02, min_rounds=4, max_rounds=6),
    "quick": Effort(seconds=0.15, min_rounds=6, max_rounds=30),
    "full": Effort(seconds=0.6, min_rounds=8, max_rounds=100),
}
BUILD_LIMIT_S = {"smoke": 60, "quick": 150, "full": 150}
SEED = 0

NO_DEVICE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
"""The environment of a point that only compiles for a card."""


class Priority(IntEnum):
    """By what the report gains."""

    HEADLINE = auto()
    """The four curves: each thread's loop against its length, and against unroll."""
    CEILINGS = auto()
    HALTING = auto()
    CONTROLS = auto()
    MOSAIC = auto()
    ATTENTION = auto()
    LARGEST_BATCH = auto()
    SMALL_LOOPS = auto()
    MAIN = auto()
    REST = auto()
    COMPILED = auto()
    """Last, because any Linux machine can do these, and time on a GPU is short."""


@dataclass(frozen=True)
class Point:
    """One comparison. `params` are stored, and passed to the experiment's `measure`."""

    params: dict[str, Any]
    priority: Priority = Priority.REST
    repeat: int = 0
    """Each repeat is made in another process."""
    env: Mapping[str, str] = field(default_factory=dict)
    side_by_side: bool = False
    """Whether it may be built beside other programs, because its compile times are no result."""

    def can_be_built_with(self, other: "Point") -> bool:
        """They must share a process. A lesser point must not delay a more important one."""
        alike = (self.env, self.repeat, self.priority) == (other.env, other.repeat, other.priority)
        return alike and self.side_by_side and other.side_by_side

    def in_parts(self, size: int | None) -> Iterator["Point"]:
        """Short points in place of a long one: the first variant, and `size` more, in each."""
        first, *rest = self.params["variants"]
        if size is None or len(rest) <= size:
            yield self
            return
        for part, start in enumerate(range(0, len(rest), size), 1):
            variants = [first, *rest[start : start + size]]
            yield replace(self, params=self.params | {"part": part, "variants": variants})


@dataclass(frozen=True)
class Plan(Parameters):
    """Parameters, on a known machine."""

    gpu: bool = False
    device_bytes: int | None = None
    capability: float = 9.0
    triton: bool = compat.HAS_TRITON

    @classmethod
    def on(cls, parameters: Parameters, machine: Mapping[str, Any]) -> "Plan":
        return replace(
            cls(**asdict(parameters)),
            gpu=machine["platform"] == "gpu",
            device_bytes=machine["device_bytes"],
            capability=float(machine["capability"] or cls.capability),
        )

    @classmethod
    def for_card(cls, parameters: Parameters, name: str) -> "Plan":
        """JAX takes three quarters of a card's memory."""
        card = card_named(name)
        facts = {"device_bytes": 3 * card.memory_gib << 28, "platform": "gpu"}
        return cls.on(parameters, facts | {"capability": "{}.{}".format(*card.capability)})

    def pick(self, smoke: T, quick: T, full: T) -> T:
        return {"smoke": smoke, "quick": quick, "full": full}[self.profile]

    @property
    def full(self) -> bool:
        return self.profile == "full"

    @property
    def resized(self) -> bool:
        """Whether the reader chose any size, so that the published counts no longer apply."""
        chosen = [name for name, value in self.overrides.items() if value is not None]
        return bool(set(chosen) - {"devices", "kernel"})


class Task(NamedTuple):
    experiment: str
    point: Point

    @property
    def identity(self) -> Identity:
        return self.experiment, point_key(self.point.params), self.point.repeat

    def __str__(self) -> str:
        return name_of(self.identity)

    def measure(self, bench: Bench) -> list[Record]:
        return list(experiment(self.experiment).measure(bench, **self.point.params))


def experiment_names() -> list[str]:
    modules = pkgutil.iter_modules(experiments.__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def experiment(name: str) -> ModuleType:
    known = {known.lower(): known for known in experiment_names()}
    module = known[one_of("an experiment", name, known)]
    return importlib.import_module(f"{experiments.__name__}.{module}")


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
            if point.priority == Priority.HEADLINE or not headline:
                ranked.setdefault(Task(name, point).identity, (rank, Task(name, point)))
    return [task for _, task in sorted(ranked.values(), key=lambda item: item[0])]
