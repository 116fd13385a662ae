"""Two runs side by side, with intervals wide enough for the noise between runs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from rich.table import Table
from rich.text import Text
from scipy import stats

from loopcost.measure.records import CONTROL, WHOLE_POINT
from loopcost.measure.statistics import Ratio
from loopcost.measure.store import Run, differences, point_key
from loopcost.measure.units import format_bytes, format_seconds

NOISE_RANGE = (0.12, 0.35)
"""Bounds on the deviation of a log ratio between runs: a few points may agree by luck, and many
real changes must not pass for noise."""
MATERIAL = 1.1
MEMORY_SLACK = 1.25, 64 << 10
GROWTH = ("constant", "linear", "quadratic", "cubic")
KEY = ["experiment", "point", "variant"]


def _summary(run: Run) -> pd.DataFrame:
    """A row for each measured variant. Its time is the lower quartile, since noise only adds."""
    rows: dict[tuple[str, str, str], dict[str, Any]] = {}
    for result in run.points:
        rest = {name: value for name, value in result.params.items() if name not in ("n", "T")}
        length = result.params.get("n", result.params.get("T"))
        for record in result.records:
            if record.kind == "measured" and record.variant != CONTROL:
                key = result.experiment, point_key(result.params), record.variant
                first = dict(zip(KEY, key, strict=True), family=point_key(rest), length=length)
                row = rows.setdefault(key, first | {"status": "ok", "samples": []})
                row["samples"] += record.samples_s
                row["temp_bytes"] = record.temp_bytes or 0
                row["status"] = row["status"] if record.status == "ok" else record.status
    for row in rows.values():
        samples = row.pop("samples")
        row["seconds"] = np.quantile(samples, 0.25) if samples else math.nan
        row["error"] = stats.iqr(np.log(samples)) / len(samples) ** 0.5 if samples else math.nan
    columns = [*KEY, "family", "length", "status", "temp_bytes", "seconds", "error"]
    return pd.DataFrame(rows.values(), columns=columns).astype(dict.fromkeys(columns[-3:], float))


def _label(row: Any) -> str:
    return f"{row.experiment} ({row.point}) {row.variant}"


class Comparison:
    def __init__(self, base: Run, new: Run) -> None:
        self.base, self.new = base, new
        before, after = _summary(base), _summary(new)
        # A point that failed as a whole is a failure of each variant that it had.
        whole = after[after.variant == WHOLE_POINT]
        lost = before.drop(columns=["status", "seconds"]).merge(whole[[*KEY[:2], "status"]])
        after = pd.concat([after[after.variant != WHOLE_POINT], lost]).drop_duplicates(KEY)
        joined = before.merge(after, "outer", KEY, suffixes=("_base", ""), indicator="side")
        self.only_base = joined[joined.side == "left_only"]
        self.only_new = joined[joined.side == "right_only"]
        self.common = joined[joined.side == "both"]
        if self.common.empty:
            raise ValueError(f"{base.name} and {new.name} have no measured point in common")
        self.timed = self._with_ratios(self.common.dropna(subset=["seconds", "seconds_base"]))

    @staticmethod
    def _with_ratios(timed: pd.DataFrame) -> pd.DataFrame:
        """Most points do not change, so the spread of their ratios is the noise between runs."""
        logs = np.log(timed.seconds / timed.seconds_base)
        spread = stats.median_abs_deviation(logs, scale="normal") if len(logs) else 0
        noise = np.clip(spread, *NOISE_RANGE)
        # One chance in twenty of a false alarm for the whole table, not for each row.
        z = stats.norm.isf(0.025 / max(len(logs), 1))
        width = z * np.sqrt(noise**2 + timed.error**2 + timed.error_base**2)
        return timed.assign(ratio=np.exp(logs), low=np.exp(logs - width), high=np.exp(logs + width))

    @property
    def regressions(self) -> list[str]:
        slower = self.timed[self.timed.low > MATERIAL].itertuples()
        found = [f"{_label(r)} takes {Ratio(r.ratio, r.low, r.high)} the time" for r in slower]
        factor, slack = MEMORY_SLACK
        for r in self.common[self.common.status_base == "ok"].itertuples():
            if r.status != "ok":
                found.append(f"{_label(r)} worked before, and is now: {r.status}")
            elif r.temp_bytes > factor * r.temp_bytes_base + slack:
                sizes = format_bytes(r.temp_bytes), format_bytes(r.temp_bytes_base)
                found.append(f"{_label(r)} needs {sizes[0]}, up from {sizes[1]}")
        return found

    @property
    def growth_changes(self) -> list[str]:
        """Where time grows with another power of the length than it did."""
        found = []
        lengths = self.timed[self.timed.length.astype(float) > 0]
        for (experiment, family, variant), rows in lengths.groupby(
            ["experiment", "family", "variant"]
        ):
            if rows.length.max() < 4 * rows.length.min():
                continue
            logs = np.log(rows[["length", "seconds_base", "seconds"]].to_numpy(float))
            before, after = np.polyfit(logs[:, 0], logs[:, 1:], 1)[0]
            was, now = (GROWTH[int(np.clip(round(power), 0, 3))] for power in (before, after))
            if was != now and abs(after - before) > 0.5:
                found.append(
                    f"{experiment} ({family}) {variant} was {was} in length (power {before:.1f}), "
                    f"and is now {now} (power {after:.1f})"
                )
        return found

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        table = Table("variant", "base", "new", "new / base (95%)", box=None)
        for r in self.timed.itertuples():
            times = map(format_seconds, (r.seconds_base, r.seconds))
            style = "red" if r.low > MATERIAL else "green" if r.high < 1 / MATERIAL else ""
            table.add_row(Text(_label(r)), *times, str(Ratio(r.ratio, r.low, r.high)), style=style)
        yield table
        settings = (
            {name: run.header[name] for name in ("machine", "profile")}
            for run in (self.base, self.new)
        )
        lists = {
            "Differences of machine and version": differences(*settings),
            f"Only in {self.base.name}": [_label(r) for r in self.only_base.itertuples()],
            f"Only in {self.new.name}": [_label(r) for r in self.only_new.itertuples()],
            "Changes in growth": self.growth_changes,
            "Regressions": self.regressions,
        }
        for title, items in lists.items():
            yield Text(f"\n{title}:" + ("" if items else " none"), style="bold")
            yield from (Text(f"  {item}") for item in items)
