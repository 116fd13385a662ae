"""Flash attention, compiled for an H100 against T and unroll."""

from collections.abc import Iterator

import jax

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Jobs, _compiled
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads import attention


def points(plan: Plan) -> Iterator[Point]:
    if plan.full:
        for T, unrolls in ((1024, [1, 4]), (4096, [1, 2, 4, 8]), (16384, [1, 4])):
            params = {"card": "H100", "T": T, "unrolls": list(plan.unrolls or unrolls)}
            yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def work(plan: Plan, card: str, T: int, unrolls: list[int]) -> Jobs:
    qkv = [jax.ShapeDtypeStruct((16, T, attention.HEAD), "float16")] * 3
    jobs = {
        Variant("flash attention", unroll=k): _compiled.kernel(
            card, attention.flash_attention(k, interpret=False), *qkv
        )
        for k in unrolls
    }
    return Jobs(jobs, "compiled")
