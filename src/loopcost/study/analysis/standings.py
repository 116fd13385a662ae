"""Where our loops stand against their rivals, each side at its best.

A best setting is chosen in the first third of the rounds and scored in the rest, so that the luck
which chose it does not also flatter it.
"""

import numpy as np
import pandas as pd

from loopcost.measure import table
from loopcost.study.analysis import select
from loopcost.study.analysis.select import MissingError, leading
from loopcost.workloads import catalogue

LOOPCOST_SCAN, ONE_LINE = catalogue.LOOPCOST_SCAN.family, catalogue.CHECKPOINTED_SCAN.family
TWO_LEVELS, EQUINOX, LAX_SCAN = map(
    str, (catalogue.TWO_LEVELS, catalogue.EQUINOX, catalogue.LAX_SCAN)
)
WHILE, EQUINOX_WHILE = catalogue.WHILE.family, catalogue.EQUINOX_WHILE.family
TIE = 1.1
"""A time within this factor of a rival's is a tie."""


def _chosen_and_scored(rows: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """The rows with two ratios: `choosing` from the first rounds, and `ratio` from the others."""
    if rows.empty:
        raise MissingError("these runs did not measure the benchmark.")
    rows = select.by_precedence(rows)[0]

    def first_third(samples: table.Samples) -> table.Samples:
        return {repeat: taken[: len(taken) // 3] for repeat, taken in samples.items()}

    def the_rest(samples: table.Samples) -> table.Samples:
        return {repeat: taken[len(taken) // 3 :] for repeat, taken in samples.items()}

    choosing, scoring = (
        table.against(rows.assign(samples_s=rows.samples_s.map(part)), baseline)
        for part in (first_third, the_rest)
    )
    rows = leading(scoring.assign(choosing=choosing.ratio), baseline)
    return rows.assign(ours=rows.family.str.startswith("loopcost"))


def best(rows: pd.DataFrame, within_bytes: float = np.inf) -> pd.Series:
    """The row that was fastest in the choosing rounds, or a row of NaN if none fits."""
    fitting = rows[(rows.temp_bytes <= within_bytes) & rows.choosing.notna()]
    if fitting.empty:
        return pd.Series(np.nan, rows.columns)
    return fitting.loc[fitting.choosing.idxmin()]


def scan_benchmark(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of `benchmark`, with times over Equinox's and a name for each `workload`."""
    rows = _chosen_and_scored(results.query("experiment == 'benchmark'"), EQUINOX)
    rows = rows.sort_values(["n", "loop"], kind="stable")
    is_transformer = rows.loop == "transformer"
    names = rows.loop.mask(is_transformer, rows.n.map("transformer, n={:.0f}".format))
    for words, case in select.cases(rows[is_transformer]):
        if words:
            names.loc[case.index] += f", {words}"
    return rows.assign(workload=names)


def of_scans(rows: pd.DataFrame) -> pd.DataFrame:
    """For each workload of `scan_benchmark`, our default's and our best's over each rival's."""
    found = {}
    for name, case in rows.groupby("workload", sort=False):
        equinox, default, line = (
            best(case[case.variant == v]) for v in (EQUINOX, LOOPCOST_SCAN, ONE_LINE)
        )
        best_stock = best(case[case.family.isin([ONE_LINE, TWO_LEVELS])])
        best_equinox = best(case[case.family == EQUINOX], equinox.temp_bytes)
        ours = case[case.ours]
        found[name] = {
            "n": case.n.iloc[0],
            "memory": default.temp_bytes / line.temp_bytes,
            "over_line": default.ratio / line.ratio,
            "over_equinox": default.ratio,
            "over_best_stock": best(ours, best_stock.temp_bytes).ratio / best_stock.ratio,
            "over_best_equinox": best(ours, equinox.temp_bytes).ratio / best_equinox.ratio,
            "within_equinox": best(ours, equinox.temp_bytes).ratio,
            "steady": case.steady.all(),
        }
    return pd.DataFrame.from_dict(found, orient="index")


def beyond_our_frontier(rows: pd.DataFrame) -> pd.DataFrame:
    """The rivals' settings that beat all of ours in no more memory, beyond noise.

    `ours_over` is the time of our fastest in that memory over the rival's, or NaN if none fits.
    """
    timed = rows[rows.ratio > 0]
    rivals = timed[timed.family.isin([ONE_LINE, TWO_LEVELS, EQUINOX, LAX_SCAN])]

    ours_over = {}
    for place, rival in rivals.iterrows():
        ours = timed[timed.ours & (timed.workload == rival.workload)]
        ours = ours[ours.temp_bytes <= 1.05 * rival.temp_bytes]
        if ((ours.low > rival.high) & (ours.ratio > TIE * rival.ratio)).all():
            ours_over[place] = ours.ratio.min() / rival.ratio
    return rivals.loc[list(ours_over)].assign(ours_over=list(ours_over.values()))


def while_benchmark(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of the while loops, with times over that of Equinox's checkpointed loop."""
    rows = results.query("experiment in ['early_stop', 'halting']")
    return _chosen_and_scored(rows, EQUINOX_WHILE)


def of_while_loops(rows: pd.DataFrame) -> pd.DataFrame:
    """For each point of `while_benchmark`, ours over the fastest rival in twice our memory."""
    found = []
    for _, case in rows.groupby(["experiment", "point"], sort=False):
        default, tuned = best(case[case.variant == WHILE]), best(case[case.ours])
        rival, rival_of_tuned = (best(case[~case.ours], 2 * o.temp_bytes) for o in (default, tuned))
        equinox = best(case[case.variant == EQUINOX_WHILE])
        found.append(
            {
                "loop": case.loop.iloc[0],
                "bound": case.n.iloc[0],
                "steps": default.get("steps"),
                "rival": rival.variant,
                "time": default.ratio / rival.ratio,
                "best unroll": tuned.unroll,
                "time with it": tuned.ratio / rival_of_tuned.ratio,
                "memory / Equinox": default.temp_bytes / equinox.temp_bytes,
            }
        )
    return pd.DataFrame(found).sort_values(["loop", "bound", "steps"])


def by_unroll(rows: pd.DataFrame) -> pd.DataFrame:
    """The loops that can be unrolled, with Equinox's inner loop as its `unroll`."""
    factor = rows.inner.fillna(rows.unroll) if "inner" in rows else rows.unroll
    return rows.assign(unroll=factor)[~rows.family.str.startswith(catalogue.PYTHON.family)]
