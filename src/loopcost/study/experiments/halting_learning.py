"""A small halting transformer, trained from one start under each loop."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs
from loopcost.study.experiments._stopping import RIVALS, ours
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import halting, transformer
from loopcost.workloads.catalogue import EQUINOX_WHILE, WHILE, step_of

SHAPE = transformer.Shape(n=8, width=32, length=16, batch=32)
SCORED = 20
"""How many of the last batches the steps taken are averaged over."""


def points(plan: Plan) -> Iterator[Point]:
    if plan.profile != "smoke":
        variants = [*RIVALS, *ours([2])] if plan.full else [EQUINOX_WHILE, WHILE]
        yield Point({"steps": 300, "variants": variants}, Priority.MAIN, side_by_side=True)


def work(plan: Plan, steps: int, variants: list[Variant]) -> Jobs:
    loop = halting.training(SHAPE)

    def train(variant: Variant) -> Record:
        step = jax.jit(step_of(loop, variant))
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

    return Jobs({v: Job(partial(train, v), step_of(loop, v), loop.args) for v in variants})
