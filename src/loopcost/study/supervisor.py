"""The parent's side of a worker that may crash or hang."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loopcost.measure.isolation import Child, CrashError
from loopcost.measure.records import SEVERAL, WHOLE_POINT, Record, Status
from loopcost.measure.store import StoredPoint
from loopcost.study import plan, user_file, worker
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan, Task

START_LIMIT_S = 120
POINT_LIMIT_S = 1800


class OutOfBudgetError(Exception):
    pass


def _status(error: Exception) -> Status:
    if isinstance(error, TimeoutError):
        return "timed out"
    return "unsupported" if "flag" in str(error).lower() else "crashed"


class Supervisor:
    """Keeps one worker, and replaces it when it dies or a point needs a fresh one."""

    def __init__(self, parameters: Parameters, log: Path, deadline: float) -> None:
        self.parameters, self.log, self.deadline = parameters, log, deadline
        self.child: Child | None = None
        self.serving: tuple[Mapping[str, str], int] | None = None
        self.greeting: dict[str, Any] = {}
        self.built = 0
        """The variants that the point in hand has got through."""

    def describe(self) -> dict[str, Any]:
        """The worker's `machine`, and any `unused_card`."""
        try:
            self._start({}, 0)
        except OutOfBudgetError:
            raise ValueError("the budget ended before JAX had started") from None
        except (CrashError, TimeoutError) as error:
            problem = "JAX did not start"
            if "backend" in str(error).lower() or "AssertionError" in str(error):
                problem = f"device {self.parameters.device!r} was asked for, but JAX found none"
            elif self.parameters.kernel:
                problem = "the kernel's file could not be loaded"
            raise ValueError(f"{problem} ({error})") from None
        found = self.greeting["machine"]["devices"]
        if self.parameters.devices > found:
            raise ValueError(f"devices={self.parameters.devices}, but JAX has {found}")
        return self.greeting

    def _start(self, env: Mapping[str, str], repeat: int) -> Child:
        if self.child and self.serving == (env, repeat):
            return self.child
        self.close()
        platforms = {"cpu": {"JAX_PLATFORMS": "cpu"}, "gpu": {"JAX_PLATFORMS": "cuda"}}
        flags = f"{os.environ.get('XLA_FLAGS', '')} {env.get('XLA_FLAGS', '')}".strip()
        full_env = {**platforms.get(self.parameters.device, {}), **env, "XLA_FLAGS": flags}
        kernel = self.parameters.kernel
        first = f"import {user_file.__name__} as f; f.load({kernel!r})" if kernel else "pass"
        self.child, self.serving = Child(worker.__name__, full_env, self.log, first), (env, repeat)
        self.child.send({})
        self.greeting = self._receive(self.child, START_LIMIT_S)
        return self.child

    def close(self) -> None:
        if self.child:
            self.child.stop()
        self.child = None

    def _receive(self, child: Child, limit_s: float) -> Any:
        left_s = self.deadline - time.monotonic()
        try:
            return child.receive(min(limit_s, left_s))
        except TimeoutError:
            if left_s <= limit_s:
                raise OutOfBudgetError from None
            raise TimeoutError(f"not done within {limit_s:g} s") from None

    def retrace(self, point: StoredPoint, on: Plan) -> dict[str, str]:
        """The digests of the programs that today's code makes for a stored point."""
        stored = [asdict(record) for record in point.records]
        try:
            child = self.child or self._start({}, 0)
            child.send({"identity": point.identity, "plan": asdict(on), "stored": stored})
            return dict(self._receive(child, POINT_LIMIT_S)["traced"])
        except (CrashError, TimeoutError):
            self.close()
            return {}

    def measure(
        self, task: Task, on: Plan, coming: Sequence[Task] = ()
    ) -> tuple[list[Record], dict[str, str | int]]:
        """A point's records and conditions. A variant that kills the worker is then left out.

        `coming` are the next points, which may be built beside this one.
        """
        fatal: list[Record] = []
        request: dict[str, object] = {"identity": task.identity, "plan": asdict(on)}
        request |= {"coming": [later.identity for later in coming]}
        side_by_side = task.point.side_by_side
        while True:
            building, self.built = None, 0
            try:
                child = self._start(task.point.env, task.point.repeat)
                left_out = [asdict(record) for record in fatal]
                child.send(request | {"fatal": left_out, "side_by_side": side_by_side})
                while True:
                    limit_s = plan.BUILD_LIMIT_S[on.profile] if building else POINT_LIMIT_S
                    message = self._receive(child, limit_s)
                    if "records" in message:
                        return [Record(**r) for r in message["records"]], message["conditions"]
                    building = message["building"]
                    if building is None:
                        self.built += 1
            except (CrashError, TimeoutError) as error:
                self.close()
                # One at a time, a fault can be laid at a variant's door, and memory goes further.
                side_by_side = False
                if building == SEVERAL:
                    continue
                fatal.append(
                    Record(building or WHOLE_POINT, status=_status(error), detail=str(error))
                )
                if not building:
                    return fatal, {}
