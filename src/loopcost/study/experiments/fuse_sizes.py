"""The time of a step against the size of its matrices, as written and under `fuse`."""

from collections.abc import Iterator

from loopcost.study.experiments import Timings, _fusing
from loopcost.study.experiments._fusing import CPU_STEPS, PASSES
from loopcost.study.plan import Plan, Point
from loopcost.workloads.catalogue import LAX_SCAN
from loopcost.workloads.filters import MANY_SENSORS
from loopcost.workloads.operations import OPERATIONS


def points(plan: Plan) -> Iterator[Point]:
    sizes = plan.pick((), (2, 4, 8, 16, 32), (2, 4, 8, 12, 16, 20, 32, 128))
    cases = [("kalman", size, of) for size in sizes for of in PASSES[: plan.pick(1, 1, 2)]]
    if plan.full:  # By itself and with no gradient, an operation has the least to gain.
        cases += [(name, size, "value") for name in OPERATIONS for size in (4, 8, 12, 16)]
        cases += [(MANY_SENSORS, size, "gradient") for size in (10, 12, 16, 20)]
    for loop, size, of in cases:
        times_its_compile = plan.full and "kalman" in loop
        n = 50 if plan.gpu or size > 32 else CPU_STEPS
        yield Point(
            {"loop": loop, "n": n, "size": size, "of": of}, side_by_side=not times_its_compile
        )


def work(plan: Plan, loop: str, n: int, size: int, of: str) -> Timings:
    return Timings(
        _fusing.entries(_fusing.problem(loop, n, size), [LAX_SCAN, _fusing.fused_for(plan.gpu)], of)
    )
