"""`memory=`, against the memory that the compiler then assigns."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
from jax import lax

from loopcost.codegen.explain import explain
from loopcost.loops.scan import scan
from loopcost.measure.bench import Bench, Job
from loopcost.measure.records import Record
from loopcost.measure.timing import build
from loopcost.measure.variant import Variant
from loopcost.study.experiments._scans import PLAIN, workload
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.loop import Scan
from loopcost.workloads.strategies import counting

SHARES = (1.5, 0.5, 0.1, 0.03)
"""Of `lax.scan`'s memory."""


def points(plan: Plan) -> Iterator[Point]:
    loops = [{"loop": "MLP", "n": 97}, {"loop": "wave", "n": 1024}]
    deep = {
        "loop": "transformer",
        "n": 48,
        "width": 128,
        "length": 64,
        "batch": 8,
        "dtype": "float32",
    }
    for card, chosen in {"CPU": [*loops, deep], "H100": loops}.items() if plan.full else ():
        for loop in chosen:
            yield Point({"card": card, **loop}, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def measure(bench: Bench, card: str, **size: Any) -> list[Record]:
    loop = workload(**size)

    def held(scan: Scan) -> int:
        if card == "CPU":
            return build(loop.make_step(scan), loop.args).temp_bytes
        return explain(loop.make_step(scan), *loop.args, card=card).temp_bytes

    def within(limit: int) -> Record:
        limited, facts = partial(scan, memory=limit), {"limit_bytes": float(limit)}
        if card == "CPU":
            calls: list[None] = []
            jax.block_until_ready(jax.jit(loop.make_step(counting(limited, calls)))(*loop.args))
            jax.effects_barrier()
            facts["passes"] = len(calls) / size["n"]
        return Record("", temp_bytes=held(limited), facts=facts)

    def job(scan: Scan, work: Callable[[], Record]) -> Job:
        return Job(loop.make_step(scan), loop.args, work)

    (plain,) = bench.attempt_all(
        {PLAIN: job(lax.scan, lambda: Record("", temp_bytes=held(lax.scan)))}, "compiled"
    )
    limits = {share: int(share * plain.temp_bytes) for share in SHARES if plain.temp_bytes}
    jobs = {
        Variant("loopcost.scan", share=s): job(partial(scan, memory=limit), partial(within, limit))
        for s, limit in limits.items()
    }
    return [plain, *bench.attempt_all(jobs, "compiled")]
