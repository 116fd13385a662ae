"""The halting transformer's gradient, against the steps that it takes and against unroll."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings, _stopping
from loopcost.study.experiments._stopping import RIVALS, SHARES, ours
from loopcost.study.experiments._transformers import depths, one_block_size
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import EQUINOX_WHILE

BOUND = 100


def size_of(plan: Plan) -> dict[str, Any]:
    """The model's sizes.

    On a CPU they are smaller than the thread's, since it takes up to 100 steps.
    """
    size = one_block_size(plan, cpu_batch=4)
    if not plan.gpu and plan.profile != "smoke":
        size |= {"width": plan.width or 64, "length": plan.length or 32}
    return {"loop": "halting transformer", **size}


def points(plan: Plan) -> Iterator[Point]:
    is_smoke = plan.profile == "smoke"
    for bound in depths(plan, [8 if is_smoke else BOUND]):
        factors = [min(k, bound) for k in plan.unrolls or plan.pick((2,), (2,), (2, 4))]
        for share in plan.pick((0.25, 1.0), SHARES, SHARES):
            rivals = RIVALS if plan.full else [EQUINOX_WHILE]
            params = {**size_of(plan), "n": bound, "share": share, "devices": plan.devices}
            params["variants"] = [*rivals, *ours(factors if plan.full or share == 1 else ())]
            yield Point(params, Priority.HALTING, side_by_side=True)


def work(plan: Plan, variants: list[Variant], **size: Any) -> Timings:
    return _stopping.timings(variants, **size)
