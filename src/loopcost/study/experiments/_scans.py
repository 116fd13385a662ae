"""What the experiments on scans have in common."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from loopcost.measure import builds, program
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.workloads import recurrent, small, transformer
from loopcost.workloads.catalogue import step_of
from loopcost.workloads.loop import Loop

GPU_PART = 7
"""The variants beside its baseline that a GPU's point holds, if each is a transformer to build."""
TO_CHOOSE_AND_SCORE = 1.5
"""A factor on the rounds, where a third of them choose a best setting and the rest score it."""


def workload(loop: str, n: int, **size: Any) -> Loop:
    """The value and gradient of a loop, by its name."""
    if loop == "transformer":
        return transformer.gradient(transformer.Shape(n, **size))
    loops: dict[str, Callable[[int], Loop]] = {
        "RNN of 32": partial(recurrent.rnn, width=32),
        "RNN of 256": partial(recurrent.rnn, width=256),
        "RNN of 512": recurrent.batched_rnn,
        "GRU": recurrent.gru,
        "MLP": recurrent.mlp,
        "five scans deep": recurrent.five_deep,
        "1,000 leaves": recurrent.thousand_leaves,
        "ODE": partial(recurrent.ode, width=128),
    }
    return (loops | small.LOOPS)[loop](n)


def scans(
    loop: Loop, variants: Iterable[Variant], check: AgreesWithFirst | None = None
) -> dict[Variant, Entry]:
    """The loop under each strategy, all checked against the first."""
    check = check or AgreesWithFirst()
    return {v: Entry(step_of(loop, v), loop.args, check) for v in variants}


def temp_bytes(function: Callable[..., object], args: Sequence[object]) -> int:
    """A program's temporary memory. If the program is timed later, it is not compiled again."""
    return builds.of_this_process().compile(program.lower(function, args)).temp_bytes
