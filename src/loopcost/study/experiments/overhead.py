"""From a Python loop to Equinox's scan, in steps that each change one thing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments._scans import (
    EQUINOX,
    GPU_PART,
    PYTHON,
    STOCK,
    scans,
    transformer_size,
    workload,
)
from loopcost.study.plan import Plan, Point, Priority

LADDER = {
    PYTHON: "",
    Variant("Python loop", barrier=1): "lost fusion",
    Variant("Python loop", barrier=1, checkpoint=1): "recomputing each step",
    STOCK: "a static loop",
    Variant("Equinox", checkpoints="all"): "Equinox's loop control",
    EQUINOX: "fewer checkpoints",
}
"""Each variant, and what it adds to the one before."""


def points(plan: Plan) -> Iterator[Point]:
    for n in plan.pick((), (3,), (3,) if plan.gpu else (3, 12)):
        size = transformer_size(plan, cpu_batch=4)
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


def measure(bench: Bench, variants: list[Variant], part: int = 0, **size: Any) -> list[Record]:
    # The steps between variants are small, so they get more rounds than elsewhere.
    bench = replace(bench, effort=replace(bench.effort, min_rounds=2 * bench.effort.min_rounds))
    return bench.compare(scans(workload(**size), variants, AgreesWithFirst(size.get("dtype"))))
