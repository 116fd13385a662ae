"""A device's constants, from the points of `ceilings`."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from loopcost.codegen.graphs import FEWEST_IN_A_GRAPH
from loopcost.measure.records import CONTROL
from loopcost.measure.store import StoredPoint, read_runs


def _line(times: dict[int, float]) -> tuple[float, float] | None:
    """A line through the times of a step: what each kernel adds, and what the step costs besides.

    A loop's counter is one kernel more.
    """
    if len(times) < 2:
        return None
    slope, intercept = np.polyfit(np.array(list(times)) + 1, list(times.values()), 1)
    return max(float(slope), 0), max(float(intercept), 0)


def measured_by(points: Iterable[StoredPoint]) -> dict[str, float]:
    """The constants that these points of `ceilings` give, by name. Later points count."""
    found: dict[str, float] = {}
    steps: dict[tuple[bool, str], dict[int, float]] = {}
    for point in (point for point in points if point.experiment == "ceilings"):
        for record in (r for r in point.records if r.samples_s and r.variant != CONTROL):
            seconds = float(np.median(record.samples_s))
            if point.params["sweep"] == "steps":
                times = steps.setdefault((point.params["graphs"], record.family), {})
                times[int(record.options["kernels"])] = seconds / point.params["n"]
            elif point.params["sweep"] == "call":
                found["call_s"] = seconds
            elif point.params["sweep"] == "product":
                found["tensor_flops_per_s"] = record.facts["flops"] / seconds
            elif point.params["place"] == "out of cache":
                found["bytes_per_s"] = record.facts["bytes_moved"] / seconds

    scan, until = steps.get((False, "scan"), {}), steps.get((False, "while_loop"), {})
    if line := _line(scan):
        found["launch_s"] = line[0]
        if extra := [until[k] - scan[k] for k in scan.keys() & until.keys()]:
            # Beside the wait, a while loop launches its test.
            found["wait_s"] = max(float(np.median(extra)) - line[0], 0)
    graphed = {k: s for k, s in steps.get((True, "scan"), {}).items() if k >= FEWEST_IN_A_GRAPH}
    if line := _line(graphed):
        found["graph_kernel_s"], found["graph_launch_s"] = line
    return found


def measured_in(rows: pd.DataFrame) -> dict[str, float]:
    """The constants that the runs of these rows measured."""
    return measured_by(point for run in read_runs(*set(rows.folder)) for point in run.points)
