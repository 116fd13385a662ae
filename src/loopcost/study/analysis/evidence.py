"""Runs added up: the newest measurement of each point, for each device and version of JAX."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from loopcost import shipped
from loopcost.measure import store
from loopcost.measure.store import Run, StoredPoint
from loopcost.study.analysis import tidy

_WITHOUT_MEANING = re.compile(r"\((R|TM)\)| Processor\b")
"""Words that say nothing in the name of a CPU, which every caption repeats."""


@dataclass(frozen=True)
class _Measurement:
    run: Run
    point: StoredPoint

    @property
    def source(self) -> str:
        """What it is a measurement of. What is compiled for a card does not depend on the host."""
        device = "compiled" if "card" in self.point.params else self.run.header["machine"]["device"]
        return f"{device}, JAX {self.run.jax}"

    @property
    def when(self) -> str:
        return self.point.finished or str(self.run.header["started"])

    @property
    def rank(self) -> tuple[bool, str]:
        """A key by which the best try of a point sorts last.

        One in which nothing worked displaces no result.
        """
        return any(record.status == "ok" for record in self.point.records), self.when

    def made_by_same_programs(self, other: "_Measurement") -> bool:
        ours, theirs = ({r.variant: r.program for r in m.point.records} for m in (self, other))
        return all(ours[label] == theirs[label] for label in ours.keys() & theirs.keys())


def _place(measurement: _Measurement) -> tuple[object, ...]:
    """A key to sort measurements by, which does not depend on which folder a point is in."""
    scalars = [
        (name, (0, value) if isinstance(value, int | float) else (1, str(value)))
        for name, value in sorted(measurement.point.params.items())
        if not isinstance(value, list)
    ]
    return measurement.source, measurement.point.experiment, scalars


def _added_up(runs: Iterable[Run]) -> list[dict[str, object]]:
    measurements = [_Measurement(run, point) for run in runs for point in run.points]
    by_point: dict[tuple[str, ...], list[_Measurement]] = {}
    for measurement in sorted(measurements, key=lambda m: (_place(m), m.rank)):
        key = measurement.source, *measurement.point.identity[:2]
        by_point.setdefault(key, []).append(measurement)

    rows = []
    for tries in by_point.values():
        newest = tries[-1]
        # Later tries of a repeat overwrite earlier ones.
        repeats = {m.point.repeat: m.point for m in tries if m.made_by_same_programs(newest)}
        about: dict[str, object] = {"run": newest.source, "folder": str(newest.run.folder)}
        about["when"] = newest.when
        if "card" not in newest.point.params:
            about["device"] = _WITHOUT_MEANING.sub("", newest.run.header["machine"]["device"])
        rows += [row | about for row in tidy.of_point(newest.run, dict(sorted(repeats.items())))]
    return rows


def load(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of `loopcost.results`, with only the newest measurement of each point.

    The published runs stand behind the given ones, with rows that are `borrowed`. So a report keeps
    the figures that its own runs lack, and their captions say whose they are.
    """
    rows = [
        row | {"is_own": True, "borrowed": False} for row in _added_up(store.read_runs(*folders))
    ]
    for row in _added_up(store.read_runs(*shipped.published_runs())):
        about = {"run": f"published, {row['run']}", "is_own": False, "borrowed": bool(folders)}
        rows.append(row | about)
    return tidy.of_rows(rows)
