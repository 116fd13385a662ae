"""What `explain` found, and how it is put into words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from numbers import Integral
from typing import TYPE_CHECKING

from loopcost.codegen import constants, graphs
from loopcost.codegen.cards import Card
from loopcost.codegen.compiler import Kernel
from loopcost.codegen.constants import NAMES, Constants, source_of, written
from loopcost.codegen.hlo import Module
from loopcost.codegen.roofline import LAUNCHES, WAITS, KernelTable, Prediction, predict_call
from loopcost.codegen.traffic import Count, Part, busiest_loop
from loopcost.fusing.kernel.outcomes import Outcome
from loopcost.measure.units import digits, format_bytes, format_seconds

if TYPE_CHECKING:
    import pandas as pd

FUSED_STEPS = "the steps of a fused loop"
RANGE_OF_A_FUSED_LOOP = 0.5, 8
"""The factors on such a kernel's predicted time. No card has timed one, so they are assumed. The
upper one covers each time of the prototype's that results/prototype has for the same plan."""

Trips = int | Mapping[str, int] | None


def require_trips(trips: Trips) -> None:
    for count in trips.values() if isinstance(trips, Mapping) else [0 if trips is None else trips]:
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
            raise ValueError(f"trips must be a count, or counts by a loop's name, not {trips!r}")


