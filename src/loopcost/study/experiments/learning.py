"""A small Universal Transformer, trained from one start under each strategy."""

from collections.abc import Iterator
from functools import partial

import jax

from loopcost.measure.bench import Bench, Job
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments.transformer import STRATEGIES, THREAD_STRATEGIES
from loopcost.study.plan import Plan, Point
from loopcost.workloads import transformer
from loopcost.workloads.strategies import strategy

SHAPE = transformer.Shape(n=3, width=32, length=16, batch=32)


def points(plan: Plan) -> Iterator[Point]:
    if plan.profile != "smoke":
        variants = STRATEGIES if plan.full else THREAD_STRATEGIES
        yield Point({"steps": 150, "variants": variants}, side_by_side=True)


def measure(bench: Bench, steps: int, variants: list[Variant]) -> list[Record]:
    loop = transformer.training(SHAPE)

    def train(variant: Variant) -> Record:
        step = jax.jit(loop.make_step(strategy(variant)))
        (weights, state, _), losses = loop.args, []
        for seed in range(steps):
            weights, state, loss = step(weights, state, transformer.counting_task(SHAPE, seed))
            losses.append(float(loss))
        return Record("", facts={"losses": losses})

    return bench.attempt_all(
        {v: Job(loop.make_step(strategy(v)), loop.args, partial(train, v)) for v in variants}
    )
