"""What `tune` compiles a plan for: this machine's device, or a card that need not be there."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import jax

from loopcost.codegen.cards import CARDS, Card, card_of
from loopcost.codegen.explanation import Explanation, Trips
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure import machine, program
from loopcost.measure.bench import Bench
from loopcost.measure.contest import Contest
from loopcost.measure.program import Program
from loopcost.measure.timing import Effort
from loopcost.tuning import estimate
from loopcost.tuning.candidate import OVER_LIMIT, Candidate
from loopcost.tuning.estimate import Rates
from loopcost.tuning.plan import Plan
from loopcost.tuning.problem import Problem

RACING_EFFORT = Effort(seconds=0.3, min_rounds=5, max_rounds=60)
UNKNOWN_TRIPS = "No times were compared, since the trips of the while loop in {} are not known."


class Target(ABC):
    rates: Rates
    card: Card | None = None
    bench: Bench | None = None
    """What times the plans that fit, if they are to be run."""

    def __init__(self, problem: Problem, memory_limit: int | None) -> None:
        self.problem, self.memory_limit = problem, memory_limit
        self.room = math.inf
        """The temporary memory that a plan may hold. It is known once one has been compiled."""
        self.held_bytes = 0
        """What the arguments and results take on one device."""
        self.caveat = self.busiest_loop = ""

    @abstractmethod
    def compile(self, plan: Plan) -> Candidate: ...

    def _candidate(self, plan: Plan, temp_bytes: int, compile_s: float | None) -> Candidate:
        status = "ok" if temp_bytes <= self.room else OVER_LIMIT
        return Candidate(self.problem, plan, status, "", temp_bytes, compile_s)


class ThisDevice(Target):
    def __init__(self, problem: Problem, memory_limit: int | None, may_run: bool) -> None:
        super().__init__(problem, memory_limit)
        device = jax.devices()[0]
        card = card_of(device.device_kind) or CARDS["H100"]
        self.rates = estimate.CPU if device.platform == "cpu" else Rates.of(card)
        if may_run:
            self.bench, self._contest = Bench(RACING_EFFORT), Contest(problem.arguments)

    def compile(self, plan: Plan) -> Candidate:
        """Compile a plan.

        If it fits and may be run, its outputs are checked against
        those of the first plan that was run.
        """
        arguments = self.problem.arguments
        step = arguments.flat(self.problem.step(plan))
        if not self.bench:
            return self._sized(plan, program.lower(step, arguments.data, arguments.refs).compile())
        entry = self._contest.entry(step)
        built = entry.lower().compile()
        candidate = self._sized(plan, built)
        if candidate.status != "ok":
            return candidate
        self.bench.compiled = lambda *_: built
        run = self.bench.enter(plan.name, entry)
        return replace(candidate, status=run.status, detail=run.detail, seconds=run.second_call_s)

    def _sized(self, plan: Plan, built: Program) -> Candidate:
        """The candidate for a compiled plan. The first one also settles `room` and `held_bytes`."""
        if self.room == math.inf:
            assert isinstance(built.executable, jax.stages.Compiled)
            temp_bytes, total_bytes = program.memory_of(built.executable)
            self.held_bytes = total_bytes - temp_bytes
            data = self.problem.arguments.data
            # Arguments that are on the device already are not among what it has free.
            arrays = [leaf for leaf in data if isinstance(leaf, jax.Array)]
            placed = sum(array.addressable_data(0).nbytes for array in arrays)
            left = (machine.free_bytes(data) or math.inf) + placed - self.held_bytes
            self.room = min(left, math.inf if self.memory_limit is None else self.memory_limit)
        return self._candidate(plan, built.temp_bytes, built.trace_s + built.compile_s)


class AbsentCard(Target):
    """A card that need not be there. Its times are `explain`'s predictions."""

    card: Card

    def __init__(
        self, problem: Problem, memory_limit: int | None, card: Card, trips: Trips
    ) -> None:
        super().__init__(problem, memory_limit)
        self.card, self.rates, self.trips = card, Rates.of(card), trips

    def compile(self, plan: Plan) -> Candidate:
        step, args = self.problem.step(plan), self.problem.arguments.args
        found = explain_for_a_card(step, *args, card=self.card.name, trips=self.trips)
        if plan == self.problem.plain:
            self._note_the_loops_of(found)
        self.held_bytes = found.total_bytes - found.temp_bytes
        whole = self.card.memory_gib << 30
        # Before 0.12.1, JAX takes 75% of a card. Whoever gives `memory` may have raised that.
        stops_at_its_share = self.memory_limit is None and not machine.ALLOCATOR_GROWS
        allowed = machine.RESERVED_SHARE * whole if stops_at_its_share else whole
        self.room = min(allowed - self.held_bytes, self.memory_limit or math.inf)
        candidate = self._candidate(plan, found.temp_bytes, found.trace_s + found.compile_s)
        if candidate.status != "ok":
            return candidate
        return replace(candidate, seconds=found.seconds, detail=found.limit or "")

    def _note_the_loops_of(self, plain: Explanation) -> None:
        unknown = [p.name for p in plain.parts if p.trips is None and p.kind != "branch"]
        lacks_trips = f"{UNKNOWN_TRIPS.format(unknown[0])} Give trips=COUNT." if unknown else ""
        self.caveat = f"{plain.caveat} {lacks_trips}".strip()
        self.busiest_loop = plain.busiest_loop.place if plain.busiest_loop else ""
        if isinstance(self.trips, Mapping):  # Another plan has other loops, under other names.
            self.trips = max(self.trips.values(), default=None)
