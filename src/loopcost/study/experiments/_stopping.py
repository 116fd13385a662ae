"""What the experiments on loops that stop early have in common."""

from collections.abc import Iterable, Mapping
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings
from loopcost.study.experiments._scans import TO_CHOOSE_AND_SCORE
from loopcost.workloads import halting, stopping, transformer
from loopcost.workloads.catalogue import (
    EQUINOX_BOUNDED,
    EQUINOX_WHILE,
    UNDER_COND,
    WHILE,
    having,
    strategy,
    unrolled,
)
from loopcost.workloads.loop import Loop

RIVALS = [EQUINOX_WHILE, EQUINOX_BOUNDED, having(UNDER_COND, checkpoint=1)]
SHARES = (0.01, 0.1, 1.0)
"""The shares of its bound that a loop is made to take, roughly."""


def ours(factors: Iterable[int]) -> list[Variant]:
    return [unrolled(WHILE, k) for k in sorted({1, *factors})]


def workload(loop: str, n: int, share: float, devices: int = 1, **size: Any) -> Loop:
    """A while loop whose step returns ((loss, steps taken), gradient).

    `share` only sets its arguments.
    """
    if loop == "halting transformer":
        mesh = transformer.data_parallel(devices) if devices > 1 else None
        return halting.gradient(transformer.Shape(n, **size), share, mesh)
    return {"adaptive ODE": stopping.adaptive_ode, "fixed point": stopping.fixed_point}[loop](
        n, share
    )


def timings(variants: list[Variant], **size: Any) -> Timings:
    def steps_taken(output: tuple) -> Mapping[str, float]:
        (_, steps), _ = output
        return {"steps": int(steps)}

    make_step, args = workload(**size)
    check = AgreesWithFirst(size.get("dtype"), facts=steps_taken)
    entries = {v: Entry(make_step(strategy(v)), args, check) for v in variants}
    return Timings(entries, more_rounds=TO_CHOOSE_AND_SCORE)