@dataclass(frozen=True, repr=False)
class Explanation:
    """What one call does on a card.

    Its counts are compiled, and `seconds` is predicted. All are None while any loop's trips are
    unknown.
    """

    card: Card
    hlo: str
    temp_bytes: int
    total_bytes: int
    """The bytes of the arguments, outputs and temporaries together."""
    trace_s: float
    compile_s: float
    kernels: list[Kernel] = field(default_factory=list)
    devices: int = 1
    """How many devices it was compiled for. Every figure is one device's share."""
    fused_loops: list[Outcome] = field(default_factory=list)
    """What became of each loop that `fuse` was given."""
    trips: Trips = None
    known_constants: Constants | None = None
    xla_flags: str = ""
    """The flags that it was compiled under, which may turn CUDA graphs off."""
    adviser: "Callable[[Explanation], str] | None" = None

    @property
    def constants(self) -> Constants:
        return self.known_constants or constants.for_card(self.card)

    def with_trips(self, trips: Trips) -> "Explanation":
        """The same compiled program, counted with these trips."""
        require_trips(trips)
        found = replace(self, trips=int(trips) if isinstance(trips, Integral) else trips)
        names = [part.name for part in found.parts]
        if isinstance(trips, Mapping) and (unknown := set(trips) - set(names)):
            raise ValueError(f"no loop is named {min(unknown)!r}; the names are {names}")
        return found

    @cached_property
    def _count(self) -> Count:
        rules = graphs.Rules.under(self.xla_flags)
        return Count(Module(self.hlo), self.card, self.constants, self.trips, rules)

    def _whole(self, name: str) -> int | None:
        return round(getattr(self._count.total, name)) if self._count.total else None

    @property
    def launches(self) -> int | None:
        return self._whole("launches")

    @property
    def launches_in_graphs(self) -> int | None:
        return self._whole("in_graphs")

    @property
    def graph_launches(self) -> int | None:
        return self._whole("graph_launches")

    @property
    def bytes_copied(self) -> int | None:
        return self._whole("bytes_copied")

    @property
    def host_waits(self) -> int | None:
        return self._whole("host_waits")

    @property
    def flops(self) -> int | None:
        return self._whole("flops")

    @property
    def bytes_moved(self) -> int | None:
        return self._whole("bytes_moved")

    @property
    def kernel_table(self) -> KernelTable | None:
        return self._count.total.kernel_table if self._count.total else None

    @property
    def _in_fused_loops_s(self) -> float:
        return self._count.total.in_fused_loops_s if self._count.total else 0

    @cached_property
    def _prediction(self) -> Prediction | None:
        """For all but the time inside fused loops."""
        if (total := self._count.total) is None:
            return None
        return predict_call(
            total.kernel_table, total.graph_launches, total.host_waits, self.constants
        )

    @property
    def seconds(self) -> float | None:
        """The wall time of a call that is waited for."""
        return self._prediction.seconds + self._in_fused_loops_s if self._prediction else None

    @property
    def seconds_range(self) -> tuple[float, float] | None:
        """Where about nine real times in ten have fallen, for programs with the same `limit`.

        If some of the work is `uncounted`, nothing is known of the upper end, which is infinite.
        """
        if self._prediction is None:
            return None
        low, high = constants.errors().range_of(*self._prediction)
        least, most = (factor * self._in_fused_loops_s for factor in RANGE_OF_A_FUSED_LOOP)
        return low + least, math.inf if self.uncounted else high + most

    @property
    def limit(self) -> str | None:
        """What takes the largest share of `seconds`."""
        if self._prediction is None:
            return None
        is_mostly_fused = self._in_fused_loops_s > self._prediction.seconds
        return FUSED_STEPS if is_mostly_fused else self._prediction.limit

    @property
    def busiest_loop(self) -> Part | None:
        """If launches or waits limit the program, the loop that has most of them."""
        return busiest_loop(self.parts) if self.limit in (LAUNCHES, WAITS) else None

    @cached_property
    def advice(self) -> str:
        """What to try next. To find that, it compiles up to two more programs."""
        return self.adviser(self) if self.adviser and (self.parts or self.fused_loops) else ""

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.card.memory_gib << 30

    @property
    def parts(self) -> list[Part]:
        return self._count.parts

    @property
    def uncounted(self) -> list[str]:
        return sorted(self._count.uncounted)

    @property
    def loops(self) -> "pd.DataFrame":
        """A row for each loop and branch, with the figures of one trip."""
        import pandas as pd

        figures = ("launches", "graph_launches", "host_waits", "flops", "bytes_moved")
        rows = [
            [p.name, p.kind, p.depth, p.trips, *(getattr(p.per_trip, f, None) for f in figures)]
            for p in self.parts
        ]
        seconds = [p.per_trip and p.per_trip.seconds(self.constants) for p in self.parts]
        table = pd.DataFrame(rows, columns=["name", "kind", "depth", "trips", *figures])
        return table.assign(seconds=seconds)

    def _time(self) -> str:
        assert self.seconds and self.seconds_range
        said, (low, high) = f"Predicted: {format_seconds(self.seconds)}", self.seconds_range
        if self.uncounted:
            return f"{said} for the work that is counted, limited by {self.limit}."
        if self._in_fused_loops_s:
            return (
                f"{said}, limited by {self.limit}. No card has timed fuse's kernels, so it is only "
                f"assumed to fall between {format_seconds(low)} and {format_seconds(high)}."
            )
        return (
            f"{said}, limited by {self.limit}. Going by reported times, nine in ten would fall "
            f"between {format_seconds(low)} and {format_seconds(high)}."
        )

    def _sources(self) -> list[str]:
        """Which constants were measured on such a card, which were fitted, and which assumed."""
        by_source: dict[str, list[str]] = {}
        for name, words in NAMES.items():
            by_source.setdefault(source_of(name, self.constants), []).append(
                f"{written(name, getattr(self.constants, name))} for {words}"
            )
        return [f"{source}: {', '.join(said)}." for source, said in by_source.items()]

    def _lines(self) -> list[str]:
        card, total = self.card, self._count.total
        target = f"each of {self.devices} {card.name}s" if self.devices > 1 else f"the {card.name}"
        lines = [
            f"Compiled for {target}: {format_bytes(self.total_bytes)} in all, of which "
            f"{format_bytes(self.temp_bytes)} is temporary. It "
            f"{'fits' if self.fits else 'does not fit'} in {card.memory_gib} GiB."
        ]
        if total:
            lines += [
                f"One call: {self.launches:,} launches, {self.launches_in_graphs:,} of them in "
                f"{self.graph_launches:,} CUDA graphs; {self.host_waits:,} waits for the host; "
                f"{_flops(total.flops)}; {format_bytes(total.bytes_moved)} moved.",
                self._time(),
                *self._sources(),
            ]
        else:
            lines += ["No totals: a loop's trips are not known while compiling. Give trips=COUNT."]
        for part in self.parts:
            count = "unknown trips" if part.trips is None else f"{round(part.trips, 2):,} trips"
            if part.kind == "branch":
                count = "the costliest, " + ("counted every time" if part.trips is None else count)
            if part.kind == "kernel":
                count += ", inside one kernel"
            line = f"{'  ' * (part.depth + 1)}{part.name}: {count}"
            if each := part.per_trip:
                line += f", each {each.launches:,.0f} launches, {_flops(each.flops)}, "
                line += f"{format_bytes(each.bytes_moved)}, "
                line += format_seconds(each.seconds(self.constants))
            lines.append(line)
        lines += dict.fromkeys(map(str, self.fused_loops))
        for kernel in self.kernels:
            work = "trips that depend on data"
            if each_trip := kernel.instructions_per_step:
                work = f"{kernel.instructions_per_thread:,} instructions a thread"
                work += f", {digits(each_trip)} a trip"
            if each_trip and kernel.program:
                work += f" in program {kernel.program}"
            lines.append(
                f"Pallas kernel {kernel.name}: {kernel.registers} registers, {kernel.spill_bytes} "
                f"bytes spilled, {work}."
            )
        return [*lines, *filter(None, [self.caveat, self.advice])]

    @property
    def caveat(self) -> str:
        if not self.uncounted:
            return ""
        return (
            f"Work not counted: {', '.join(self.uncounted)}. Each such call counts as one "
            "launch, so the real time may be far longer."
        )

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(repr(self))}</pre>'


def _flops(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, 5)
    return f"{digits(count / 1000**power)} {' kMGTP'[power].strip()}FLOP"
