"""The process that owns the device and measures points, one at a time."""

import os
import random
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from loopcost.measure import builds, machine
from loopcost.measure.attempts import Attempts
from loopcost.measure.records import SEVERAL, WHOLE_POINT, Record, describe_error
from loopcost.measure.store import Identity
from loopcost.study.experiments import Work
from loopcost.study.plan import SEED, Plan
from loopcost.study.running import execution, isolation
from loopcost.study.running.execution import Execution, Started
from loopcost.study.running.messages import (
    Building,
    Describe,
    Description,
    Measure,
    Measured,
    Reply,
    Request,
    Retrace,
    Traced,
)
from loopcost.study.running.schedule import Task, is_the_readers

_CUDA_ERROR = re.compile(
    r"CUDA_ERROR_(?!OUT_OF_MEMORY)|CUDA error|cudaError|CU(BLAS|DNN)_STATUS_EXEC"
)


def _die_if_spoilt(error: Exception) -> None:
    """Exit after a CUDA error, since every later call would fail too.

    The parent starts another worker.
    """
    if found := _CUDA_ERROR.search(text := " ".join(str(error).split())):
        print(text[max(found.start() - 100, 0) :][:300], file=sys.stderr, flush=True)
        os._exit(1)


def _describe() -> Description:
    machine.cuda_plugin()
    # The first build in a process pays for imports and start-up, so let it be no variant's.
    jax.jit(jax.grad(lambda w: jax.lax.scan(lambda h, _: (jnp.sin(h), h), w, length=4)[0]))(1.0)
    return Description(machine.describe(), machine.unused_card())


def _retrace(request: Retrace) -> Traced:
    stored = {record.variant: record for record in request.stored}
    task, plan = request.task, request.plan
    try:
        return execution.retraced(task.work(plan), stored, is_the_readers(task.file, plan))
    except Exception as error:
        return Traced({}, error=describe_error(error))


@dataclass
class _Worker:
    prepared: dict[Identity, tuple[Work | Exception, Started]] = field(default_factory=dict)
    """The points whose builds were started before their turn. An error waits for its turn too."""

    def handle(self, request: Request, reply: Callable[[Reply], None]) -> None:
        match request:
            case Describe():
                reply(_describe())
            case Retrace():
                reply(_retrace(request))
            case Measure():
                records = self._measure(request, lambda label: reply(Building(label)))
                reply(Measured(records, machine.conditions()))

    def _measure(self, request: Measure, announce: Callable[[str | None], None]) -> list[Record]:
        task, fatal = request.task, {record.variant: record for record in request.fatal}
        attempts = Attempts(announce, fatal, _die_if_spoilt)
        pool = builds.of_this_process() if request.side_by_side else None
        rng, is_readers = random.Random(f"{SEED} {task}"), is_the_readers(task.file, request.plan)
        executing = Execution(request.effort, rng, attempts, pool, is_readers)
        if task.identity not in self.prepared:
            # A point with few variants would leave most of a GPU host's cores idle.
            idle = (pool.width if pool else 0) - self._prepare(task, request.plan, executing)
            for coming in request.coming:
                if idle > 0 and coming.identity not in self.prepared:
                    announce(SEVERAL)
                    idle -= max(self._prepare(coming, request.plan, executing), 1)
        work, started = self.prepared.pop(task.identity)
        try:
            if isinstance(work, Exception):
                raise work
            return executing.records(work, started)
        except Exception as error:
            return [attempts.failed(Record(WHOLE_POINT), error)]
        finally:
            if pool:
                pool.finish()

    def _prepare(self, task: Task, plan: Plan, executing: Execution) -> int:
        """Make the point's value and start its builds. Returns how many there are."""
        try:
            work = task.work(plan)
        except Exception as error:
            _die_if_spoilt(error)
            self.prepared[task.identity] = error, {}
            return 0
        started = executing.start(work)
        self.prepared[task.identity] = work, started
        return len(started)


def main(replies: int) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", DeprecationWarning)
    isolation.serve(_Worker().handle, replies)
