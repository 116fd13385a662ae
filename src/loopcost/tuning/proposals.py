"""Which plans are worth compiling, judged by shapes and corrected by what has been compiled."""

import bisect
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from loopcost.fusing.fuse import would_change
from loopcost.loops.memory.limits import LimitTooLowError
from loopcost.tuning.candidate import Candidate
from loopcost.tuning.estimate import Estimate, Rates
from loopcost.tuning.plan import Plan
from loopcost.tuning.problem import Problem
from loopcost.tuning.setting import (
    CHECKPOINTED_SCAN,
    HOISTED,
    LAX_WHILE,
    LOOPCOST_SCAN,
    PYTHON,
    WHILE,
    Setting,
)
from loopcost.tuning.sites import Site

TIE = 1.03
MEMORY_SLACK = (1.25, 1.1, 1.0, 0.95)
"""For each compile after the plain one: how far over the limit a plan may seem, and be tried."""
WORTH_TIMING = 1.6
"""Shapes are not trusted to rank two plans whose times seem within this factor."""
MOST_RIVALS_BY_SHAPES = 3
FEW_STEPS = 8
"""The longest loop that is offered as a Python loop, which takes that many times the compiling."""
MANY_STEPS = 16
"""Up to this length, `loopcost.scan`'s default is `jax.checkpoint` or no checkpoint at all."""
LIMIT_GROWTH = 1.3
"""Each `memory=` that is offered is this many times the one before."""
SMALL_LIMIT_GROWTHS = (1.05, 1.1, 1.2)
"""At its least a long loop has few checkpoints, and one more can save half of its time."""
UNROLLS = (2, 4, 8, 16, 32)
MOST_TRACES = 60
"""In a loss with many loops, no single loop's setting is varied after this many estimates."""
_CANNOT_TRACE = Estimate(2**62, 0, math.inf)


def _refinements(site: Site, setting: Setting) -> Iterator[Setting]:
    """Changes whose gain only a timing or a card's model can tell."""
    if setting.function in (PYTHON.function, LAX_WHILE.function):
        return
    longer = [k for k in UNROLLS if setting.unroll < k <= (site.length or math.inf)]
    yield from (replace(setting, unroll=k) for k in longer[:2])
    if site.can_be_replayed and site.has_matrix_products and (site.length or 0) > MANY_STEPS:
        yield replace(HOISTED, memory=setting.memory)
    if setting.function == CHECKPOINTED_SCAN.function and setting.checkpoint:
        yield replace(setting, prevent_cse=False)


