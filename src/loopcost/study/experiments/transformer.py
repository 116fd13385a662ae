"""Whole training steps of the Universal Transformer, against depth and against unroll."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments._scans import (
    DEFAULT,
    EQUINOX,
    GPU_PART,
    PLAIN,
    PYTHON,
    STOCK,
    depths,
    scans,
    transformer_size,
    unrolled,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import transformer

LOOPS = [PLAIN, EQUINOX, STOCK, DEFAULT]
THREAD_STRATEGIES = [PLAIN, unrolled(PLAIN, 2), EQUINOX, PYTHON]
STRATEGIES = [*THREAD_STRATEGIES, STOCK, DEFAULT]


def against_unroll(families: list[Variant], factors: tuple[int, ...], n: int) -> list[Variant]:
    return [unrolled(v, k) for v in families for k in sorted({1, *(min(k, n) for k in factors)})]


def points(plan: Plan) -> Iterator[Point]:
    size = transformer_size(plan, cpu_batch=4) | {"devices": plan.devices}

    def point(
        sweep: str, n: int, variants: list[Variant], priority: Priority, repeat: int = 0
    ) -> Point:
        params = {"sweep": sweep, "n": n, **size, "variants": list(dict.fromkeys(variants))}
        return Point(params, priority, repeat, side_by_side=True)

    if plan.profile == "smoke":
        lengths = depths(plan, (2, 3))
        yield point(
            "unroll",
            max(lengths),
            against_unroll([PLAIN], plan.unrolls or (2,), max(lengths)),
            Priority.HEADLINE,
        )
        yield from (point("depth", n, [PLAIN, STOCK], Priority.HEADLINE) for n in lengths)
    elif plan.gpu:
        # Each build takes about 20 s, so the shallowest depth serves both curves.
        first, *deeper = depths(plan, (3, 48))
        more = against_unroll([PLAIN], plan.unrolls or (2,), first)
        more += against_unroll([STOCK], plan.unrolls or (first,), first)
        yield point("depth and unroll", first, STRATEGIES + more, Priority.HEADLINE)
        yield from (point("depth", n, LOOPS, Priority.HEADLINE) for n in deeper)
        if not plan.sizes:
            yield from point("depth", 12, STRATEGIES, Priority.MAIN).in_parts(GPU_PART)
            yield from point(
                "unroll", 12, against_unroll(LOOPS, plan.unrolls or (4,), 12), Priority.MAIN
            ).in_parts(GPU_PART)
            yield point("written out", 48, [PLAIN, PYTHON], Priority.REST)
    else:
        lengths = depths(plan, plan.pick((), (3, 12), (3, 12, 48)))
        n = max(plan.sizes or [12])
        families = LOOPS if plan.full else [PLAIN, STOCK, DEFAULT]
        yield point(
            "unroll",
            n,
            against_unroll(families, plan.unrolls or plan.pick((), (4,), (2, 4, n)), n),
            Priority.HEADLINE,
        )
        yield from (point("depth", n, STRATEGIES, Priority.HEADLINE) for n in lengths)
        for repeat in (1, 2) if plan.full else ():
            yield point("depth", lengths[0], STRATEGIES, Priority.REST, repeat)


def measure(
    bench: Bench, sweep: str, devices: int, variants: list[Variant], part: int = 0, **size: Any
) -> list[Record]:
    shape = transformer.Shape(**size)
    mesh = transformer.data_parallel(devices) if devices > 1 else None
    check = AgreesWithFirst(shape.dtype, view=transformer.loss_and_gradient)
    return bench.compare(scans(transformer.training(shape, mesh), variants, check))
