"""Runs added up: the newest measurement of each point, for each device and version of JAX."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from loopcost import shipped
from loopcost.measure import store, verdicts
from loopcost.measure.store import Run, StoredPoint
from loopcost.measure.verdicts import Verdict
from loopcost.study import experiment_files, fingerprint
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
    def is_the_readers(self) -> bool:
        """Whether its program comes, even in part, from a file that is not ours."""
        name, ours = self.point.experiment, experiment_files.ours()
        return name not in ours or name in fingerprint.given_a_readers_function(self.run)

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


def _added_up(
    runs: Iterable[Run], is_wanted: Callable[[StoredPoint], bool] = lambda _: True
) -> list[dict[str, object]]:
    measurements = [_Measurement(run, point) for run in runs for point in run.points]
    by_point: dict[tuple[str, ...], list[_Measurement]] = {}
    for measurement in sorted(measurements, key=lambda m: (_place(m), m.rank)):
        if is_wanted(measurement.point):
            key = measurement.source, *measurement.point.identity[:2]
            by_point.setdefault(key, []).append(measurement)

    rows = []
    for tries in by_point.values():
        newest = tries[-1]
        # Later tries of a repeat overwrite earlier ones.
        repeats = {m.point.repeat: m.point for m in tries if m.made_by_same_programs(newest)}
        about: dict[str, object] = {"run": newest.source, "folder": str(newest.run.folder)}
        about |= {"when": newest.when, "is_the_readers": newest.is_the_readers}
        if "card" not in newest.point.params:
            about["device"] = _WITHOUT_MEANING.sub("", newest.run.header["machine"]["device"])
        rows += [row | about for row in tidy.of_point(newest.run, dict(sorted(repeats.items())))]
    return rows


def load(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of `loopcost.results`, with only the newest measurement of each point.

    The published runs fill in the compiled counts, and each experiment that the given runs lack.
    So the report's prose keeps its figures, whose captions say whose they are.
    """
    published = store.read_runs(*shipped.published_runs())
    own = _added_up(store.read_runs(*folders) if folders else published)
    rows = [row | {"borrowed": False} for row in own]
    measured = {row["experiment"] for row in own}

    def is_borrowed(point: StoredPoint) -> bool:
        return "card" in point.params or point.experiment not in measured

    for row in _added_up(published, is_borrowed) if folders else ():
        rows.append(row | {"run": f"published, {row['run']}", "borrowed": True})
    _verdicts_in.cache_clear()
    return tidy.of_rows(rows)


@cache
def _verdicts_in(folder: str) -> list[tuple[StoredPoint, Verdict]]:
    kept, source_of = verdicts.read(Path(folder)), cache(fingerprint.of_experiment)
    points = store.read_points(Path(folder))
    return [(point, verdicts.look_up(kept, point, source_of(point.experiment))) for point in points]


def commits_by_verdict(rows: pd.DataFrame) -> dict[Verdict, set[str]]:
    """The commits at which these rows were measured, by whether their programs are today's."""
    found: dict[Verdict, set[str]] = {}
    for folder, some in rows.groupby("folder"):
        shown = set(zip(some.experiment, some.point, strict=True))
        for point, verdict in _verdicts_in(folder):
            if point.identity[:2] in shown:
                found.setdefault(verdict, set()).add(point.commit or "")
    return found
