"""A reader's parameters on a known machine, and the points that experiments make of them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum, auto
from typing import Any, TypeVar

from loopcost.codegen.cards import CARDS, card_named, card_of
from loopcost.measure.machine import RESERVED_SHARE, Machine
from loopcost.measure.timing import Effort
from loopcost.study.parameters import FILES, Parameters
from loopcost.workloads import backends

T = TypeVar("T")

EFFORTS = {
    "smoke": Effort(seconds=0.02, min_rounds=4, max_rounds=6),
    "quick": Effort(seconds=0.15, min_rounds=6, max_rounds=30),
    "full": Effort(seconds=0.6, min_rounds=8, max_rounds=100),
}
NARROWING_S = {"smoke": 0, "quick": 15, "full": 180}
"""The most that a headline point may add to its pilot, to narrow its intervals."""
PALLAS_CAPABILITY = 8.0
SEED = 0

NO_DEVICE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
"""The environment of a point that only compiles for a card."""


class Priority(IntEnum):
    """The order in which points are measured, by what the report gains from each."""

    KERNEL_ENDS = auto()
    """The first thread's loop against unroll, and at its least and greatest length."""
    CEILINGS = auto()
    """The device's own constants. They take seconds, and settle every constant of `explain`."""
    SCAN_ENDS = auto()
    """The ends of the second thread's curves, whose every variant is a transformer to build."""
    MIDDLES = auto()
    """The rest of the four curves."""
    PROTOCOL = auto()
    """The first thread's loop, timed as that thread timed it."""
    ONE_KERNEL = auto()
    """Small loops on a card, as `fuse`'s kernel. Each takes seconds."""
    HALTING = auto()
    CONTROLS = auto()
    MOSAIC = auto()
    ATTENTION = auto()
    LARGEST_BATCH = auto()
    FUSE = auto()
    SMALL_LOOPS = auto()
    MAIN = auto()
    REST = auto()
    COMPILED = auto()
    """Points that only compile. They come last, since any Linux machine can do them."""

    @property
    def is_headline(self) -> bool:
        return self in (Priority.KERNEL_ENDS, Priority.SCAN_ENDS, Priority.MIDDLES)

    def or_middle(self, size: int, sizes: Collection[int]) -> "Priority":
        """This priority for the two ends of a curve. What lies between them can wait."""
        return self if size in (min(sizes), max(sizes)) else Priority.MIDDLES


@dataclass(frozen=True)
class Point:
    """One comparison. `params` are stored, and passed to the experiment's `work`."""

    params: dict[str, Any]
    priority: Priority = Priority.REST
    repeat: int = 0
    """Which repeat of the point it is. Each is made in another process."""
    env: Mapping[str, str] = field(default_factory=dict)
    side_by_side: bool = False
    """Whether it may be built beside other programs, because its compile times are no result."""

    def can_be_built_with(self, other: "Point") -> bool:
        """Whether two points can be built together.

        They must share a process, and a lesser point must not delay a more important one.

        Nothing is timed until all builds have finished. So a point of the four curves is built by
        itself, and is stored even if the budget ends during the next.
        """
        alike = (self.env, self.repeat, self.priority) == (other.env, other.repeat, other.priority)
        may_wait = not self.priority.is_headline
        return alike and may_wait and self.side_by_side and other.side_by_side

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
    l2_mib: int = min(card.l2_mib for card in CARDS.values())
    triton: bool = backends.HAS_TRITON

    @classmethod
    def on(cls, parameters: Parameters, machine: Machine) -> "Plan":
        is_gpu, card = machine["platform"] == "gpu", card_of(machine["device"])
        if is_gpu and not machine["device_bytes"]:
            raise ValueError(
                "neither JAX nor nvidia-smi says how much memory the card has, so no batch can be "
                "chosen; unset XLA_PYTHON_CLIENT_ALLOCATOR"
            )
        return replace(
            cls(**asdict(parameters)),
            gpu=is_gpu,
            device_bytes=machine["device_bytes"],
            capability=float(machine["capability"] or cls.capability),
            l2_mib=card.l2_mib if card else cls.l2_mib,
        )

    @classmethod
    def for_card(cls, parameters: Parameters, name: str) -> "Plan":
        card = card_named(name)
        return replace(
            cls(**asdict(parameters)),
            gpu=True,
            device_bytes=int(RESERVED_SHARE * (card.memory_gib << 30)),
            capability=float("{}.{}".format(*card.capability)),
            l2_mib=card.l2_mib,
        )

    def require_pallas(self, backend: str) -> None:
        if self.gpu and self.capability < PALLAS_CAPABILITY:
            raise NotImplementedError(
                f"Pallas's {backend} back end needs compute capability {PALLAS_CAPABILITY}, and "
                f"this card has {self.capability}"
            )

    def pick(self, smoke: T, quick: T, full: T) -> T:
        return {"smoke": smoke, "quick": quick, "full": full}[self.profile]

    @property
    def full(self) -> bool:
        return self.profile == "full"

    @property
    def resized(self) -> bool:
        """Whether the reader chose any size, so that the published counts no longer apply."""
        chosen = [name for name, value in self.overrides.items() if value is not None]
        return bool(set(chosen) - {"devices", *FILES})
