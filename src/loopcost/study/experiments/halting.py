"""The halting transformer's gradient, against the steps that it takes and against unroll."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.bench import Bench
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import _stopping
from loopcost.study.experiments._scans import depths, transformer_size
from loopcost.study.experiments._stopping import EQUINOX, RIVALS, SHARES, ours
from loopcost.study.plan import Plan, Point, Priority

BOUND = 100


def size_of(plan: Plan) -> dict[str, Any]:
    """On a CPU, smaller than the thread's model, since it takes up to a hundred steps."""
    size = transformer_size(plan, cpu_batch=4)
    if not plan.gpu and plan.profile != "smoke":
        size |= {"width": plan.width or 64, "length": plan.length or 32}
    return {"loop": "halting transformer", **size}


def points(plan: Plan) -> Iterator[Point]:
    is_smoke = plan.profile == "smoke"
    for bound in depths(plan, [8 if is_smoke else BOUND]):
        factors = [min(k, bound) for k in plan.unrolls or plan.pick((2,), (2,), (2, 4))]
        for share in plan.pick((0.25, 1.0), SHARES, SHARES):
            rivals = RIVALS if plan.full else [EQUINOX]
            params = {**size_of(plan), "n": bound, "share": share, "devices": plan.devices}
            params["variants"] = [*rivals, *ours(factors if plan.full or share == 1 else ())]
            yield Point(params, Priority.HALTING, side_by_side=True)


def measure(bench: Bench, variants: list[Variant], **size: Any) -> list[Record]:
    return _stopping.compare(bench, variants, **size)
