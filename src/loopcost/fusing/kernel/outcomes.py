"""What became of each loop that was lowered for a GPU, for `explain` to report."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from loopcost.fusing.kernel.program import DeclinedError
from loopcost.fusing.kernel.source import Kernel


class Outcome(NamedTuple):
    line: str
    """The line that wrote the loop. It may be empty."""
    is_backward: bool
    result: Kernel | DeclinedError

    def __str__(self) -> str:
        loop = "the backward loop" if self.is_backward else "the loop"
        loop += f" in {self.line}" if self.line else ""
        if isinstance(found := self.result, DeclinedError):
            place = f", in {found.line}" if found.line else ""
            return f"fuse makes no kernel of {loop}: {found.reason}{place}."
        threads = found.threads_for_an_instance
        team = "one thread" if threads == 1 else f"a block of {threads} threads"
        each = f" for each of {found.instances:,} instances" if found.instances > 1 else ""
        return f"fuse makes one kernel of {loop}, with {team}{each}."


_recorded: ContextVar[list[Outcome]] = ContextVar("recorded")


def record(outcome: Outcome) -> None:
    _recorded.get([]).append(outcome)


@contextmanager
def recording() -> Iterator[list[Outcome]]:
    outcomes: list[Outcome] = []
    token = _recorded.set(outcomes)
    try:
        yield outcomes
    finally:
        _recorded.reset(token)
