"""Two stored runs side by side, with intervals wide enough for the noise between runs.

That noise is read from repeats of one run, never from the ratios being judged: if half of the
points have become slower, their spread is the very thing to report.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from loopcost import shipped
from loopcost.measure import store
from loopcost.measure.comparison import ABSENT, Comparison, Finding, Side, Thresholds
from loopcost.measure.records import CONTROL, WHOLE_POINT
from loopcost.measure.statistics import Ratio
from loopcost.measure.store import Run, point_key

FALSE_ALARMS = 0.05
"""The chance of a false alarm that is allowed for the whole table, and not for each row."""
FEWEST_REPEATS = 3
GROWTH = ("constant", "linear", "quadratic", "cubic")
TOGETHER = "all cases together"


def _repeats_in(folder: Path) -> list[Path]:
    """A run, or the runs in a folder of repeats."""
    folder = folder.expanduser().resolve()
    inside = sorted(header.parent for header in folder.glob(f"*/{store.HEADER}"))
    return [folder] if (folder / store.HEADER).exists() or not inside else inside


def read_sides(base: Path, new: Path) -> tuple[list[Run], list[Run]]:
    """The two sides' runs.

    They are read together, so that two folders of one name get names that differ.
    """
    old, now = _repeats_in(base), _repeats_in(new)
    runs = {run.folder: run for run in store.read_runs(*old, *now)}
    return [runs[folder] for folder in old], [runs[folder] for folder in now]


def _rows(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each case in each process. Its time is the lower quartile, as noise only adds."""
    rows = []
    for run, point in [(one, point) for one in runs for point in one.points]:
        length = point.params.get("n", point.params.get("T"))
        rest = point_key({k: v for k, v in point.params.items() if k not in ("n", "T")})
        place = f"{point.experiment} ({point_key(point.params)})"
        for record in point.records:
            if record.kind != "measured" or record.variant == CONTROL:
                continue
            logs, build_s = (
                np.log(record.samples_s),
                (record.trace_s or 0) + (record.compile_s or 0),
            )
            rows.append(
                {"case": f"{place} {record.variant}", "place": place, "variant": record.variant}
                | {"curve": f"{point.experiment} ({rest}) {record.variant}", "length": length}
                | {"process": f"{run.name} {point.repeat}", "program": record.program}
                | {"status": record.status, "detail": record.detail}
                | {
                    "temp_bytes": record.temp_bytes,
                    "build_s": None if record.shared_build else build_s,
                }
                | {"log_s": np.quantile(logs, 0.25) if len(logs) else math.nan}
                | {"error": stats.iqr(logs) / len(logs) ** 0.5 if len(logs) else math.nan}
            )
    if not rows:
        raise ValueError(f"{runs[0].name} has no measured point")
    return pd.DataFrame(rows)


def _side(rows: pd.DataFrame, case: str, place: str) -> Side:
    """One case in one side's rows.

    A point that failed as a whole is a failure of each of its variants.
    """
    own = rows[rows.case == case]
    own = own if len(own) else rows[(rows.place == place) & (rows.variant == WHOLE_POINT)]
    if own.empty:
        return Side()
    if len(failed := own[own.status != "ok"]):
        return Side(failed.status.iloc[0], failed.detail.iloc[0])
    figures = math.exp(own.log_s.mean()), own.temp_bytes.max(), own.build_s.astype(float).mean()
    seconds, held, build_s = (None if pd.isna(figure) else float(figure) for figure in figures)
    return Side("ok", "", seconds, None if held is None else int(held), build_s)


class _Noise:
    """The deviation of a log time from one process to the next."""

    def __init__(self, *sides: pd.DataFrame) -> None:
        tables = [rows.pivot_table("log_s", "process", "case") for rows in sides]
        # A few points of a run are repeated. That says nothing of the others' noise.
        tables = [t for t in tables if t.size and t.count().median() >= FEWEST_REPEATS]
        self.source = "the repeats given" if tables else "the published repeats, on a shared CPU"
        if not tables:
            published = _rows(store.read_runs(*shipped.published_runs("repeats")))
            tables = [published.pivot_table("log_s", "process", "case")]
        deviations = pd.concat(table - table.mean() for table in tables)
        self.degrees = len(deviations) - len(tables)
        unbiased = (len(deviations) / self.degrees) ** 0.5
        self._by_case = unbiased * (deviations**2).mean() ** 0.5
        self._usual = float((self._by_case**2).mean() ** 0.5)
        self.of_a_whole_run = unbiased * float((deviations.mean(axis=1) ** 2).mean() ** 0.5)

    def of(self, case: str) -> float:
        """A case's noise.

        A few repeats may agree by luck, so it is never less than the cases' usual noise.
        """
        return max(self._by_case.get(case, 0), self._usual)


