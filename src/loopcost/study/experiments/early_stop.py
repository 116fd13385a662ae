"""`loopcost.while_loop` against its rivals, on an adaptive solver and a fixed-point iteration."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings, _stopping
from loopcost.study.experiments._stopping import RIVALS, SHARES, ours
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import UNDER_COND

BOUNDS = {"adaptive ODE": 10_000, "fixed point": 2000}


def points(plan: Plan) -> Iterator[Point]:
    variants = [*RIVALS, UNDER_COND, *ours(plan.unrolls or (2, 4, 8))]
    for loop, bound in BOUNDS.items() if plan.full else ():
        for share in SHARES:
            params = {"loop": loop, "n": bound, "share": share, "variants": variants}
            yield Point(params, Priority.MAIN, side_by_side=True)


def work(plan: Plan, variants: list[Variant], **size: Any) -> Timings:
    return _stopping.timings(variants, **size)
