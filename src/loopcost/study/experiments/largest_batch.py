"""The largest batch that each strategy can train in one memory budget, and its speed there."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, Staged, Timings
from loopcost.study.experiments._scans import temp_bytes
from loopcost.study.experiments._transformers import (
    SCRIPT_N,
    THREAD_N,
    layered_size,
    layers_of,
    one_block_size,
    training,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import transformer
from loopcost.workloads.catalogue import (
    CHECKPOINTED_SCAN,
    EQUINOX,
    LAX_SCAN,
    LOOPCOST_SCAN,
    PYTHON,
    PYTHON_AND_LAYER,
    WITH_SCAN,
    step_of,
)
from loopcost.workloads.shapes import Shape

FULL_ENOUGH = 0.95
"""The share of the budget at which the search ends, with no build to show that more won't fit."""


def points(plan: Plan) -> Iterator[Point]:
    if plan.profile == "smoke":
        return
    if layers_of(plan) == 1:
        n, size, budget = THREAD_N, one_block_size(plan, cpu_batch=8), 48 << 20
        variants = [LAX_SCAN, EQUINOX, CHECKPOINTED_SCAN, LOOPCOST_SCAN, PYTHON]
    else:
        n, size, budget = SCRIPT_N, layered_size(plan), 512 << 20
        variants = [LAX_SCAN, EQUINOX, PYTHON, CHECKPOINTED_SCAN, PYTHON_AND_LAYER, WITH_SCAN]
    budget = (plan.device_bytes or 0) // 4 if plan.gpu else budget
    params = {"n": n, **size, "budget_bytes": budget, "variants": variants}
    point = Point(params, Priority.LARGEST_BATCH if plan.gpu else Priority.MAIN, side_by_side=True)
    # On a card each batch that is tried takes a long build, so each strategy is stored by itself.
    yield from point.in_parts(1 if plan.gpu else None)


def largest(bytes_for: Callable[[int], int], budget: int, guess: int) -> int:
    """A batch that nearly fills `budget`, or else the largest within it, in few compiles.

    Memory is nearly linear in the batch, so each guess is on the line through the last two.
    """
    fits, too_big, last = 0, math.inf, (0, 0)
    while too_big > fits + 1:
        size = bytes_for(guess)
        if FULL_ENOUGH * budget <= size <= budget:
            return guess
        fits, too_big = (guess, too_big) if size <= budget else (fits, guess)
        slope, last = (size - last[1]) / (guess - last[0]), (guess, size)
        on_the_line = guess + (budget - size) / slope if slope > 0 else 2 * guess
        guess = int(min(max(on_the_line, fits + 1), too_big - 1))
    if not fits:
        raise MemoryError(f"one sequence needs more than {budget:,} bytes")
    return fits


def work(
    plan: Plan, budget_bytes: int, variants: list[Variant], part: int = 0, **size: Any
) -> Staged:
    shape = Shape(**size)
    loop = training(replace(shape, batch=1))
    check = AgreesWithFirst(shape.dtype, view=transformer.loss_and_gradient)

    def arguments(batch: int) -> tuple[object, ...]:
        """One sequence, repeated, so that every batch has the same gradient to be checked by."""
        return *loop.args[:2], loop.args[2].repeat(batch, axis=0)

    def search(variant: Variant) -> Record:
        def bytes_for(batch: int) -> int:
            return temp_bytes(step_of(loop, variant), arguments(batch))

        return Record("", facts={"batch": largest(bytes_for, budget_bytes, shape.batch)})

    def timings(found: Mapping[str, Record]) -> Timings:
        batches = {variant: found[str(variant)].facts.get("batch") for variant in variants}
        return Timings(
            {
                variant: Entry(step_of(loop, variant), arguments(batch), check, {"batch": batch})
                for variant, batch in batches.items()
                if batch
            }
        )

    return Staged(Jobs({variant: Job(partial(search, variant)) for variant in variants}), timings)