def _ratios(before: pd.DataFrame, after: pd.DataFrame, noise: _Noise) -> dict[str, Ratio]:
    old, new = (
        rows.dropna(subset="log_s")
        .groupby("case")
        .agg(log_s=("log_s", "mean"), error=("error", "mean"), count=("log_s", "size"))
        for rows in (before, after)
    )
    both = old.merge(new, on="case", suffixes=("_old", ""))
    if both.empty:
        return {}
    logs, shrink = both.log_s - both.log_s_old, (1 / both["count"] + 1 / both.count_old) ** 0.5
    between = both.index.map(noise.of).to_numpy() * shrink
    deviations = (between**2 + both.error**2 + both.error_old**2) ** 0.5
    # Half of the false alarms are allowed to the cases, and half to their mean.
    widths = stats.norm.isf(FALSE_ALARMS / 2 / len(both)) * deviations
    if len(both) > 1:
        of_the_mean = max(
            noise.of_a_whole_run * shrink.mean(), deviations.mean() / len(both) ** 0.5
        )
        logs[TOGETHER] = logs.mean()
        widths[TOGETHER] = stats.t.isf(FALSE_ALARMS / 2, noise.degrees) * of_the_mean
    return {
        c: Ratio(*np.exp(log + widths[c] * np.array([0, -1, 1])).tolist())
        for c, log in logs.items()
    }


def _growth_changes(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[str]:
    """Where time grows with another power of the length than it did."""
    both = before.merge(after, on=["curve", "length"], suffixes=("_old", ""))
    both = both.dropna(subset=["length", "log_s", "log_s_old"]).astype({"length": float})
    for curve, rows in both[both.length > 0].groupby("curve"):
        if rows.length.max() < 4 * rows.length.min():
            continue
        old, new = np.polyfit(np.log(rows.length), rows[["log_s_old", "log_s"]], 1)[0]
        was, now = (GROWTH[int(np.clip(round(power), 0, 3))] for power in (old, new))
        if was != now and abs(new - old) > 0.5:
            powers = f"from a power of {old:.1f} to {new:.1f}"
            yield f"{curve} was {was} in length, and is now {now}, {powers}"


def compare(base: Sequence[Run], new: Sequence[Run], thresholds: Thresholds) -> Comparison:
    before, after = _rows(base), _rows(new)
    if not set(before.place) & set(after.place):
        raise ValueError(f"{base[0].name} and {new[0].name} have no measured point in common")
    noise = _Noise(before, after)
    ratios, findings = _ratios(before, after, noise), []
    every = pd.concat([before, after]).query("variant != @WHOLE_POINT")
    for (case, place), rows in every.groupby(["case", "place"], sort=False):
        sides = _side(before, case, place), _side(after, case, place)
        changed = ["program"] if len(set(filter(None, rows.program))) > 1 else []
        findings.append(Finding(case, *sides, ratios.get(case), changed))
    if TOGETHER in ratios:
        findings.append(Finding(TOGETHER, Side("ok"), Side("ok"), ratios[TOGETHER]))
    settings = ({k: runs[0].header[k] for k in ("machine", "profile")} for runs in (base, new))
    notes = {
        "The noise between runs is from": [noise.source],
        "Differences of machine and version": store.differences(*settings),
        f"Only in {new[0].name}": [f.case for f in findings if f.base.status == ABSENT],
        "Changes in growth": list(_growth_changes(before, after)),
    }
    names = (
        f"{runs[0].name} (JAX {runs[0].jax} on {runs[0].header['machine']['device']})"
        for runs in (base, new)
    )
    return Comparison(next(names), next(names), findings, thresholds, notes)
