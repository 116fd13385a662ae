"""What the experiments on loops that stop early have in common."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.workloads import halting, stopping, transformer
from loopcost.workloads.loop import Loop

EQUINOX, OURS = Variant("Equinox checkpointed"), Variant("loopcost.while_loop")
RIVALS = [EQUINOX, Variant("Equinox bounded"), Variant("scan under cond", checkpoint=1)]
SHARES = (0.01, 0.1, 1.0)
"""About how much of its bound a loop takes."""


def ours(factors: Iterable[int]) -> list[Variant]:
    return [Variant(OURS.family, unroll=k) for k in sorted({1, *factors})]


def workload(loop: str, n: int, share: float, devices: int = 1, **size: Any) -> Loop:
    """((loss, steps taken), gradient). The share only sets arguments."""
    if loop == "halting transformer":
        mesh = transformer.data_parallel(devices) if devices > 1 else None
        return halting.gradient(transformer.Shape(n, **size), share, mesh)
    return {"adaptive ODE": stopping.adaptive_ode, "fixed point": stopping.fixed_point}[loop](
        n, share
    )


def compare(bench: Bench, variants: list[Variant], **size: Any) -> list[Record]:
    # A third of the rounds choose the best unroll, and the rest score it, so there must be enough.
    bench = replace(
        bench, effort=replace(bench.effort, min_rounds=3 * bench.effort.min_rounds // 2)
    )
    (make_step, args), agrees = workload(**size), AgreesWithFirst(size.get("dtype"))

    def check(output: tuple) -> Mapping[str, float]:
        (_, steps), _ = output
        return agrees(output) | {"steps": int(steps)}

    return bench.compare({v: Entry(make_step(stopping.strategy(v)), args, check) for v in variants})