class Proposals:
    def __init__(self, problem: Problem, rates: Rates, tried: Mapping[Plan, Candidate]) -> None:
        """The search goes on adding to `tried`."""
        self.problem, self.rates, self.tried = problem, rates, tried
        self._loops = list(zip(problem.sites, problem.plain.settings, strict=True))
        self.estimates: dict[Plan, Estimate] = {}

    def estimate(self, plan: Plan) -> Estimate:
        if plan not in self.estimates:
            try:
                self.estimates[plan] = Estimate.of(self.problem.jaxpr(plan), self.rates)
            except Exception:  # Whatever JAX refuses of a setting, such as a checkpoint of a ref.
                self.estimates[plan] = _CANNOT_TRACE
        return self.estimates[plan]

    @property
    def _compiled_bytes(self) -> dict[Plan, int]:
        return {plan: c.temp_bytes for plan, c in self.tried.items() if c.temp_bytes is not None}

    def bytes(self, plan: Plan) -> float:
        """A plan's likely temporary bytes.

        Shapes cannot see fusion or automatic sharding, so the estimate is scaled as that of the
        nearest compiled plan was.
        """
        compiled, own = self._compiled_bytes, self.estimate(plan).bytes
        if plan in compiled:
            return compiled[plan]
        nearest = min(compiled, key=lambda other: abs(math.log(self.estimate(other).bytes / own)))
        return own * max(compiled[nearest], 1) / self.estimate(nearest).bytes

    def simplest_of_the_fastest(self, plans: Collection[Plan]) -> Plan | None:
        fastest = min((self.estimate(plan).seconds for plan in plans), default=math.inf)
        ties = [plan for plan in plans if self.estimate(plan).seconds <= TIE * fastest < math.inf]
        return min(ties, key=lambda plan: plan.complexity, default=None)

    def schedules(self, site: Site, plain: Setting) -> list[Setting]:
        """The ways to keep or recompute one loop's steps, apart from `memory=`."""
        if not (site.is_a_scan and site.can_be_replayed and site.length):
            return [plain]
        found = [plain, CHECKPOINTED_SCAN]
        if site.has_matrix_products:
            found.append(replace(CHECKPOINTED_SCAN, policy="dots_saveable"))
        if site.length > MANY_STEPS:
            found.append(LOOPCOST_SCAN)
        if site.length <= FEW_STEPS and site.depth == 0:
            found += [PYTHON, replace(PYTHON, checkpoint="step")]
        # Only a backward pass has any use for a checkpoint.
        return found if self.problem.is_reversed else [s for s in found if s in (plain, PYTHON)]

    def _everywhere(self, setting: Setting) -> Plan:
        """That setting at each site that offers it, and a checkpoint at the others that can."""
        offered = (self.schedules(*loop) for loop in self._loops)
        fallbacks = (
            [s for s in (setting, CHECKPOINTED_SCAN) if s in some] + some for some in offered
        )
        return Plan.of(self.problem.sites, [some[0] for some in fallbacks])

    def _with_limit(self, memory: int) -> Plan:
        """The same `memory=` for every loop. Loops inside one another share it."""
        settings = [
            replace(LOOPCOST_SCAN if site.is_a_scan else WHILE, memory=memory)
            if site.can_be_replayed and plain != LAX_WHILE and self.problem.is_reversed
            else plain
            for site, plain in self._loops
        ]
        return Plan.of(self.problem.sites, settings)

    def _refused_below(self, plan: Plan) -> int | None:
        """The least `memory=` that a loop of this plan would accept, if it refuses its own."""
        try:
            self.problem.jaxpr(plan)
        except LimitTooLowError as refusal:
            return refusal.least
        except Exception:  # It is compiled if it is needed, and its failure is recorded then.
            pass
        return None

    @cached_property
    def memory_limits_to_try(self) -> list[Plan]:
        """Plans under `memory=`, from the least that every loop accepts to what is held without."""
        least = 1
        for _ in self._loops:  # Each loop in turn may refuse.
            if not (needed := self._refused_below(self._with_limit(least))):
                break
            least = max(needed, least + 1)
        if least == 1:
            return []
        most = self.estimate(self.problem.plain).bytes
        steps = max(int(math.log(most / least, LIMIT_GROWTH)), 0)
        factors = [LIMIT_GROWTH**k for k in range(steps + 1)]
        if any(site.is_a_scan and (site.length or 0) > MANY_STEPS for site, _ in self._loops):
            factors += SMALL_LIMIT_GROWTHS
        return [self._with_limit(math.ceil(least * factor)) for factor in sorted(factors)]

    def within(self, room: float) -> list[Plan]:
        """The plans that seem to fit.

        From the best, it changes one loop at a time as long as that gains.
        """
        refused = [plan for plan, candidate in self.tried.items() if candidate.status != "ok"]

        def fits(plan: Plan) -> bool:
            return plan not in refused and self.bytes(plan) <= room

        plans = {
            self.problem.plain,
            self._everywhere(CHECKPOINTED_SCAN),
            self._everywhere(LOOPCOST_SCAN),
        }
        plans.update(self._compiled_bytes)
        visited = set()
        while len(self.estimates) < MOST_TRACES:
            best = self.simplest_of_the_fastest(list(filter(fits, plans)))
            if (best := best or min(plans, key=self.bytes)) in visited or not best.settings:
                break
            visited.add(best)
            others = [(i, s) for i, loop in enumerate(self._loops) for s in self.schedules(*loop)]
            plans.update(best.having(*other) for other in others[:MOST_TRACES])
        plans.update(plan for plan in self.estimates if not plan.has_a_limit)
        # `memory=` is slow to trace, and gains nothing on a plan that fits and is as fast as any.
        is_settled = self.simplest_of_the_fastest(plans) in list(filter(fits, plans))
        if not (is_settled or fits(self.problem.plain)):
            limited = self.memory_limits_to_try
            top = bisect.bisect_right(limited, room, key=self.bytes)
            top = min([top, *(limited.index(plan) for plan in refused if plan in limited)])
            plans.update(limited[max(top - 1, 0) : top])
        return sorted(filter(fits, plans), key=lambda p: (self.estimate(p).seconds, p.name))

    def slightly_larger_limit_if_much_faster(self, plan: Plan | None) -> Plan | None:
        """A plan with a slightly larger `memory=`, if that seems much faster.

        Near a loop's least, a tenth more memory can be ten times as fast, and may yet fit.
        """
        if plan is None or not plan.has_a_limit or plan not in self.memory_limits_to_try:
            return None
        larger = self.memory_limits_to_try[self.memory_limits_to_try.index(plan) + 1 :][:2]
        worth_s = self.estimate(plan).seconds / LIMIT_GROWTH
        return next((other for other in larger if self.estimate(other).seconds < worth_s), None)

    def last_resorts(self) -> list[Plan]:
        """The plans that hold least. Shapes rank these badly, so none is ruled out by them."""
        found = [self._everywhere(CHECKPOINTED_SCAN), *self.memory_limits_to_try[:1]]
        outermost = [place for place, (site, _) in enumerate(self._loops) if site.depth == 0]
        if len(outermost) > 1:  # One `memory=` for all would give each as much as the neediest.
            plan = self._everywhere(LOOPCOST_SCAN)
            for place in outermost:
                tightest = self._with_limit(1).settings[place]
                if least := self._refused_below(plan.having(place, tightest)):
                    plan = plan.having(place, replace(tightest, memory=least))
            found.append(plan)
        # A gradient that is taken inside the loss has lost the checkpoints that the user gave it.
        if self.estimate(Plan()).bytes < self.estimate(self.problem.plain).bytes / LIMIT_GROWTH:
            found.append(Plan())
        found.append(min(self.estimates, key=self.bytes))
        return sorted(dict.fromkeys(found), key=lambda plan: self.estimate(plan).seconds)

    def refinements(self, plan: Plan) -> list[Plan]:
        # A plan that writes its loops out in Python leaves `fuse` nothing to work on.
        may_gain = self.problem.may_gain_from_fuse
        found = [plan.fused()] if may_gain and would_change(self.problem.jaxpr(plan).jaxpr) else []
        for place, (site, setting) in enumerate(
            zip(self.problem.sites, plan.settings, strict=False)
        ):
            found += [plan.having(place, other) for other in _refinements(site, setting)]
        if plan == self.problem.plain and not all(site.is_a_scan for site, _ in self._loops):
            # More checkpoints gain only if a while loop takes more steps than it has checkpoints.
            found.append(self._with_limit(4 * self.estimate(plan).bytes))
        return found

    def rivals(self, leader: Plan, room: float) -> list[Plan]:
        """What is worth timing against the leader: its refinements, and plans that seem as fast."""
        slowest_s = WORTH_TIMING * self.estimate(leader).seconds
        offered = self.within(MEMORY_SLACK[0] * room) if not leader.is_fused else []
        close = [p for p in offered if p != leader and self.estimate(p).seconds <= slowest_s]
        first, *others = [*self.refinements(leader), leader]
        plain = self.problem.plain
        fits_as_written = self.tried[plain].status == "ok"
        fused = [plain.fused()] * (fits_as_written and self.problem.may_gain_from_fuse)
        return list(dict.fromkeys([*fused, first, *close[:MOST_RIVALS_BY_SHAPES], *others]))

    def what_no_setting_saves(self) -> str:
        """In words, if that is most of the memory of the smallest plan that was compiled."""
        smallest, held = min(self._compiled_bytes.items(), key=lambda item: item[1])
        if self.problem.takes_its_own_gradient:
            return (
                "The function takes its own gradient, so what its loops save is settled before "
                "tune sees them. Give tune the loss, and the gradient as step=jax.grad."
            )
        # The gradient holds the stacked outputs, and as much again for their cotangent.
        stacked = 2 * sum(site.ys_bytes for site, _ in self._loops if site.depth == 0)
        if stacked > held / 2:
            return "Most of that is a scan's stacked outputs. Reduce them inside the step."
        outside = self.estimate(self.problem.plain).bytes_outside_loops
        if outside > self.estimate(smallest).bytes / 2:
            return "Most of that lies outside every loop, where no setting can save it."
        return ""
