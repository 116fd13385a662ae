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


def points(plan: Plan) -> Iterator[Point]:
    cards = ["H100", "A100"] if plan.full else ["H100"] * (plan.resized and plan.profile == "quick")
    lengths = depths(plan, plan.pick((), (3,), (3, 12, 48)))
    for card in cards:
        size = transformer_size(Plan.for_card(replace(plan, devices=1), card), cpu_batch=1)
        for n in lengths:
            variants = STRATEGIES if n == lengths[0] else LOOPS + [PYTHON] * (n <= 12)
            if n == lengths[0] and card == "H100" and plan.full:
                merged = Variant(STOCK.family, prevent_cse=False)
                variants = variants + [unrolled(v, min(n, 3)) for v in (STOCK, merged, DEFAULT)]
            if n == max(plan.sizes or [12]):
                variants = variants + against_unroll(
                    LOOPS if plan.full else [PLAIN], plan.unrolls or (2, 4), n
                )
            params = {"card": card, "n": n, **size, "variants": list(dict.fromkeys(variants))}
            yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def measure(bench: Bench, card: str, variants: list[Variant], **size: Any) -> list[Record]:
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
