"""Stored points as rows of one table. docs/results.md lists the columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from loopcost.codegen import constants, roofline
from loopcost.codegen.cards import card_named
from loopcost.measure import store, table
from loopcost.workloads.shapes import SIZES, Shape

OF_POINTS = ["run", "device", "platform", "jax", "profile", "kind", "experiment", "point", "sweep"]
OF_POINTS += ["commit", "loop", "change"]
OPTIONS = ["family", "unroll", "block", "slots", "policy", "memory", "hoist", "prevent_cse"]


def of_point(run: store.Run, repeats: Mapping[int, store.StoredPoint]) -> list[dict[str, object]]:
    """The rows of one point, with its repeats pooled."""
    first = next(iter(repeats.values()))
    sizes = {name: value for name, value in first.params.items() if not isinstance(value, list)}
    if "width" in sizes or first.experiment.endswith("learning"):
        sizes.setdefault("layers", Shape.layers)  # A transformer of one block stores none.
    about: dict[str, object] = {"run": run.name, "platform": run.platform, "jax": run.jax}
    about |= {"profile": run.header["profile"], "device": run.header["machine"]["device"]}
    about |= {"experiment": first.experiment, "point": first.identity[1], "commit": first.commit}
    about |= {"point_s": sum(point.seconds for point in repeats.values())}
    if "card" in sizes:
        about |= {"device": sizes["card"], "kind": "compiled"}
    rows = table.rows_of({i: point.records for i, point in repeats.items()})
    return [first.conditions | sizes | row | about | _priced(row, sizes) for row in rows]


def _priced(row: Mapping[str, Any], sizes: Mapping[str, object]) -> dict[str, object]:
    """A compiled record's time, by today's constants. One from before 0.5 holds its own."""
    if not row.get("kernel_table"):
        return {}
    on_its_card = constants.for_card(card_named(str(sizes["card"])))
    counts = row["kernel_table"], row["graph_launches"], row["host_waits"]
    seconds, limit = roofline.predict_call(*counts, on_its_card)
    return {"predicted_s": seconds, "limit": limit}


def of_rows(rows: Sequence[Mapping[str, object]]) -> pd.DataFrame:
    known = [*OF_POINTS, *SIZES, *OPTIONS, *table.OF_RECORDS]
    columns = dict.fromkeys([*known, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns)).astype(dict.fromkeys(table.FIGURES, float))


def of_runs(runs: Iterable[store.Run]) -> pd.DataFrame:
    """The table of some stored runs, each by itself."""
    rows = []
    for run in runs:
        points: dict[tuple[str, str], dict[int, store.StoredPoint]] = {}
        for point in run.points:
            points.setdefault(point.identity[:2], {})[point.repeat] = point
        rows += [row for repeats in points.values() for row in of_point(run, repeats)]
    return of_rows(rows)
