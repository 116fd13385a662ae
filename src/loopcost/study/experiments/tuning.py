"""`tune`'s advice, with and without a tight memory limit, scored by an exhaustive search."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, Staged, Timings
from loopcost.study.experiments._scans import scans, workload
from loopcost.study.experiments._transformers import one_block_size
from loopcost.study.experiments.small_loops import LENGTHS, usual_length
from loopcost.study.plan import Plan, Point
from loopcost.tuning.advice import Advice
from loopcost.tuning.candidates import DEFAULT, HOISTED, PLAIN, STOCK
from loopcost.tuning.search import tune
from loopcost.tuning.setting import Setting

FREE, LIMITED = "advice", "advice within a limit"
TIGHT = {"row_updates": 1.5, "scalar_map": 1.0}
"""The limit over plain scan's memory, for the loops that checkpoints cannot take to a quarter."""


def points(plan: Plan) -> Iterator[Point]:
    for loop in plan.pick(["scalar_map"], ["row_updates"], list(LENGTHS)):
        yield Point(
            {
                "loop": loop,
                "n": usual_length(loop),
                "budget": plan.pick(1, 8, 20 if plan.gpu else 60),
                "exhaustive": plan.full and not plan.gpu,
            },
            side_by_side=True,
        )
    if plan.full and not plan.gpu:
        yield Point(
            {
                "loop": "transformer",
                "n": 6,
                **one_block_size(plan, cpu_batch=2),
                "budget": 60,
                "exhaustive": True,
            },
            side_by_side=True,
        )


def grid(n: int) -> list[Setting]:
    """Every schedule with every unroll or block up to 8, `lax.scan` up to 16, and stock recipes."""
    factors = sorted({min(k, n) for k in (2, 4, 8)})
    settings = [replace(PLAIN, unroll=k) for k in sorted({min(k, n) for k in (1, 2, 4, 8, 16)})]
    settings += [STOCK, replace(STOCK, unroll=min(4, n)), replace(STOCK, policy="dots_saveable")]
    settings += [DEFAULT, HOISTED]
    for schedule in ("step", "nested", "binomial"):
        named = Setting(checkpoint=schedule)
        settings += [named, replace(named, policy="dots_saveable")]
        settings += [
            s for k in factors for s in (replace(named, unroll=k), replace(named, block=k))
        ]
    return settings


def _record(advice: Advice) -> Record:
    best = advice.best
    facts = {
        "limit_bytes": advice.limit_bytes,
        "elapsed_s": advice.elapsed_s,
        "plain_bytes": advice.candidates[0].temp_bytes,
        "tried": len(advice.candidates),
        "pick": best and best.setting.name,
        "setting": best and asdict(best.setting),
        "code": best and best.code,
        "verdict": advice.verdict,
        "diagnosis": advice.diagnosis,
    }
    return Record("", temp_bytes=best.temp_bytes if best else None, facts=facts)


def work(plan: Plan, budget: float, exhaustive: bool, **size: Any) -> Staged:
    loop = workload(**size)

    def advice(label: str, limit: float | None) -> Jobs:
        def run() -> Record:
            return _record(
                tune(loop.make_step, *loop.args, memory=limit, budget=budget, progress=False)
            )

        return Jobs({label: Job(run)}, alone=True)

    def within_a_limit(free: Mapping[str, Record]) -> Staged:
        limit = TIGHT.get(size["loop"], 0.25) * (free[FREE].facts.get("plain_bytes") or 0)
        return Staged(advice(LIMITED, limit), lambda limited: scored(free[FREE], limited[LIMITED]))

    def scored(*advised: Record) -> Timings:
        picks = [Setting(**r.facts["setting"]) for r in advised if r.facts.get("setting")]
        settings = [PLAIN, *picks, *(grid(size["n"]) if exhaustive else [])]
        variants = [Variant(setting.family, **setting.options) for setting in settings]
        return Timings(scans(loop, variants, AgreesWithFirst(size.get("dtype"))))

    return Staged(advice(FREE, None), within_a_limit)
