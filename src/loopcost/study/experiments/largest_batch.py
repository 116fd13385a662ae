"""The largest batch that each strategy can train in one memory budget, and its speed there."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry, Job
from loopcost.measure.records import Record
from loopcost.measure.timing import build
from loopcost.measure.variant import Variant
from loopcost.study.experiments._scans import (
    DEFAULT,
    EQUINOX,
    PLAIN,
    PYTHON,
    STOCK,
    transformer_size,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import transformer
from loopcost.workloads.strategies import strategy


def points(plan: Plan) -> Iterator[Point]:
    budget = (plan.device_bytes or 0) // 4 if plan.gpu else 48 << 20
    params = {"n": 3, **transformer_size(plan, cpu_batch=8), "budget_bytes": budget}
    variants = [PLAIN, EQUINOX, STOCK, DEFAULT, PYTHON]
    if plan.profile != "smoke":
        priority = Priority.LARGEST_BATCH if plan.gpu else Priority.MAIN
        yield Point(params | {"variants": variants}, priority, side_by_side=True)


def largest(temp_bytes: Callable[[int], int], budget: int, guess: int) -> int:
    """The largest batch within `budget`, to within 5%, in few compiles: memory is nearly linear."""
    fits, too_big = 0, None
    while too_big is None or too_big > max(fits + 1, fits * 1.05):
        size = temp_bytes(guess)
        fits, too_big = (guess, too_big) if size <= budget else (fits, guess)
        guess = max(int(guess * budget / size), fits + 1, int(fits * 1.05))
        guess = guess if too_big is None else min(guess, too_big - 1)
    if not fits:
        raise MemoryError(f"one sequence needs more than {budget:,} bytes")
    return fits


def measure(bench: Bench, budget_bytes: int, variants: list[Variant], **size: Any) -> list[Record]:
    shape = transformer.Shape(**size)
    loop = transformer.training(replace(shape, batch=1))

    def arguments(batch: int) -> tuple[Any, ...]:
        """One sequence, repeated, so that every batch has the same gradient to be checked by."""
        return *loop.args[:2], loop.args[2].repeat(batch, axis=0)

    def search(variant: Variant) -> Record:
        step = loop.make_step(strategy(variant))
        batch = largest(
            lambda batch: build(step, arguments(batch)).temp_bytes, budget_bytes, shape.batch
        )
        return Record("", facts={"batch": batch})

    # Only the programs that are then timed are recorded, so the searches name none.
    jobs = {v: Job(lambda: None, (), partial(search, v)) for v in variants}
    found = [replace(record, program="") for record in bench.attempt_all(jobs)]
    check = AgreesWithFirst(shape.dtype, view=transformer.loss_and_gradient)
    fitting = {
        variant: Entry(
            loop.make_step(strategy(variant)), arguments(r.facts["batch"]), check, r.facts
        )
        for variant, r in zip(variants, found, strict=True)
        if r.status == "ok"
    }
    return bench.compare(fitting) + [record for record in found if record.status != "ok"]
