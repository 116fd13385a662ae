"""The parent's side of a worker that may crash or hang."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from loopcost.measure import machine
from loopcost.measure.records import SEVERAL, WHOLE_POINT, Record, Status
from loopcost.study import user_file
from loopcost.study.parameters import Parameters
from loopcost.study.running import environment, worker
from loopcost.study.running.isolation import Child, CrashError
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

IDLE_LIMIT_S = 120
"""A worker that uses neither the CPU nor the card for this long has hung."""
BUSY_LIMIT_S = 1800
"""A worker that says nothing for this long, however busy, may be in a loop with no end."""
LOOK_EVERY_S = 2
IDLE_SHARE = 0.05
"""A worker that uses less than this share of one core is only waiting."""


class OutOfBudgetError(Exception):
    pass


def _status(error: Exception) -> Status:
    if isinstance(error, TimeoutError):
        return "timed out"
    return "unsupported" if "flag" in str(error).lower() else "crashed"


class Supervisor:
    """Keeps one worker, and replaces it when it dies or a point needs a fresh one."""

    def __init__(
        self,
        parameters: Parameters,
        log: Path | None = None,
        deadline: float = math.inf,
        own_experiments: Sequence[Path] = (),
    ) -> None:
        self.parameters, self.log, self.deadline = parameters, log, deadline
        self.own_experiments = own_experiments
        self.child: Child[Request, Reply] | None = None
        self.serving: tuple[Mapping[str, str], int] | None = None
        self.description: Description | None = None
        self.built = 0
        """The variants that the point in hand has got through."""

    def describe(self) -> Description:
        try:
            self._start({}, 0)
        except OutOfBudgetError:
            raise ValueError("the budget ended before JAX had started") from None
        except (CrashError, TimeoutError) as error:
            problem = "JAX did not start"
            if "backend" in str(error).lower() or "AssertionError" in str(error):
                problem = f"device {self.parameters.device!r} was asked for, but JAX found none"
            elif self.parameters.files:
                problem = f"the {next(iter(self.parameters.files))}'s file could not be loaded"
            raise ValueError(f"{problem} ({error})") from None
        assert self.description
        found = self.description.machine
        # With no card in sight, JAX passes over "cuda" and goes on to the CPU.
        if self.parameters.device == "gpu" and found["platform"] != "gpu":
            raise ValueError("device 'gpu' was asked for, but JAX found none")
        if self.parameters.devices > found["devices"]:
            raise ValueError(f"devices={self.parameters.devices}, but JAX has {found['devices']}")
        return self.description

    def _start(self, env: Mapping[str, str], repeat: int) -> Child[Request, Reply]:
        if self.child and self.serving == (env, repeat):
            return self.child
        self.close()
        variables = environment.of_worker(self.parameters.device, env, os.environ)
        first = user_file.importing(self.parameters.files.values(), self.own_experiments)
        self.child, self.serving = Child(worker.__name__, variables, self.log, first), (env, repeat)
        self.child.send(Describe())
        description = self._receive(self.child)
        assert isinstance(description, Description)
        self.description = description
        return self.child

    def close(self) -> None:
        if self.child:
            self.child.stop()
        self.child = None

    def _receive(self, child: Child[Request, Reply]) -> Reply:
        start = last_busy = time.monotonic()
        used_s = child.cpu_seconds()
        while not (reply := child.receive(min(LOOK_EVERY_S, self.deadline - time.monotonic()))):
            now, used_before_s, used_s = time.monotonic(), used_s, child.cpu_seconds()
            if now >= self.deadline:
                raise OutOfBudgetError
            if used_s - used_before_s > IDLE_SHARE * LOOK_EVERY_S or machine.card_is_busy():
                last_busy = now
            if now - last_busy > IDLE_LIMIT_S:
                raise TimeoutError(f"idle for {IDLE_LIMIT_S} s")
            if now - start > BUSY_LIMIT_S:
                raise TimeoutError(f"not done within {BUSY_LIMIT_S} s")
        return reply

    def retrace(self, request: Retrace) -> Traced:
        env = request.task.point.env
        try:
            # Of a point's environment, tracing needs only its devices. So most share one worker.
            devices = {name: value for name, value in env.items() if name == "JAX_NUM_CPU_DEVICES"}
            child = self._start(devices, 0)
            child.send(request)
            traced = self._receive(child)
        except (CrashError, TimeoutError) as error:
            self.close()
            return Traced({}, error=str(error))
        assert isinstance(traced, Traced)
        return traced

    def measure(self, request: Measure) -> Measured:
        """Measure a point.

        A variant that kills the worker is recorded, and left out of the next try.
        """
        point = request.task.point
        while True:
            building, self.built = None, 0
            try:
                child = self._start(point.env, point.repeat)
                child.send(request)
                while isinstance(reply := self._receive(child), Building):
                    building = reply.label
                    self.built += building is None
                assert isinstance(reply, Measured)
                return reply
            except (CrashError, TimeoutError) as error:
                self.close()
                # One at a time, a fault can be blamed on one variant, and memory goes further.
                request = replace(request, side_by_side=False)
                if building == SEVERAL:
                    continue
                fault = Record(building or WHOLE_POINT, status=_status(error), detail=str(error))
                request = replace(request, fatal=[*request.fatal, fault])
                if not building:
                    return Measured(list(request.fatal), {})
