"""Which plans are worth compiling, judged by shapes and corrected by what has been compiled."""

import bisect
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

from loopcost.loops.fuse import would_change
from loopcost.loops.memory.limits import LimitTooLowError
from loopcost.tuning.estimate import Estimate
from loopcost.tuning.problem import Plan, Problem
from loopcost.tuning.setting import (
    AS_WRITTEN,
    DEFAULT,
    HOISTED,
    LAX_WHILE,
    PYTHON,
    STOCK,
    WHILE,
    Setting,
)
from loopcost.tuning.sites import Site

TIE = 1.03
FEW_STEPS = 8
"""The most that a Python loop is offered for, since compiling takes that many times as long."""
MANY_STEPS = 16
"""Up to here, our default is `jax.checkpoint` or no checkpoint at all."""
RUNG = 1.3
"""From one `memory=` that is offered to the next."""
LOW_RUNGS = (1.05, 1.1, 1.2)
"""For a long loop. At its least it has few checkpoints, and one more can save half of its time."""
UNROLLS = (2, 4, 8, 16, 32)
MOST_TRACES = 60
"""For a loss with many loops. Past this, no single loop's setting is varied by shapes."""
_CANNOT_TRACE = Estimate(2**62, 0, math.inf)


def schedules(site: Site, plain: Setting) -> list[Setting]:
    """The ways to keep or recompute one loop's steps, apart from `memory=`."""
    if not (site.is_a_scan and site.can_be_replayed and site.length):
        return [plain]
    found = [plain, STOCK]
    if site.has_products:
        found.append(replace(STOCK, policy="dots_saveable"))
    if site.length > MANY_STEPS:
        found.append(DEFAULT)
    if site.length <= FEW_STEPS and site.depth == 0:
        found += [PYTHON, replace(PYTHON, checkpoint="step")]
    return found


def _refinements(site: Site, setting: Setting) -> Iterator[Setting]:
    """Changes whose gain only a timing or a card's model can tell."""
    if setting.function in (PYTHON.function, LAX_WHILE.function, AS_WRITTEN.function):
        return
    longer = [k for k in UNROLLS if setting.unroll < k <= (site.length or math.inf)]
    yield from (replace(setting, unroll=k) for k in longer[:2])
    if not site.is_a_scan:
        return
    if site.can_be_replayed and site.has_products and (site.length or 0) > MANY_STEPS:
        yield replace(HOISTED, memory=setting.memory)
    if setting.function == STOCK.function and setting.checkpoint:
        yield replace(setting, prevent_cse=False)


