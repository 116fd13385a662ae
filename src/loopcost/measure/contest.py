"""Functions of a user's own, entered with the same arguments and checked against the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend import core

from loopcost._jax import kinds, pallas_calls
from loopcost.measure import agreement, idleness, judge
from loopcost.measure.agreement import to_host
from loopcost.measure.arguments import Arguments, Outcome
from loopcost.measure.bench import Entry
from loopcost.measure.judge import Answer, Leeway
from loopcost.measure.program import Lowered, Program, lower


@dataclass
class _Build:
    """What becomes known of an entry as it is built."""

    jaxpr: core.ClosedJaxpr | None = None
    program: Program | None = None


@dataclass(frozen=True)
class _UsersEntry(Entry):
    donate: Sequence[int] = ()
    build: _Build = field(default_factory=_Build)

    def lower(self) -> Lowered:
        lowered = lower(self.function, self.args, self.donate)
        idleness.require_a_result(lowered.jaxpr)
        self.build.jaxpr = lowered.jaxpr
        return lowered

    def ready(self, program: Program) -> Program:
        assert self.build.jaxpr and isinstance(program.executable, jax.stages.Compiled)
        idleness.require_work_at_run_time(self.build.jaxpr, program.executable.as_text() or "")
        self.build.program = super().ready(program)
        return self.build.program


@dataclass
class _NamedAnswer:
    answer: Answer
    names: list[str]
    """A name for each output: its place among those returned, or the path that it was written
    to."""

    @classmethod
    def of(cls, outcome: Outcome, build: _Build) -> "_NamedAnswer":
        assert build.jaxpr and build.program
        names = [*map(str, range(len(outcome.returned))), *sorted(outcome.updated)]
        return cls(Answer(to_host(outcome), build.jaxpr, build.program), names)


class Contest:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.data = arguments, arguments.on_device()
        self._reference: _NamedAnswer | None = None

    def entry(self, function: Callable[..., Outcome]) -> Entry:
        """An entry for the bench. `function` takes `data`, as those from `Arguments.flat` do."""
        build = _Build()

        def check(outcome: Outcome) -> dict[str, float]:
            facts = self._check(_NamedAnswer.of(outcome, build))
            assert build.jaxpr
            is_interpreted = kinds.holds(pallas_calls.is_interpreted, build.jaxpr)
            return facts | ({"interpreted": True} if is_interpreted else {})

        return _UsersEntry(function, self.data, check, donate=self.arguments.refs, build=build)

    def _check(self, new: _NamedAnswer) -> dict[str, float]:
        if self._reference is None:
            agreement.require_something_to_check(new.answer.outputs)
            self._reference = new
        reference = self._reference
        # `nnx.jit` writes back every weight, and the plain function none. So where only one of
        # them writes to an argument, the other's value is the one that it was given.
        names = list(dict.fromkeys([*reference.names, *new.names]))
        actual, expected = (
            [leaf for name in names for leaf in self._final(one, name)] for one in (new, reference)
        )
        error = judge.require_the_same(
            actual, expected, lambda index: self._leeway(reference, new, names[index])
        )
        return agreement.facts_of(actual, error)

    def _final(self, named: _NamedAnswer, name: str) -> list[np.ndarray]:
        if name in named.names:
            return [named.answer.outputs[named.names.index(name)]]
        return to_host(jax.device_put(self.arguments.given(name)))

    def _leeway(self, reference: _NamedAnswer, new: _NamedAnswer, name: str) -> Leeway:
        if not (name in reference.names and name in new.names):
            return Leeway(0, 0)
        outputs = [(one.answer, one.names.index(name)) for one in (reference, new)]
        theirs, own = (answer.computed_in(index) for answer, index in outputs)
        # A variant may compute in the type of an argument, but not in a coarser one of its own.
        dtype = max(theirs, own, key=judge.eps) if own in {x.dtype for x in self.data} else theirs
        return max(answer.leeway(index, dtype) for answer, index in outputs)
