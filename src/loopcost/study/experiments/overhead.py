"""From a Python loop to Equinox's scan, in steps that each change one thing."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings
from loopcost.study.experiments._scans import GPU_PART, scans, workload
from loopcost.study.experiments._transformers import one_block_size
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import CHECKPOINTED_SCAN, EQUINOX, PYTHON, having

LADDER = {
    PYTHON: "",
    having(PYTHON, barrier=1): "lost fusion",
    having(PYTHON, barrier=1, checkpoint=1): "recomputing each step",
    CHECKPOINTED_SCAN: "a static loop",
    having(EQUINOX, checkpoints="all"): "Equinox's loop control",
    EQUINOX: "fewer checkpoints",
}
"""Each variant, and what it adds to the one before."""


def points(plan: Plan) -> Iterator[Point]:
    for n in plan.pick((), (3,), (3,) if plan.gpu else (3, 12)):
        size = one_block_size(plan, cpu_batch=4)
        point = Point(
            {"loop": "transformer", "n": n, **size, "variants": list(LADDER)},
            Priority.MAIN,
            side_by_side=True,
        )
        yield from point.in_parts(GPU_PART if plan.gpu else None)
    yield Point(
        {"loop": "RNN of 256", "n": plan.pick(3, 16, 64), "variants": list(LADDER)},
        side_by_side=True,
    )


def work(plan: Plan, variants: list[Variant], part: int = 0, **size: Any) -> Timings:
    entries = scans(workload(**size), variants, AgreesWithFirst(size.get("dtype")))
    return Timings(entries, more_rounds=2)  # The steps between variants are small.
