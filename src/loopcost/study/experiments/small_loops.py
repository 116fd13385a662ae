"""Six small loops under `lax.scan`, against length and against unroll."""

from collections.abc import Iterator

from loopcost.study.experiments import Timings
from loopcost.study.experiments._scans import scans, workload
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import LAX_SCAN, unrolled

LENGTHS = {
    "scalar_map": (2500, 10_000, 40_000),
    "many_leaves": (250, 1000, 4000),
    "layer_stack": (16, 64, 256),
    "noisy_walk": (500, 2000, 8000),
    "wave": (64, 256, 1024),
    "row_updates": (250, 1000, 4000),
}


def usual_length(loop: str) -> int:
    return LENGTHS[loop][1]


def points(plan: Plan) -> Iterator[Point]:
    for loop in list(LENGTHS)[: plan.pick(1, 6, 6)]:
        for n in plan.sizes or LENGTHS[loop]:
            middle = plan.sizes or n == usual_length(loop)
            unrolls = plan.unrolls or (plan.pick((2,), (4,), (2, 4, 8)) if middle else ())
            params = {"loop": loop, "n": n, "unrolls": [k for k in unrolls if k > 1]}
            yield Point(params, Priority.SMALL_LOOPS, side_by_side=True)


def work(plan: Plan, loop: str, n: int, unrolls: list[int]) -> Timings:
    return Timings(scans(workload(loop, n), [unrolled(LAX_SCAN, k) for k in (1, *unrolls)]))
