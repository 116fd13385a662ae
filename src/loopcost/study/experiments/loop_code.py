"""Small loops, compiled: what hoisting saves, and what unrolling repeats."""

from collections.abc import Iterator
from functools import partial

import jax

from loopcost.codegen.cards import CARDS
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, _compiled
from loopcost.study.experiments._scans import workload
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.catalogue import (
    CHECKPOINTED_SCAN,
    LAX_SCAN,
    LOOPCOST_SCAN,
    having,
    strategy,
    unrolled,
)


def points(plan: Plan) -> Iterator[Point]:
    hoisted = having(LOOPCOST_SCAN, hoist=True)
    stencil = [unrolled(v, k) for v in (LAX_SCAN, LOOPCOST_SCAN) for k in (1, 4, 8)]
    wanted = [
        (
            "H100",
            "GRU",
            500,
            [LAX_SCAN, CHECKPOINTED_SCAN, LOOPCOST_SCAN, hoisted, unrolled(hoisted, 4)],
        ),
        ("H100", "wave", 256, stencil),
        ("CPU", "wave", 256, stencil),
    ]
    for card, loop, n, variants in wanted if plan.full else ():
        params = {"card": card, "loop": loop, "n": n, "variants": variants}
        yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def work(plan: Plan, card: str, loop: str, n: int, variants: list[Variant]) -> Jobs:
    make_step, args = workload(loop, n)

    def run(variant: Variant) -> Record:
        step = make_step(strategy(variant))
        if card != "CPU":
            found = explain_for_a_card(step, *args, card=card)
            return _compiled.record(found, hlo_lines=found.hlo.count("\n"))
        # A CPU's HLO is counted in the same way, and the card only prices what is not kept here.
        hlo = jax.jit(step).lower(*args).compile().as_text() or ""
        flops = Explanation(CARDS["H100"], hlo, 0, 0, 0, 0).flops
        return Record("", facts={"flops": flops, "hlo_lines": hlo.count("\n")})

    jobs = {v: Job(partial(run, v), make_step(strategy(v)), args) for v in variants}
    return Jobs(jobs, "compiled")
