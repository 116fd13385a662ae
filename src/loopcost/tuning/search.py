"""`loopcost.tune`: shapes rank plans, the compiler finds one that fits, and a race refines it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from operator import attrgetter
from statistics import median

import jax

from loopcost._jax import avals
from loopcost.codegen import constants
from loopcost.codegen.cards import card_named
from loopcost.codegen.explanation import Trips, require_trips
from loopcost.loops.options import parse_bytes
from loopcost.measure.progress import reporter
from loopcost.measure.records import describe_error, status_of
from loopcost.measure.statistics import Ratio, paired_ratio
from loopcost.tuning.advice import Advice
from loopcost.tuning.candidate import Candidate
from loopcost.tuning.plan import Plan
from loopcost.tuning.problem import Problem, StepOfLoss
from loopcost.tuning.proposals import MEMORY_SLACK, TIE, Proposals
from loopcost.tuning.sites import Loss
from loopcost.tuning.targets import RACING_EFFORT, AbsentCard, Target, ThisDevice

SHARE_FOR_COMPILING = 0.8
"""No plan is compiled after this share of the budget, so that those compiled can be raced."""
SHORT_RACE_S = 1
"""A race that takes less is run even if the budget is spent."""
MOST_NARROWING_S = 2


def tune(
    loss: Loss,
    *args: object,
    step: StepOfLoss = jax.value_and_grad,
    memory: str | float | None = None,
    budget: float = 60,
    progress: bool = True,
    card: str | None = None,
    trips: Trips = None,
) -> Advice:
    """Find how to write each loop of `loss`, so that `step(loss)(*args)` is fastest and fits.

    Args:
        loss: Your function as it is. Its loops are those that `with_scan` reaches, and ours.
        args: The step's arguments, which may be sharded. If any is abstract, nothing is run.
        step: From a loss to the function that is compiled. It may add an optimizer or a `vmap`.
        memory: The most temporary memory on one device, as bytes or as text like "2GB". By
            default, what JAX's allocator leaves beside the arguments and results.
        budget: Seconds to spend, once something fits. With 0, nothing is run.
        progress: Whether to show progress on standard error.
        card: Advise for this card, which need not be there. Nothing is run.
        trips: For a card, the trips of the loops of unknown length, as `explain` takes them.
    """
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget < math.inf:
        raise ValueError(f"budget must be a number of seconds, or 0 to run nothing, not {budget!r}")
    start, limit = time.monotonic(), None if memory is None else parse_bytes(memory)
    absent = None if card is None or str(card).strip().lower() == "cpu" else card_named(card)
    require_trips(trips)
    if trips is not None and absent is None:
        raise ValueError("trips are for a card's predictions, so give card= too")
    with avals.for_a_card(absent is not None):
        problem = Problem(loss, step, args)
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in problem.arguments.data)
        may_run = budget > 0 and card is None and not is_abstract
        target = (
            AbsentCard(problem, limit, absent, trips)
            if absent
            else ThisDevice(problem, limit, may_run)
        )
        return _Search(target, start, budget, reporter(progress)).run()


def winner(samples: Mapping[Plan, Sequence[float]]) -> tuple[Plan, Plan | None]:
    """The plan to advise, and any other that looks faster but could not be told from it.

    A plan displaces a simpler one only if its interval excludes a tie.
    """
    advised, *others = sorted(samples, key=attrgetter("complexity"))
    for plan in others:
        if paired_ratio((samples[advised], samples[plan])).low > TIE:
            advised = plan
    gains = {plan: paired_ratio((samples[advised], own)).value for plan, own in samples.items()}
    fastest = max(gains, key=gains.__getitem__)
    return advised, fastest if gains[fastest] > TIE else None


class _Search:
    def __init__(
        self, target: Target, start: float, budget: float, report: Callable[[str], None]
    ) -> None:
        self.target, self.start, self.budget, self.report = target, start, budget, report
        self.tried: dict[Plan, Candidate] = {}
        self.proposals = Proposals(target.problem, target.rates, self.tried)
        self.untried: list[Plan] = []
        self.in_doubt: Plan | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def fitting(self) -> list[Plan]:
        return [plan for plan, candidate in self.tried.items() if candidate.status == "ok"]

    def run(self) -> Advice:
        best = self._first_that_fits()
        if best and self.tried[best].seconds is not None:
            best = self._refined(best)
        each_s = self.elapsed / len(self.tried)
        needs_s = (self.elapsed + each_s * len(self.untried)) / SHARE_FOR_COMPILING
        return Advice(
            self.tried[best] if best else None,
            list(self.tried.values()),
            None if self.target.room == math.inf else int(self.target.room),
            self.elapsed,
            is_timed=self.target.bench is not None,
            untried=self.untried,
            needs_s=needs_s if self.untried else None,
            in_doubt=self.tried[self.in_doubt] if self.in_doubt else None,
            card=self.target.card.name if self.target.card else None,
            caveat=self.target.caveat,
            busiest_loop=self.target.busiest_loop,
            held_bytes=self.target.held_bytes,
            beyond_any_setting=self.proposals.what_no_setting_saves(),
        )

    def _try(self, plan: Plan | None) -> bool:
        """Compile a plan, and say whether it was a new one."""
        if plan is None or plan in self.tried:
            return False
        try:
            self.tried[plan] = self.target.compile(plan)
        except Exception as error:
            if not self.tried:  # The loss as it was given does not compile.
                raise
            failure = status_of(error), describe_error(error)
            self.tried[plan] = Candidate(self.target.problem, plan, *failure)
        self.report(self.tried[plan].summary())
        return True

    def _first_that_fits(self) -> Plan | None:
        """Compile the plan that seems fastest among those that seem to fit, until one does."""
        proposals, fastest = self.proposals, self.proposals.simplest_of_the_fastest
        self._try(self.target.problem.plain)
        if self.target.room < 0:
            return None
        for slack in MEMORY_SLACK:
            if not self._try(fastest([*proposals.within(slack * self.target.room), *self.fitting])):
                break
        for plan in [] if self.fitting else proposals.last_resorts():
            if self._try(plan) and self.fitting:
                break
        while len(self.tried) <= len(MEMORY_SLACK):
            if not self._try(proposals.slightly_larger_limit_if_much_faster(fastest(self.fitting))):
                break
        return fastest(self.fitting)

    def _shortest_race_s(self, entrants: list[Plan]) -> float:
        is_raced = self.target.bench is not None
        round_s = sum(self.tried[plan].seconds or 0 for plan in entrants)
        return RACING_EFFORT.min_rounds * round_s if is_raced else 0

    def _has_time_to_compile(self) -> bool:
        """Whether one more plan can be compiled, and the plans that fit still be raced."""
        slowest_s = max(candidate.compile_s or 0 for candidate in self.tried.values())
        is_early = self.elapsed < SHARE_FOR_COMPILING * self.budget
        end_s = self.elapsed + slowest_s + self._shortest_race_s(self.fitting)
        return is_early and end_s < self.budget

    def _refined(self, leader: Plan) -> Plan:
        """Race the leader against its refinements, until a leader has stayed one.

        Of many equal plans one always looks fastest, so a new leader has to win again afresh.
        """
        former = []
        while leader not in former:
            former.append(leader)
            can_time = self.target.bench is not None
            rivals = self.proposals.rivals(leader, self.target.room) if self.budget else []
            # A card's model would give an unrolled while loop the trips of the plain one.
            rivals = [plan for plan in rivals if can_time or not plan.unrolls_a_while_loop]
            for plan in rivals:
                if self._has_time_to_compile():
                    self._try(plan)
            self.untried = [plan for plan in rivals if plan not in self.tried]
            leader = self._raced(leader) if can_time else self._predicted(leader)
        return leader

    def _raced(self, leader: Plan) -> Plan:
        bench, entrants = self.target.bench, self.fitting
        assert bench

        def is_affordable(entrants: list[Plan]) -> bool:
            return self._shortest_race_s(entrants) <= max(self.budget - self.elapsed, SHORT_RACE_S)

        if not is_affordable(entrants):
            fastest = min(entrants, key=lambda plan: self.tried[plan].seconds or math.inf)
            entrants = list(dict.fromkeys([entrants[0], leader, fastest]))
            if not is_affordable(entrants):
                self.in_doubt = self.in_doubt or (None if fastest == leader else fastest)
                return leader
            self.tried.update({plan: replace(c, speedup=None) for plan, c in self.tried.items()})
        spare_s = self.budget - self.elapsed - self._shortest_race_s(entrants)
        self.report(f"racing {len(entrants)} candidates")
        bench.effort = replace(RACING_EFFORT, narrowing_s=min(spare_s / 2, MOST_NARROWING_S))
        taken = bench.race([plan.name for plan in entrants])
        samples = {plan: taken[plan.name] for plan in entrants}
        reference = samples[entrants[0]]
        for plan, own in samples.items():
            # A time is worked out from its speed-up, so that the two rank the plans alike.
            speedup = paired_ratio((reference, own))
            seconds = median(reference) / speedup.value
            self.tried[plan] = replace(
                self.tried[plan], seconds=seconds, rounds=len(own), speedup=speedup
            )
        leader, self.in_doubt = winner(samples)
        return leader

    def _predicted(self, leader: Plan) -> Plan:
        times = {plan: self.tried[plan].seconds or math.inf for plan in self.fitting}
        if math.inf in times.values():
            return leader
        for plan, seconds in times.items():
            speedup = times[self.fitting[0]] / seconds
            self.tried[plan] = replace(self.tried[plan], speedup=Ratio(speedup, speedup, speedup))
        # Reported ratios of two variants are as often as not this far from the predicted ones.
        slowest_tie = max(TIE, constants.errors().ratio) * min(times.values())
        return min((p for p in times if times[p] <= slowest_tie), key=attrgetter("complexity"))
