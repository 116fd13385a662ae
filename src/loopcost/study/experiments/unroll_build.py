"""The time to trace and compile the gradient of a checkpointed scan, against unroll."""

from collections.abc import Iterator

from loopcost.study.experiments import BuildTimes
from loopcost.study.experiments._scans import scans, workload
from loopcost.study.experiments._transformers import one_block_size
from loopcost.study.plan import Plan, Point
from loopcost.workloads.catalogue import CHECKPOINTED_SCAN, unrolled

LIGHT_LOOPS = ("scalar_map", "RNN of 32", "GRU")
LIGHT_UNROLLS, HEAVY_UNROLLS = (2, 4, 8, 16, 32, 64), (2, 4, 8)
ROUNDS = 3


def points(plan: Plan) -> Iterator[Point]:
    for loop in (*LIGHT_LOOPS, "transformer") if plan.full else ():
        is_light = loop in LIGHT_LOOPS
        size = {} if is_light else dict(one_block_size(plan, cpu_batch=4))
        usual = LIGHT_UNROLLS if is_light else HEAVY_UNROLLS
        unrolls = [k for k in plan.unrolls or usual if k > 1]
        # Twice the largest, so that a loop is always left. Its length does not change its build.
        yield Point({"loop": loop, **size, "n": 2 * max(unrolls, default=1), "unrolls": unrolls})


def work(plan: Plan, loop: str, n: int, unrolls: list[int], **size: int | str) -> BuildTimes:
    variants = [unrolled(CHECKPOINTED_SCAN, k) for k in (1, *unrolls)]
    return BuildTimes(scans(workload(loop, n, **size), variants), ROUNDS)
