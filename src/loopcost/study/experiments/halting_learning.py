"""A small halting transformer, trained from one start under each loop."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from loopcost.measure.bench import Bench, Job
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments._stopping import EQUINOX, OURS, RIVALS, ours
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import halting, stopping, transformer

SHAPE = transformer.Shape(n=8, width=32, length=16, batch=32)
SCORED = 20
"""The last batches, over which the steps taken are averaged."""


def points(plan: Plan) -> Iterator[Point]:
    if plan.profile != "smoke":
        variants = [*RIVALS, *ours([2])] if plan.full else [EQUINOX, OURS]
        yield Point({"steps": 300, "variants": variants}, Priority.MAIN, side_by_side=True)


def measure(bench: Bench, steps: int, variants: list[Variant]) -> list[Record]:
    loop = halting.training(SHAPE)

    def train(variant: Variant) -> Record:
        step = jax.jit(loop.make_step(stopping.strategy(variant)))
        (weights, state, *_), losses, taken, is_symbol = loop.args, [], [], []
        for seed in range(steps):
            tokens, answers = halting.chasing_task(SHAPE, seed)
            weights, state, loss, pondered = step(weights, state, tokens, answers)
            losses.append(float(loss))
            taken.append(pondered)
            is_symbol.append(tokens == answers)
        last, easy = np.array(taken[-SCORED:]), np.array(is_symbol[-SCORED:])
        means = {
            "steps_if_easy": float(last[easy].mean()),
            "steps_if_hard": float(last[~easy].mean()),
        }
        return Record("", facts={"losses": losses, **means})

    return bench.attempt_all(
        {
            v: Job(loop.make_step(stopping.strategy(v)), loop.args, partial(train, v))
            for v in variants
        }
    )
