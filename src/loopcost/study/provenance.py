"""Whether today's code still makes the programs that a stored point measured."""

import json
import math
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from loopcost.measure import store
from loopcost.measure.records import CONTROL
from loopcost.measure.store import HARNESS, StoredPoint
from loopcost.study import fingerprint, plan
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan
from loopcost.study.supervisor import Supervisor

Verdict = Literal["same", "changed", "unchecked"]
Retrace = Callable[[StoredPoint], dict[str, str]]
"""Today's digest for each variant of a point that could be traced."""


def _judge(point: StoredPoint, traced: dict[str, str]) -> Verdict:
    stored = {r.variant: r.program for r in point.records if r.program and r.variant != CONTROL}
    if any(traced.get(label, program) != program for label, program in stored.items()):
        return "changed"
    return "same" if set(stored) <= set(traced) else "unchecked"


def verdicts(
    folder: Path, points: Iterable[StoredPoint], retrace: Retrace, kernel: str | None = None
) -> list[Verdict]:
    """Tracing takes minutes for a whole run, so verdicts are kept until the source next changes."""
    path, kept = folder / store.VERDICTS, {}
    with suppress(OSError, ValueError, TypeError):
        kept = dict(json.loads(path.read_bytes()))
    source_of = cache(partial(fingerprint.of_experiment, kernel=kernel))

    def verdict(point: StoredPoint) -> Verdict:
        if point.harness is None or point.experiment not in plan.experiment_names():
            return "unchecked"
        if point.harness != HARNESS:
            return "changed"
        source, name = source_of(point.experiment), f"{point} at {point.finished}"
        if point.source == source:
            return "same"
        for known in ("same", "changed"):
            if kept.get(name) == f"{known} in {source}":
                return known
        found = _judge(point, retrace(point))
        if found != "unchecked":
            kept[name] = f"{found} in {source}"
            with suppress(OSError):  # A folder that cannot be written is only slower to check.
                path.write_text(json.dumps(kept, indent=0, sort_keys=True) + "\n")
        return found

    return [verdict(point) for point in points]


def check(run: store.Run, points: Iterable[StoredPoint]) -> list[Verdict]:
    """The verdicts on some points of a run from any device. They are traced on the CPU."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Supervisor(Parameters(device="cpu"), Path(scratch, store.LOG), math.inf)) as tracer,
    ):

        def retrace(point: StoredPoint) -> dict[str, str]:
            if run.jax != version("jax"):  # Another JAX makes other programs of the same code.
                return {}
            # A run does not hold the path to a reader's own kernel.
            chosen = run.header["experiments"].get(point.experiment, {}) | {"kernel": None}
            try:
                on = Plan.on(Parameters(run.header["profile"], **chosen), run.header["machine"])
            except (KeyError, TypeError, ValueError):
                return {}
            return tracer.retrace(point, replace(on, device="cpu"))

        return verdicts(run.folder, points, retrace)
