"""The transformer's training step at a GPU's size, compiled for an A100 and an H100."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.codegen.explain import explain
from loopcost.measure.bench import Bench, Job
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import _compiled
from loopcost.study.experiments._scans import (
    DEFAULT,
    EQUINOX,
    PLAIN,
    PYTHON,
    STOCK,
    depths,
    transformer_size,
    unrolled,
)
from loopcost.study.experiments.transformer import LOOPS, STRATEGIES, against_unroll
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads import transformer
from loopcost.workloads.strategies import evaluations, strategy


def _variants(plan: Plan, n: int, lengths: list[int]) -> list[Variant]:
    variants = list(LOOPS)
    if n <= 12:
        variants.append(PYTHON)
    if n == lengths[0]:
        variants = list(STRATEGIES)
    if n == lengths[0] and plan.full:
        merged = Variant(STOCK.family, prevent_cse=False)
        variants += [unrolled(v, min(n, 3)) for v in (STOCK, merged, DEFAULT)]
    if n == max(plan.sizes or [12]):
        families = [PLAIN, EQUINOX, STOCK] if plan.full else [PLAIN]
        variants += against_unroll(families, plan.unrolls or (2, 4), n)
    return list(dict.fromkeys(variants))


def points(plan: Plan) -> Iterator[Point]:
    def point(card: str, n: int, variants: list[Variant], **other: object) -> Point:
        size = transformer_size(Plan.for_card(replace(plan, devices=1), card), cpu_batch=1)
        params = {"card": card, "n": n, **size, **other, "variants": variants}
        return Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)

    lengths = depths(plan, plan.pick((), (3,), (3, 12, 48)))
    if plan.full or (plan.resized and plan.profile == "quick"):
        yield from (point("H100", n, _variants(plan, n, lengths)) for n in lengths)
    if plan.full:
        yield point("A100", lengths[0], STRATEGIES)
    if plan.full and not plan.resized:
        # The thread names no size. These go from narrow to wide, with a batch that fills the card.
        for width, length, batch in ((256, 512, 128), (1024, 512, 128), (4096, 128, 64)):
            size = {"width": width, "length": length, "batch": batch}
            yield point("H100", 3, [PLAIN, EQUINOX], sweep="sizes", **size)


def measure(
    bench: Bench, card: str, variants: list[Variant], sweep: str = "", **size: Any
) -> list[Record]:
    shape = transformer.Shape(**size)
    loop = transformer.training(shape)

    def work(variant: Variant) -> Record:
        found = explain(loop.make_step(strategy(variant)), *loop.args, card=card)
        unknown = [part for part in found.parts if part.trips is None]
        if sum(part.kind == "loop" for part in unknown) == 1:
            # Equinox's backward loop takes a step on each trip, and reverses one on some.
            inner = int(variant.options.get("inner", 1))
            counts = {"loop": (evaluations(strategy(variant), shape.n) - shape.n) // inner}
            counts["branch"] = shape.n // inner
            found = found.with_trips({part.name: counts[part.kind] for part in unknown})
        return _compiled.record(found)

    jobs = {v: Job(loop.make_step(strategy(v)), loop.args, partial(work, v)) for v in variants}
    return bench.attempt_all(jobs, "compiled")
