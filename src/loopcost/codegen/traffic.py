"""What one call of a module executes on a GPU, over all the trips of its loops."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from loopcost.codegen import graphs, libraries, roofline
from loopcost.codegen.cards import Card
from loopcost.codegen.constants import Constants
from loopcost.codegen.hlo import Computation, Module, Operation
from loopcost.codegen.roofline import KernelTable, RatedKernel
from loopcost.codegen.work import Work
from loopcost.fusing.kernel import launch
from loopcost.fusing.kernel.timing import Processor, Timing


@dataclass(frozen=True)
class Cost:
    launches: float = 0
    """The kernels executed, whether launched by themselves or in a graph."""
    in_graphs: float = 0
    graph_launches: float = 0
    host_waits: float = 0
    flops: float = 0
    bytes_moved: float = 0
    bytes_copied: float = 0
    """The part of `bytes_moved` that is plain copies."""
    in_fused_loops_s: float = 0
    """The time inside the kernels that `fuse` made of whole loops."""
    kernels: Mapping[RatedKernel, float] = field(default_factory=dict)
    """How often each kernel runs."""

    @property
    def kernel_table(self) -> KernelTable:
        return [[count, *map(float, kernel)] for kernel, count in self.kernels.items()]

    def seconds(self, constants: Constants) -> float:
        counts = self.kernel_table, self.graph_launches, self.host_waits
        return sum(roofline.seconds_by_limit(*counts, constants).values()) + self.in_fused_loops_s

    def __mul__(self, times: float) -> "Cost":
        kernels = {kernel: times * count for kernel, count in self.kernels.items()}
        return Cost(**{name: times * getattr(self, name) for name in _COUNTS}, kernels=kernels)


_COUNTS = [count.name for count in fields(Cost) if count.name != "kernels"]
_WAIT = Cost(host_waits=1)


@dataclass(frozen=True)
class Part:
    """A loop, the costliest branch of a conditional, or a kernel with a loop of unknown length."""

    name: str
    kind: str
    depth: int
    trips: float | None
    """Its mean trips each time that it is reached. None where only running it would tell."""
    per_trip: Cost | None
    """The cost of one trip, with the parts inside it. None if their trips are unknown."""
    trips_in_a_call: float | None = None
    made_by: str = ""
    """The function of JAX or of another library that wrote the loop, if the user did not."""
    has_a_known_length: bool = True

    @property
    def place(self) -> str:
        return f"the loop that {self.made_by} makes, in {self.name}" if self.made_by else self.name


class _Place(NamedTuple):
    depth: int
    reached: float | None
    """How often it is reached in one call."""
    in_a_graph: bool = False
    is_passed_over: bool = False


@dataclass
class Count:
    """One walk over a module. `trips` are by a part's name, or for all unknown loops."""

    module: Module
    card: Card
    constants: Constants
    trips: int | Mapping[str, float] | None
    rules: graphs.Rules
    parts: list[Part] = field(default_factory=list)
    uncounted: set[str] = field(default_factory=set)
    """Calls whose arithmetic is unknown. Each counts as one launch, with its bytes."""

    def __post_init__(self) -> None:
        self._names: Counter[str] = Counter()
        self.total = self._walk(self.module.entry, _Place(0, 1))

    def _walk(self, name: str, place: _Place) -> Cost | None:
        costs: list[Cost | None] = []
        runs = graphs.runs(self.module, name, place.is_passed_over, self.rules)
        for is_graph, run in runs:
            if is_graph and not place.in_a_graph:
                costs.append(Cost(graph_launches=1))
            here = place._replace(in_a_graph=place.in_a_graph or is_graph)
            costs += [self._operation(op, self.module.computations[name], here) for op in run]
        return _total(costs)

    def _operation(self, op: Operation, around: Computation, place: _Place) -> Cost | None:
        if op.opcode == "while":
            return self._loop(op, place)
        if op.opcode == "conditional":
            return self._conditional(op, place)
        if op.opcode in ("call", "async-start"):
            return self._walk(op.called[0], place)
        if op.target == launch.TARGET and (timing := launch.timing_in(op.attributes)):
            return self._fused_loop(op, around, place, timing)
        return self._kernel(op, around, place)

    def _named(self, label: str) -> tuple[str, float | None]:
        """A name that no other part has, and any count that was given for it."""
        self._names[label] += 1
        name = label if self._names[label] == 1 else f"{label} #{self._names[label]}"
        return name, self.trips.get(name) if isinstance(self.trips, Mapping) else None

    def _conditional(self, op: Operation, place: _Place) -> Cost | None:
        (name, taken), row = self._named(f"{self.module.label(op)}, branch"), len(self.parts)
        is_passed_over = graphs.passes_over(self.module, op, self.rules)
        inside = place._replace(depth=place.depth + 1, is_passed_over=is_passed_over)
        branches = [self._walk(b, inside) for b in op.branches]
        known = sorted(
            filter(None, branches),
            key=lambda cost: (cost.seconds(self.constants), cost.flops, cost.bytes_moved),
        )
        costliest = known[-1] if len(known) == len(branches) else None
        self.parts.insert(row, Part(name, "branch", place.depth, taken, costliest))
        choosing = _deciding(place)
        if costliest is None or taken is None or not place.reached:
            return _total([choosing, costliest])
        if taken > place.reached + 0.5:
            raise ValueError(f"{name!r} is reached {place.reached:,.0f} times, not {taken:,}")
        share = taken / place.reached
        return _total([choosing, costliest * share, known[0] * (1 - share)])

    def _loop(self, op: Operation, place: _Place) -> Cost | None:
        (name, given), row = self._named(self.module.label(op)), len(self.parts)
        is_static, mean = op.known_trips is not None, op.find(r'mean_trips=([\d.]+)\)*/while"')
        trips: float | None = self.trips if isinstance(self.trips, int) else given
        if is_static or mean:
            trips = op.known_trips if is_static else float(mean)
            if given is not None:
                raise ValueError(f"{name!r} takes no count, for it is known to be {trips}")
        reached = None if trips is None or place.reached is None else trips * place.reached
        is_passed_over = graphs.passes_over(self.module, op, self.rules)
        inside = _Place(place.depth + 1, reached, place.in_a_graph, is_passed_over)
        body = self._walk(op.calls("body")[0], inside)
        # With a known count the host just launches the trips. Otherwise it asks before each.
        test: Cost | None = Cost()
        if place.in_a_graph or not is_static:
            test = _total([_deciding(place), self._walk(op.calls("condition")[0], inside)])
        per_trip, maker = _total([body, test]), self.module.made_by(op)
        part = Part(name, "loop", place.depth, trips, per_trip, reached, maker, is_static)
        self.parts.insert(row, part)
        return None if per_trip is None or trips is None else _total([per_trip * trips, test])

    def _fused_loop(
        self, op: Operation, around: Computation, place: _Place, timing: Timing
    ) -> Cost | None:
        """One count of trips stands for every loop of unknown length in the kernel."""
        card = self.card
        trips: float | None = 0
        processor = Processor(card.multiprocessors, card.clock_ghz, card.double_results_per_cycle)
        if timing.has_unknown_trips:
            name, given = self._named(self.module.label(op))
            trips = self.trips if isinstance(self.trips, int) else given
            self.parts.append(Part(name, "kernel", place.depth, trips, None))
        if trips is None:
            return None
        seconds = timing.seconds(processor, trips)
        return replace(self._kernel(op, around, place), in_fused_loops_s=seconds)

    def _kernel(self, op: Operation, around: Computation, place: _Place) -> Cost:
        work = Work.of(op, around, self.module)
        self.uncounted |= work.uncounted
        kernels = Counter([roofline.at_rated_speeds(self.card, work, place.in_a_graph)])
        if work.is_a_solver:
            kernels[RatedKernel(place.in_a_graph)] += libraries.KERNELS_OF_A_SOLVER - 1
        return Cost(
            launches=1,
            in_graphs=1 if place.in_a_graph else 0,
            flops=work.flops,
            bytes_moved=work.bytes_moved,
            bytes_copied=work.bytes_moved if work.is_a_copy else 0,
            kernels=kernels,
        )


