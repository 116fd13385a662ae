"""`tune`'s advice at three limits, with and without timing, scored by an exhaustive search."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial

from _whole_steps import HOST_DEVICES, WHOLE_STEPS, WholeStep

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs, Staged, Timings
from loopcost.study.plan import Plan, Point
from loopcost.tuning import estimate
from loopcost.tuning.plan import Plan as Rewrites
from loopcost.tuning.problem import Problem
from loopcost.tuning.proposals import Proposals
from loopcost.tuning.search import tune
from loopcost.tuning.setting import Setting

RANGE = "range of memory"
SPARE = 1.2


def points(plan: Plan) -> Iterator[Point]:
    """A card's time is short, and a mesh of host devices would not be on it."""
    for loop in WHOLE_STEPS if plan.full and not plan.gpu else ():
        env = {"JAX_NUM_CPU_DEVICES": str(HOST_DEVICES)} if loop.startswith("sharded") else {}
        yield Point({"loop": loop, "budget": 60}, env=env, side_by_side=True)


def _advice(whole: WholeStep, limit: int, budget: float) -> Record:
    advice = tune(
        whole.loss, *whole.args, step=whole.step, memory=limit, budget=budget, progress=False
    )
    best, sizes = advice.best, [candidate.temp_bytes or 0 for candidate in advice.candidates]
    facts = {
        "limit_bytes": limit,
        "is_timed": advice.is_timed,
        "elapsed_s": advice.elapsed_s,
        "plain_bytes": sizes[0],
        "least_bytes": min(filter(None, sizes)),
        "tried": len(sizes),
        "pick": best and best.plan.name,
        "setting": best
        and {"settings": list(map(asdict, best.plan.settings)), "is_fused": best.plan.is_fused},
        "verdict": advice.verdict,
    }
    return Record("", temp_bytes=best.temp_bytes if best else None, facts=facts)


def _every_plan(asked: Problem) -> list[Rewrites]:
    """Every mix of schedules, every `memory=`, and for one loop each schedule's refinements."""
    proposals = Proposals(asked, estimate.CPU, {})
    offered = map(proposals.schedules, asked.sites, asked.plain.settings)
    mixes = [Rewrites.of(asked.sites, list(settings)) for settings in itertools.product(*offered)]
    to_refine = mixes if len(asked.sites) == 1 else []
    refined = [plan for mix in to_refine for plan in proposals.refinements(mix)]
    return [*mixes, *proposals.memory_limits_to_try, *refined]


def work(plan: Plan, loop: str, budget: float) -> Staged:
    whole = WHOLE_STEPS[loop]()

    def at_three_limits(found: Mapping[str, Record]) -> Staged:
        plain, least = (found[RANGE].facts[name] for name in ("plain_bytes", "least_bytes"))
        limits = {"ample": SPARE * plain, "middle": (plain * least) ** 0.5, "tight": SPARE * least}
        jobs = {
            f"advice, {name}, budget={seconds:g}": Job(partial(_advice, whole, int(limit), seconds))
            for name, limit in limits.items()
            for seconds in (0, budget)
        }
        return Staged(Jobs(jobs, alone=True), scored)

    def scored(found: Mapping[str, Record]) -> Timings:
        asked = Problem(whole.loss, whole.step, whole.args)
        picks = []
        for stored in filter(None, (record.facts.get("setting") for record in found.values())):
            pick = Rewrites.of(asked.sites, [Setting(**fields) for fields in stored["settings"]])
            picks.append(pick.fused() if stored["is_fused"] else pick)
        check = AgreesWithFirst(view=whole.view)
        plans = [*_every_plan(asked), *picks]
        entries = {p.name: Entry(asked.step(p), whole.args, check) for p in plans}
        return Timings(entries, more_rounds=2)

    # With a limit that nothing meets, it says what the least is.
    return Staged(Jobs({RANGE: Job(partial(_advice, whole, 1, 0))}, alone=True), at_three_limits)
