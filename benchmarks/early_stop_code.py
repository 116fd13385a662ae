"""How often the gradient of a loop that stops early waits for the host, compiled for an H100.

A compiler cannot know such a loop's trips, so they are counted by running the program on the CPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
from jax import lax
from jax.extend import core

from loopcost._jax import jaxprs, kinds
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import Rewrite
from loopcost._jax.traced import TracedWhile
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, _compiled, _stopping
from loopcost.study.experiments._stopping import SHARES, ours
from loopcost.study.experiments.early_stop import BOUNDS
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.catalogue import EQUINOX_WHILE, strategy


def points(plan: Plan) -> Iterator[Point]:
    for loop, bound in BOUNDS.items() if plan.full else ():
        for share in SHARES:
            params = {"card": "H100", "loop": loop, "n": bound, "share": share}
            params["variants"] = [EQUINOX_WHILE, *ours([8])]
            yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


@dataclass
class _Tally:
    entered: int = 0
    trips: int = 0

    def note(self, what: str) -> None:
        jax.debug.callback(lambda: setattr(self, what, getattr(self, what) + 1))


@dataclass(frozen=True)
class _Counting(Rewrite):
    tallies: list[_Tally] = field(default_factory=list)
    """A tally for each while loop, an outer one before those inside it."""

    drops_custom_jvps = True

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return kinds.is_while(eqn)

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        self.tallies.append(tally := _Tally())
        tally.note("entered")
        cond, body, init = TracedWhile.of(eqn).as_functions(args, self)

        def step(carry: Leaves) -> Leaves:
            tally.note("trips")
            return body(carry)

        return lax.while_loop(cond, step, init)


def mean_trips(step: Callable[..., object], args: tuple[object, ...]) -> list[float]:
    counting, traced = _Counting(), jax.make_jaxpr(step)(*args)
    jax.block_until_ready(
        jax.jit(lambda: jaxprs.evaluate(traced, jax.tree.leaves(args), counting))()
    )
    jax.effects_barrier()
    return [tally.trips / max(tally.entered, 1) for tally in counting.tallies]


@cache
def _compiled_once(card: str, loop: str, n: int, variant: Variant) -> Explanation:
    """One compile serves every share of the bound, since that changes only the loop's arguments."""
    make_step, args = _stopping.workload(loop, n, share=1)
    return explain_for_a_card(make_step(strategy(variant)), *args, card=card)


def work(plan: Plan, card: str, loop: str, n: int, share: float, variants: list[Variant]) -> Jobs:
    make_step, args = _stopping.workload(loop, n, share)
    steps = {variant: make_step(strategy(variant)) for variant in variants}

    def run(variant: Variant) -> Record:
        found = _compiled_once(card, loop, n, variant)
        unknown = [part.name for part in found.parts if part.kind == "loop" and part.trips is None]
        trips: Any = dict(zip(unknown, mean_trips(steps[variant], args), strict=True))
        return _compiled.record(replace(found, trips=trips))

    jobs = {variant: Job(partial(run, variant), step, args) for variant, step in steps.items()}
    return Jobs(jobs, "compiled")
