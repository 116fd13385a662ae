"""Small loops under `fuse`, beside stock JAX at each unroll, and beside statsmodels or the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings, _fusing
from loopcost.study.experiments._fusing import (
    CPU_STEPS,
    FUSED,
    FUSED_AFTER,
    ON_THE_HOST,
    PASSES,
    WITH_ITS_KERNEL,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import LAX_SCAN, unrolled
from loopcost.workloads.field import REPORTS
from loopcost.workloads.filters import PROBLEMS, SIX, orbits
from loopcost.workloads.other_packages import statsmodels_loss

SIZE = 4
RIVALS = {Variant("statsmodels"): True, Variant("statsmodels", tolerance=0): False}
"""statsmodels' variants, and whether each stops updating a covariance that has converged."""


def steps(loop: str, plan: Plan) -> int:
    """The loop's length. On a GPU or in a batch, a step may take hundreds of microseconds."""
    if plan.gpu:
        return plan.pick(50, 500, 500)
    return 50 if loop == "many_kalmans" else plan.pick(200, CPU_STEPS, CPU_STEPS)


def _passes(loop: str, plan: Plan) -> Sequence[str]:
    if loop in REPORTS:
        return [REPORTS[loop].of]
    is_of_a_gradient_alone = loop in [build.__name__ for build in (*SIX, orbits)]
    return PASSES[1:] if is_of_a_gradient_alone else PASSES[: plan.pick(1, 2, 2)]


def _variants(loop: str, of: str, plan: Plan) -> list[Variant]:
    if plan.gpu:
        stock = [unrolled(LAX_SCAN, k) for k in plan.pick((1,), (1, 8), (1, 2, 8))]
        return [*stock, WITH_ITS_KERNEL, ON_THE_HOST]
    variants = [*(unrolled(LAX_SCAN, k) for k in plan.pick((1,), (1,), (1, 2, 8))), FUSED]
    if plan.full and of == "gradient":
        variants.append(FUSED_AFTER)
    return [*variants, *RIVALS] if plan.full and (loop, of) == ("kalman", "value") else variants


def points(plan: Plan) -> Iterator[Point]:
    for loop in plan.pick(["kalman"], ["kalman"], [*PROBLEMS, *REPORTS, "dynamax"]):
        is_early = plan.gpu and loop in ("kalman", *REPORTS)
        for of in _passes(loop, plan):
            params = {"loop": loop, "n": steps(loop, plan), "size": SIZE, "of": of}
            params["variants"] = _variants(loop, of, plan)
            yield Point(params, Priority.ONE_KERNEL if is_early else Priority.FUSE)
    for of in PASSES if plan.full else ():  # It chooses its own steps, and has no `unroll`.
        variants = [LAX_SCAN, _fusing.fused_for(plan.gpu)]
        yield Point({"loop": "Diffrax", "n": 1, "size": 3, "of": of, "variants": variants})


def work(plan: Plan, loop: str, n: int, size: int, of: str, variants: list[Variant]) -> Timings:
    ours = [variant for variant in variants if variant not in RIVALS]
    entries = _fusing.entries(_fusing.problem(loop, n, size), ours, of)
    for rival in (variant for variant in variants if variant in RIVALS):
        function = partial(statsmodels_loss, settles=RIVALS[rival])
        entries[rival] = replace(entries[LAX_SCAN], function=function)
    return Timings(entries)
