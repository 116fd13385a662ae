"""A comparison's records as a table, with a row for each variant and its ratio to the first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from loopcost.measure.records import CONTROL, Record
from loopcost.measure.statistics import Ratio, paired_ratio

Samples = Mapping[int, Sequence[float]]
"""Seconds for a call in each round, by the number of the process that took them."""

FIGURES = ["seconds", "ratio", "low", "high", "temp_bytes", "compile_s"]
OF_RECORDS = ["variant", "status", *FIGURES, "trace_s", "detail", "baseline", "steady", "samples_s"]
_COLUMN_OF_FACT = {"memory": "accesses"}
"""Facts whose column has another name. A kernel's "memory" is its loads and stores, and no
option."""


def ratio(samples: Samples, baseline: Samples) -> Ratio:
    pairs = [(taken, baseline[i]) for i, taken in samples.items() if i in baseline]
    return paired_ratio(*pairs) if pairs else Ratio(math.nan, math.nan, math.nan)


def _median(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else math.nan


def rows_of(repeats: Mapping[int, Sequence[Record]]) -> list[dict[str, Any]]:
    """One point's rows. A variant that failed in any repeat has that failure, and no time."""
    grouped: dict[str, dict[int, Record]] = {}
    for repeat, records in repeats.items():
        for record in records:
            grouped.setdefault(record.variant, {})[repeat] = record
    steady = True
    for repeat, control in grouped.pop(CONTROL, {}).items():
        if twin := grouped.get(control.facts.get("control_of", ""), {}).get(repeat):
            same = twin.samples_s and paired_ratio((control.samples_s, twin.samples_s))
            steady &= not (same and same.detectable)

    rows: list[dict[str, Any]] = []
    for label, by_repeat in grouped.items():
        records = list(by_repeat.values())
        told = next((record for record in records if record.status != "ok"), records[0])
        samples = {i: r.samples_s for i, r in by_repeat.items() if r.samples_s}
        samples = samples if told.status == "ok" else {}
        built_alone = [record for record in records if not record.shared_build]
        facts = {_COLUMN_OF_FACT.get(name, name): fact for name, fact in told.facts.items()}
        rows.append(
            {"unroll": 1, **facts, **told.options}
            | {"variant": label, "family": told.family or label, "kind": told.kind}
            | {"status": told.status, "detail": told.detail, "temp_bytes": told.temp_bytes}
            | {"seconds": _median(s for taken in samples.values() for s in taken)}
            | {"samples_s": samples, "steady": steady}
            | {"second_call_s": _median(record.second_call_s for record in records)}
            | {"trace_s": _median(record.trace_s for record in built_alone)}
            | {"compile_s": _median(record.compile_s for record in built_alone)}
        )
    base: dict[str, Any] = next(
        (row for row in rows if row["samples_s"]), {"variant": None, "samples_s": {}}
    )
    return [
        row
        | {"baseline": base["variant"]}
        | dict(
            zip(("ratio", "low", "high"), ratio(row["samples_s"], base["samples_s"]), strict=True)
        )
        for row in rows
    ]


def of_records(records: Sequence[Record]) -> pd.DataFrame:
    """The table of one comparison."""
    return pd.DataFrame(rows_of({0: records}), columns=OF_RECORDS).astype({"temp_bytes": "Int64"})


def against(table: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """The table with each point's ratios taken to another variant. Without it, they are NaN."""
    bases = table[table.variant == baseline].set_index(["run", "experiment", "point"]).samples_s
    ratios = [
        ratio(row.samples_s, bases.get((row.run, row.experiment, row.point), {}))
        for row in table.itertuples()
    ]
    value, low, high = np.reshape(ratios, (-1, 3)).T
    return table.assign(baseline=baseline, ratio=value, low=low, high=high)
