"""The process that owns the device and measures points, one at a time."""

import os
import random
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from loopcost.measure import isolation, machine
from loopcost.measure.bench import Bench
from loopcost.measure.builds import Builds
from loopcost.measure.records import WHOLE_POINT, Record, describe_error, status_of
from loopcost.measure.rehearsals import BuildingAhead, Retracing
from loopcost.measure.store import Identity
from loopcost.study import plan
from loopcost.study.plan import Plan, Task

Reply = Callable[[dict[str, object]], None]

_CUDA_ERROR = re.compile(
    r"CUDA_ERROR_(?!OUT_OF_MEMORY)|CUDA error|cudaError|CU(BLAS|DNN)_STATUS_EXEC"
)
_builds = cache(Builds)
"""One for the life of the process, since it holds what was built for the coming points."""


def _die_if_spoilt(error: Exception) -> None:
    """After a CUDA error every later call fails too, so let the parent start another worker."""
    if found := _CUDA_ERROR.search(text := " ".join(str(error).split())):
        print(text[max(found.start() - 100, 0) :][:300], file=sys.stderr, flush=True)
        os._exit(1)


def _task(identity: Identity, on: Plan) -> Task:
    return next(t for t in plan.schedule(identity[:1], on) if t.identity == tuple(identity))


def _greet() -> dict[str, object]:
    # The first build in a process pays for imports and start-up, so let it be no variant's.
    jax.jit(jax.grad(lambda w: jax.lax.scan(lambda h, _: (jnp.sin(h), h), w, length=4)[0]))(1.0)
    return {"machine": machine.describe(), "unused_card": machine.unused_card()}


def _retrace(identity: Identity, on: Plan, stored: list[Record]) -> dict[str, str]:
    bench = Retracing(plan.EFFORTS[on.profile], gpu=on.gpu, stored={r.variant: r for r in stored})
    with suppress(Exception):  # What is not traced is reported as unchecked.
        _task(identity, on).measure(bench)
    return bench.traced


def _build_ahead(bench: Bench, builds: Builds, tasks: list[Task]) -> None:
    """Start the builds of the first task, and of as many more as keep every core busy."""
    for task in tasks:
        ahead = BuildingAhead(bench.effort, announce=bench.announce, builds=builds, point=str(task))
        with suppress(Exception):  # Measuring the point meets the same error, and records it.
            task.measure(ahead)
        if len(builds.started) >= builds.width:
            return


def _measure(request: dict[str, Any], on: Plan, reply: Reply) -> list[Record]:
    task = _task(request["identity"], on)
    bench = Bench(
        plan.EFFORTS[on.profile],
        random.Random(f"{plan.SEED} {task}"),
        announce=lambda variant: reply({"building": variant}),
        fatal={record["variant"]: Record(**record) for record in request["fatal"]},
        on_error=_die_if_spoilt,
    )
    if request["side_by_side"]:
        builds = _builds()
        bench = replace(bench, builds=builds, point=str(task))
        if not builds.started:
            _build_ahead(bench, builds, [task, *(_task(i, on) for i in request["coming"])])
        bench.finish_building()
    try:
        return task.measure(bench)
    except Exception as error:
        _die_if_spoilt(error)
        return [Record(WHOLE_POINT, status=status_of(error), detail=describe_error(error))]
    finally:
        bench.discard_builds()


def _handle(request: dict[str, Any], reply: Reply) -> None:
    if not request:
        reply(_greet())
    elif "stored" in request:
        stored = [Record(**record) for record in request["stored"]]
        reply({"traced": _retrace(request["identity"], Plan(**request["plan"]), stored)})
    else:
        records = _measure(request, Plan(**request["plan"]), reply)
        reply({"records": list(map(asdict, records)), "conditions": machine.conditions()})


def main(replies: int) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", DeprecationWarning)
    isolation.serve(_handle, replies)
