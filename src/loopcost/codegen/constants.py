"""What launching and waiting cost on a card: measured where a run has them, and else assumed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from loopcost import shipped
from loopcost.codegen.cards import Card, card_of
from loopcost.measure import store
from loopcost.measure.records import CONTROL
from loopcost.measure.store import StoredPoint

FEWEST_IN_A_GRAPH = 5
"""XLA's `xla_gpu_graph_min_graph_size`."""


@dataclass(frozen=True)
class Constants:
    """The defaults are round assumptions, made before any run on a card."""

    bytes_per_s: float
    tensor_flops_per_s: float
    launch_s: float = 5e-6
    """The least that a kernel takes when it is launched by itself."""
    graph_launch_s: float = 5e-6
    graph_kernel_s: float = 2e-6
    """The least that a kernel takes inside a graph."""
    wait_s: float = 10e-6
    """A round trip to the host."""
    measured: frozenset[str] = frozenset()

    @classmethod
    def assumed(cls, card: Card) -> "Constants":
        return cls(card.bandwidth_gb_s * 1e9, card.tensor_tflops * 1e12)


NAMES = {
    "launch_s": "a launch",
    "graph_launch_s": "a graph's launch",
    "graph_kernel_s": "a kernel in a graph",
    "wait_s": "a wait for the host",
    "bytes_per_s": "bandwidth",
    "tensor_flops_per_s": "the rate of products",
}


def _line(times: dict[int, float]) -> tuple[float, float] | None:
    """A step's time for each kernel, and besides them. A loop's counter is one kernel more."""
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


@cache
def for_card(card: Card) -> Constants:
    """With what the published runs measured on this kind of card."""
    headers = {folder: store.read_header(folder) for folder in shipped.published_runs()}
    on_it = [f for f, header in headers.items() if card_of(header["machine"]["device"]) == card]
    on_it.sort(key=lambda folder: headers[folder]["started"])
    # A smoke run's arrays are too small to fill a card.
    full_size = (folder for folder in on_it if headers[folder]["profile"] != "smoke")
    found = measured_by(point for folder in full_size for point in store.read_points(folder))
    return replace(Constants.assumed(card), measured=frozenset(found), **found)
