"""A small Universal Transformer, trained from one start under each strategy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax

from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs
from loopcost.study.experiments._transformers import (
    FEW_FOR_LAYERS,
    FOR_LAYERS,
    FOR_ONE_BLOCK,
    THREAD_STRATEGIES,
    layers_of,
    training,
)
from loopcost.study.plan import Plan, Point
from loopcost.workloads import transformer
from loopcost.workloads.catalogue import step_of

SHAPE = transformer.Shape(n=3, width=32, length=16, batch=32)
"""A model of 3 recurrent steps, small enough to train in seconds."""


def points(plan: Plan) -> Iterator[Point]:
    if plan.profile == "smoke":
        return
    params: dict[str, object] = {"variants": FOR_ONE_BLOCK if plan.full else THREAD_STRATEGIES}
    if (layers := layers_of(plan)) > 1:
        params = {"layers": layers, "variants": FOR_LAYERS if plan.full else FEW_FOR_LAYERS}
    yield Point({"steps": 150, **params}, side_by_side=True)


def work(plan: Plan, steps: int, variants: list[Variant], layers: int = 1) -> Jobs:
    loop = training(replace(SHAPE, layers=layers))

    def train(variant: Variant) -> Record:
        step = jax.jit(step_of(loop, variant))
        (weights, state, _), losses = loop.args, []
        for seed in range(steps):
            weights, state, loss = step(weights, state, transformer.counting_task(SHAPE, seed))
            losses.append(float(loss))
        return Record("", facts={"losses": losses})

    return Jobs({v: Job(partial(train, v), step_of(loop, v), loop.args) for v in variants})
