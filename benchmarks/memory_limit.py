"""`memory=`, against the memory that the compiler then assigns."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
from jax import lax

from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.loops.scan import scan
from loopcost.measure.program import build
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs, Staged
from loopcost.study.experiments._scans import workload
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.catalogue import LAX_SCAN, LOOPCOST_SCAN, having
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


def work(plan: Plan, card: str, **size: Any) -> Staged:
    loop = workload(**size)

    def held(scan: Scan) -> int:
        if card == "CPU":
            return build(loop.make_step(scan), loop.args).temp_bytes
        return explain_for_a_card(loop.make_step(scan), *loop.args, card=card).temp_bytes

    def within(limit: int) -> Record:
        limited, facts = partial(scan, memory=limit), {"limit_bytes": float(limit)}
        if card == "CPU":
            calls: list[None] = []
            jax.block_until_ready(jax.jit(loop.make_step(counting(limited, calls)))(*loop.args))
            jax.effects_barrier()
            facts["passes"] = len(calls) / size["n"]
        return Record("", temp_bytes=held(limited), facts=facts)

    def limited(found: Mapping[str, Record]) -> Jobs:
        plain_bytes, jobs = found[str(LAX_SCAN)].temp_bytes or 0, {}
        for share in SHARES if plain_bytes else ():
            limit = int(share * plain_bytes)
            step = loop.make_step(partial(scan, memory=limit))
            jobs[having(LOOPCOST_SCAN, share=share)] = Job(partial(within, limit), step, loop.args)
        return Jobs(jobs, "compiled")

    plain = Job(lambda: Record("", temp_bytes=held(lax.scan)), loop.make_step(lax.scan), loop.args)
    return Staged(Jobs({LAX_SCAN: plain}, "compiled"), limited)
