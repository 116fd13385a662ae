"""Loops of 4 by 4 linear algebra under `fuse`, beside stock JAX at each unroll, and statsmodels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings, _fusing
from loopcost.study.experiments._fusing import FUSED, FUSED_AFTER, PASSES
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import PLAIN, unrolled
from loopcost.workloads.filters import PROBLEMS, SIX, orbits
from loopcost.workloads.other_packages import statsmodels_loss

SIZE = 4
RIVALS = {Variant("statsmodels"): True, Variant("statsmodels", tolerance=0): False}
"""statsmodels' variants, and whether each stops updating a covariance that has converged."""


def steps(loop: str, plan: Plan) -> int:
    """The loop's length.

    It is short where a step takes hundreds of microseconds: on a GPU, or in a batch.
    """
    return 50 if loop == "many_kalmans" or plan.gpu else plan.pick(200, 2000, 2000)


def points(plan: Plan) -> Iterator[Point]:
    gradient_only = [build.__name__ for build in (*SIX, orbits)]
    for loop in plan.pick(["kalman"], ["kalman"], [*PROBLEMS, "dynamax"]):
        for of in PASSES[1:] if loop in gradient_only else PASSES[: plan.pick(1, 2, 2)]:
            variants = [unrolled(PLAIN, k) for k in plan.pick((1,), (1,), (1, 2, 8))]
            variants += [FUSED, FUSED_AFTER] if of == "gradient" and plan.full else [FUSED]
            if (loop, of) == ("kalman", "value") and plan.full and not plan.gpu:
                variants += RIVALS
            params = {"loop": loop, "n": steps(loop, plan), "size": SIZE, "of": of}
            yield Point(params | {"variants": variants}, Priority.FUSE)
    for of in PASSES if plan.full else ():  # It chooses its own steps, and has no `unroll`.
        params = {"loop": "Diffrax", "n": 1, "size": 3, "of": of, "variants": [PLAIN, FUSED]}
        yield Point(params)


def work(plan: Plan, loop: str, n: int, size: int, of: str, variants: list[Variant]) -> Timings:
    ours = [variant for variant in variants if variant not in RIVALS]
    entries = _fusing.entries(_fusing.problem(loop, n, size), ours, of)
    for rival in (variant for variant in variants if variant in RIVALS):
        function = partial(statsmodels_loss, settles=RIVALS[rival])
        entries[rival] = replace(entries[PLAIN], function=function)
    return Timings(entries)