def busiest_loop(parts: Sequence[Part]) -> Part | None:
    """The loop with the most launches and waits, apart from those of the loops inside it."""
    loops = [part for part in parts if part.kind == "loop"]
    own: list[float] = []
    for place, loop in enumerate(loops):
        each = loop.per_trip or Cost()
        own.append((loop.trips_in_a_call or 0) * (each.launches + each.host_waits))
        around = [earlier for earlier in range(place) if loops[earlier].depth < loop.depth]
        if around:
            own[around[-1]] -= own[place]
    return loops[own.index(max(own))] if loops else None


def _deciding(place: _Place) -> Cost:
    """Inside a graph the card chooses a branch, or ends a loop, and the host is not asked."""
    return Cost(kernels={RatedKernel(in_a_graph=True): 1}) if place.in_a_graph else _WAIT


def _total(costs: list[Cost | None]) -> Cost | None:
    known = [cost for cost in costs if cost is not None]
    if len(known) < len(costs):
        return None
    kernels: dict[RatedKernel, float] = {}
    for kernel, count in (item for cost in known for item in cost.kernels.items()):
        kernels[kernel] = kernels.get(kernel, 0) + count
    counts = {name: sum(getattr(cost, name) for cost in known) for name in _COUNTS}
    return Cost(**counts, kernels=kernels)
