"""The process that keeps one point's programs on a bench in an environment, and samples them.

The environment need not have loopcost, and for a reader's own loop it needs only JAX. Its NumPy
may be another, so arrays are sent back as bytes.
"""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from loopcost._jax.describing import short
from loopcost.measure import machine
from loopcost.measure.answer import Answer
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.machine import Machine
from loopcost.measure.program import Lowered, Program
from loopcost.measure.records import WHOLE_POINT, Record
from loopcost.measure.timing import Effort
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan
from loopcost.study.running import isolation
from loopcost.study.running.messages import Describe
from loopcost.study.running.schedule import Task

EFFORT = Effort(seconds=0.5, min_rounds=6, max_rounds=40)
_OPERATION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*? [a-z][\w\-]*)\(", re.MULTILINE)


class Output(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> "Output":
        return cls(array.dtype.name, array.shape, array.tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, jnp.dtype(self.dtype)).reshape(self.shape)


class Build(NamedTuple):
    task: Task
    plan: Plan


class Sample(NamedTuple):
    label: str


class Outputs(NamedTuple):
    label: str


class LeewayOf(NamedTuple):
    label: str
    output: str


Request = Describe | Build | Sample | Outputs | LeewayOf
Reply = Machine | dict[str, Record] | float | dict[str, Output] | list[Output | float | None]


@dataclass
class Worker:
    _lowered: dict[str, Lowered] = field(default_factory=dict)
    _answers: dict[str, Answer] = field(default_factory=dict)

    def handle(self, request: Request, reply: Callable[[Reply], None]) -> None:
        match request:
            case Describe():
                jax.jit(jax.numpy.sin)(1.0)  # The first build pays for starting up.
                reply(machine.describe())
            case Build(task, plan):
                reply(self.build(lambda: task.work(plan)))
            case Sample(label):
                reply(self._bench.sample([label], rounds=1)[label][0])
            case Outputs(label):
                program = self._bench.programs[label]
                self._answers = {label: Answer(program.call()[0], program)}
                reply({name: Output.of(x) for name, x in self._answers[label].outputs.items()})
            case LeewayOf(label, output):
                *_, leeway = self._answers[label].leeways(output)
                reply([Output.of(x) if isinstance(x, np.ndarray) else x for x in leeway])

    def build(self, work: Callable[[], object]) -> dict[str, Record]:
        """A record for each variant, with digests of its program and of its compiled code."""
        # Asking how much memory is free needs psutil, which the environment may lack.
        self._bench = Bench(EFFORT, compiled=self._compiled, require_room=lambda *_: None)
        try:
            found = work()
        except Exception as error:
            return {WHOLE_POINT: self._bench.attempts.failed(Record(WHOLE_POINT), error)}
        entries = found.entries if isinstance(found, Timings) and found.timed else {}
        records = {str(name): self._bench.enter(name, entry) for name, entry in entries.items()}
        for label, program in self._bench.programs.items():
            assert isinstance(program.executable, jax.stages.Compiled)
            operations = sorted(_OPERATION.findall(program.executable.as_text() or ""))
            texts = {"program": self._lowered[label].module.as_text(), "compiled code": operations}
            digests = {name: short(str(text).encode()) for name, text in texts.items()}
            records[label].facts["digests"] = digests
        return records

    def _compiled(self, label: str, entry: Entry) -> Program:
        self._lowered[label] = entry.lower()
        return self._lowered[label].compile()


def main(replies: int) -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    isolation.serve(Worker().handle, replies)
