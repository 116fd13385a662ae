"""Functions of a user's own, entered with the same arguments and checked against the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from loopcost._jax import kinds, pallas_calls
from loopcost.measure import idleness
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.answer import to_host
from loopcost.measure.arguments import WRITTEN, Arguments, Outcome
from loopcost.measure.bench import Entry
from loopcost.measure.judge import Outputs
from loopcost.measure.program import Lowered, Program, lower


@dataclass(frozen=True)
class _UsersEntry(Entry):
    donate: Sequence[int] = ()

    def lower(self) -> Lowered:
        lowered = lower(self.function, self.args, self.donate)
        idleness.require_a_result(lowered.jaxpr)
        return lowered

    def ready(self, program: Program) -> Program:
        assert program.jaxpr and isinstance(program.executable, jax.stages.Compiled)
        idleness.require_work_at_run_time(program.jaxpr, program.executable.as_text() or "")
        return super().ready(program)

    def checked(self, output: object, program: Program) -> dict[str, object]:
        assert program.jaxpr
        is_interpreted = kinds.holds(pallas_calls.is_interpreted, program.jaxpr)
        return super().checked(output, program) | ({"interpreted": True} if is_interpreted else {})


class Contest(AgreesWithFirst):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        self.arguments, self.data = arguments, arguments.on_device()

    def entry(self, function: Callable[..., Outcome]) -> Entry:
        """An entry for the bench. `function` takes `data`, as those from `Arguments.flat` do."""
        return _UsersEntry(function, self.data, self, donate=self.arguments.refs)

    def _comparable(self, actual: Outputs, expected: Outputs) -> tuple[Outputs, Outputs]:
        """`nnx.jit` writes back every weight, and the plain function none. So where only one of
        them writes to an argument, the other's value is the one that it was given."""
        given = {
            name: to_host(jax.device_put(leaf))
            for name in sorted(actual.keys() ^ expected.keys())
            if name.startswith(WRITTEN)
            and (leaf := self.arguments.given(name.removeprefix(WRITTEN))) is not None
        }
        return {**given, **actual}, {**given, **expected}
