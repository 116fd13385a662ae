"""A simulator that someone else wrote, as it stands and under `with_scan`."""

from collections.abc import Callable, Iterator
from functools import partial

import jax

from loopcost.loops.scan import scan
from loopcost.loops.with_scan import with_scan
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import CHECKPOINTED_SCAN, strategy
from loopcost.workloads.recurrent import random_array
from loopcost.workloads.small import simulate


def points(plan: Plan) -> Iterator[Point]:
    yield Point({"n": plan.pick(20, 100, 100)}, Priority.MAIN, side_by_side=True)


def work(plan: Plan, n: int) -> Timings:
    loss = partial(simulate, frames=n, steps=n)
    losses: dict[str, Callable[..., jax.Array]] = {
        "as written": loss,
        "jax.checkpoint on both scans": with_scan(loss, strategy(CHECKPOINTED_SCAN)),
        "with_scan": with_scan(loss),
        "with_scan, memory=200 kB": with_scan(loss, partial(scan, memory="200 kB")),
    }
    args, check = (0.5, random_array(0, 1024)), AgreesWithFirst()
    return Timings({name: Entry(jax.grad(f), args, check) for name, f in losses.items()})
