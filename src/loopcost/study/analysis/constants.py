"""A device's constants, from the points of `ceilings`."""

from collections.abc import Iterable

import numpy as np

from loopcost.codegen.cards import card_of
from loopcost.codegen.graphs import FEWEST_IN_A_GRAPH
from loopcost.measure.records import CONTROL
from loopcost.measure.store import Run, StoredPoint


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


def by_card(runs: Iterable[Run]) -> dict[str, dict[str, float]]:
    """What these runs measured on each kind of card, for `explain` to use."""
    points: dict[str, list[StoredPoint]] = {}
    for run in sorted(runs, key=lambda run: run.header["started"]):
        # A smoke run's arrays are too small to fill a card.
        if (card := card_of(run.header["machine"]["device"])) and run.header["profile"] != "smoke":
            points.setdefault(card.name, []).extend(run.points)
    return {card: measured_by(some) for card, some in points.items()}