class Proposals:
    def __init__(self, problem: Problem, estimate: Callable[[Plan], Estimate]) -> None:
        self.problem, self._estimate = problem, estimate
        self.estimates: dict[Plan, Estimate] = {}
        self.compiled_bytes: dict[Plan, int] = {}
        """For the search to fill in."""

    def estimate(self, plan: Plan) -> Estimate:
        if plan not in self.estimates:
            try:
                self.estimates[plan] = self._estimate(plan)
            except Exception:  # Whatever JAX refuses of a setting, such as a checkpoint of a ref.
                self.estimates[plan] = _CANNOT_TRACE
        return self.estimates[plan]

    def bytes(self, plan: Plan) -> float:
        """Shapes cannot see fusion or automatic sharding. So scale as for the nearest compiled."""
        if plan in self.compiled_bytes:
            return self.compiled_bytes[plan]
        own = self.estimate(plan).bytes
        nearest = min(
            self.compiled_bytes, key=lambda p: abs(math.log(self.estimate(p).bytes / own))
        )
        return own * max(self.compiled_bytes[nearest], 1) / self.estimate(nearest).bytes

    def simplest_of_the_fastest(self, plans: Collection[Plan]) -> Plan | None:
        fastest = min((self.estimate(plan).seconds for plan in plans), default=math.inf)
        ties = [plan for plan in plans if self.estimate(plan).seconds <= TIE * fastest < math.inf]
        return min(ties, key=lambda plan: plan.complexity, default=None)

    def _everywhere(self, setting: Setting) -> Plan:
        """That setting at each site that offers it. At the others, a checkpoint if it can be."""
        pairs = zip(self.problem.sites, self.problem.plain.settings, strict=True)
        offered = (schedules(site, plain) for site, plain in pairs)
        return Plan(tuple(setting if setting in some else some[:2][-1] for some in offered))

    def _limited(self, memory: int) -> Plan:
        """Loops inside one another share the limit."""
        pairs = zip(self.problem.sites, self.problem.plain.settings, strict=True)
        return Plan(
            tuple(
                replace(DEFAULT if site.is_a_scan else WHILE, memory=memory)
                if site.can_be_replayed and plain != LAX_WHILE
                else plain
                for site, plain in pairs
            )
        )

    @cached_property
    def ladder(self) -> list[Plan]:
        """Under `memory=`, from the least that every loop accepts up to what is held without."""
        least = 1
        for _ in range(len(self.problem.sites) + 1):  # Each loop in turn may refuse.
            try:
                self.problem.jaxpr(self._limited(least))
            except LimitTooLowError as refusal:
                least = max(refusal.least, least + 1)
            except Exception:
                break
            else:
                most = self.estimate(self.problem.plain).bytes
                count = 1 + max(int(math.log(most / least, RUNG)), 0) if least > 1 else 0
                factors = [RUNG**k for k in range(count)]
                if factors and any(
                    (site.length or 0) > MANY_STEPS for site in self.problem.sites if site.is_a_scan
                ):
                    factors += LOW_RUNGS
                return [self._limited(math.ceil(least * factor)) for factor in sorted(factors)]
        return []

    def neighbours(self, plan: Plan) -> list[Plan]:
        """With another schedule at one site."""
        if AS_WRITTEN in plan.settings:
            return []
        sites = zip(self.problem.sites, self.problem.plain.settings, strict=True)
        return [
            plan.having(place, setting)
            for place, (site, plain) in enumerate(sites)
            for setting in schedules(site, plain)
            if setting != plan.settings[place]
        ]

    def within(self, room: float, refused: Collection[Plan]) -> list[Plan]:
        """Those that seem to fit. From the best, it changes one site at a time while that gains."""

        def fits(plan: Plan) -> bool:
            return plan not in refused and self.bytes(plan) <= room

        plans = {self.problem.plain, self._everywhere(STOCK), self._everywhere(DEFAULT)}
        plans.update(self.compiled_bytes)
        visited = set()
        while len(self.estimates) < MOST_TRACES:
            best = self.simplest_of_the_fastest(list(filter(fits, plans)))
            if (best := best or min(plans, key=self.bytes)) in visited:
                break
            visited.add(best)
            plans.update(self.neighbours(best)[:MOST_TRACES])
        plans.update(plan for plan in self.estimates if not plan.is_limited)
        # `memory=` is slow to trace, and gains nothing on a plan that fits and is as fast as any.
        is_settled = self.simplest_of_the_fastest(plans) in list(filter(fits, plans))
        if not (is_settled or fits(self.problem.plain)):
            top = bisect.bisect_right(self.ladder, room, key=self.bytes)
            top = min([top, *(self.ladder.index(plan) for plan in refused if plan in self.ladder)])
            plans.update(self.ladder[max(top - 1, 0) : top])
        return sorted(
            filter(fits, plans), key=lambda plan: (self.estimate(plan).seconds, plan.name)
        )

    def much_faster_rung(self, plan: Plan | None) -> Plan | None:
        """A slightly higher `memory=` that would gain much, whether or not it seems to fit.

        Near a loop's least, a tenth more memory can be ten times as fast.
        """
        if plan is None or not plan.is_limited or plan not in self.ladder:
            return None
        above, now = self.ladder[self.ladder.index(plan) + 1 :][:2], self.estimate(plan).seconds
        return next((rung for rung in above if RUNG * self.estimate(rung).seconds < now), None)

    def _each_at_its_least(self) -> Plan:
        """One `memory=` for all would give every loop as much as the neediest one."""
        plan = self._everywhere(DEFAULT)
        for place, least_of_all in enumerate(self._limited(1).settings):
            try:
                if self.problem.sites[place].depth == 0:
                    self.problem.jaxpr(plan.having(place, least_of_all))
            except LimitTooLowError as refusal:
                plan = plan.having(place, replace(least_of_all, memory=refusal.least))
            except Exception:  # It is compiled if it is needed, and its failure is recorded then.
                continue
        return plan

    def last_resorts(self) -> list[Plan]:
        """The plans that hold least. Shapes rank these badly, so none is ruled out by them."""
        found = [self._everywhere(STOCK), *self.ladder[:1]]
        if sum(site.depth == 0 for site in self.problem.sites) > 1:
            found.append(self._each_at_its_least())
        # A gradient that is taken inside the loss has lost the checkpoints that the user gave it.
        untouched = Plan((AS_WRITTEN,) * len(self.problem.sites))
        if self.estimate(untouched).bytes < self.estimate(self.problem.plain).bytes / RUNG:
            found.append(untouched)
        found.append(min(self.estimates, key=self.bytes))
        return sorted(dict.fromkeys(found), key=lambda plan: self.estimate(plan).seconds)

    def refinements(self, plan: Plan, can_time: bool) -> list[Plan]:
        found = [
            plan.having(place, setting)
            for place, site in enumerate(self.problem.sites)
            for setting in _refinements(site, plan.settings[place])
        ]
        if can_time and would_change(self.problem.plain_jaxpr.jaxpr):
            found.insert(0, replace(plan, is_fused=True))
        if not all(site.is_a_scan for site in self.problem.sites) and plan == self.problem.plain:
            # More checkpoints gain only if the loop takes more steps than it has checkpoints.
            found.append(self._limited(4 * self.estimate(plan).bytes))
        return found
