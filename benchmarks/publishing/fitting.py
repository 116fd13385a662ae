"""The constants of `explain`: fitted to times that others reported, or measured on a card.

An origin is one repository or thread. Its rows share a machine and a way of timing, so each origin
is predicted with constants, and given a range, that owe nothing to it.
"""

from collections.abc import Iterable
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from loopcost.codegen import roofline
from loopcost.codegen.cards import CARDS, card_of
from loopcost.codegen.constants import ANY_LIMIT, Constants, Errors, fitted, for_card, measured_on
from loopcost.measure.store import Run, StoredPoint
from loopcost.study.analysis.constants import measured_by
from loopcost.study.analysis.real_cards import EXPERIMENT, factor, pairs, reported, scored

START = {
    "call_s": 50e-6,
    "launch_s": 5e-6,
    "graph_launch_s": 5e-6,
    "graph_kernel_s": 2e-6,
    "bandwidth_share": 0.8,
    "arithmetic_share": 0.8,
}
"""The constants that are fitted, and the round figures that a fit starts from."""
PULL_TO_START = 0.1
"""How strongly a fit is drawn to `START`. It is so weak that it settles only what the rows leave
open, such as a launch's cost against a graph's."""
USUAL_LOG_ERROR = 0.2
"""A row that is off by more than this counts less than by its square, so that odd ones cannot
lead."""
COVERAGE = 0.9
FEWEST_FOR_A_RANGE = 10
"""A limit with fewer rows than this takes the range of all rows together."""


def with_counts(runs: Iterable[Run]) -> pd.DataFrame:
    """The reported rows, each with the newest counts of its program on its card."""
    points = [point for run in runs for point in run.points if point.experiment == EXPERIMENT]
    counts = {
        (point.params["card"], record.variant): record.facts
        for point in sorted(points, key=lambda point: point.finished or "")
        for record in point.records
        if record.status == "ok"
    }
    rows = reported()
    keys = list(zip(rows.card, rows.variant, strict=True))
    if lacking := [key for key in keys if key not in counts]:
        raise ValueError(
            f"{lacking[0][1]} has not been compiled for the {lacking[0][0]}; measure "
            f"benchmarks/{EXPERIMENT}.py into results/ with the full profile"
        )
    return rows.assign(
        kernel_table=[np.array(counts[key]["kernel_table"]) for key in keys],
        graph_launches=[counts[key]["graph_launches"] for key in keys],
        host_waits=[counts[key]["host_waits"] for key in keys],
    )


def predictions_of(rows: pd.DataFrame, constants: Constants) -> list[roofline.Prediction]:
    counts = zip(rows.kernel_table, rows.graph_launches, rows.host_waits, strict=True)
    return [roofline.predict_call(*of_a_row, constants) for of_a_row in counts]


def fit(rows: pd.DataFrame) -> Constants:
    """The constants that bring the logarithms of the predictions closest to the reported ones."""
    start = np.log(list(START.values()))

    def constants(logs: np.ndarray) -> Constants:
        return Constants(**dict(zip(START, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        predicted = [prediction.seconds for prediction in predictions_of(rows, constants(logs))]
        return np.append(np.log(predicted / rows.seconds), PULL_TO_START * (logs - start))

    no_share_above_one = -np.inf, 0
    found = least_squares(
        residuals, start, bounds=no_share_above_one, loss="soft_l1", f_scale=USUAL_LOG_ERROR
    )
    return constants(found.x)


def _ranges(rows: pd.DataFrame) -> dict[str, tuple[float, float]]:
    """A range for each limit. It is symmetric, since an error's sign goes with its origin."""
    factors = factor(rows.predicted_s / rows.seconds)
    groups = {ANY_LIMIT: factors} | dict(list(factors.groupby(rows.limit)))
    widths = {
        limit: float(some.quantile(COVERAGE))
        for limit, some in groups.items()
        if len(some) >= FEWEST_FOR_A_RANGE or limit == ANY_LIMIT
    }
    return {limit: (1 / width, width) for limit, width in widths.items()}


def left_out(rows: pd.DataFrame) -> pd.DataFrame:
    """Each row's prediction and range, from the other origins alone."""
    parts = []
    for origin, own in rows.groupby("origin"):
        seconds, limits = zip(*predictions_of(own, fit(rows[rows.origin != origin])), strict=True)
        parts.append(own.assign(predicted_s=seconds, limit=limits))
    predicted = pd.concat(parts).sort_index()
    for origin, own in predicted.groupby("origin"):
        errors = Errors(_ranges(predicted[predicted.origin != origin]), ratio=1)
        ends = list(map(errors.range_of, own.predicted_s, own.limit))
        predicted.loc[own.index, ["low_s", "high_s"]] = ends
    return predicted[["card", "variant", "limit", "predicted_s", "low_s", "high_s"]]


def model(rows: pd.DataFrame, predictions: pd.DataFrame) -> dict[str, object]:
    """What results/model.json holds: constants fitted to every row, and the left-out errors."""
    both, constants = scored(predictions), fit(rows)
    errors = Errors(_ranges(both), float(pairs(both).error.median()))
    return {"constants": {n: getattr(constants, n) for n in START}, "errors": asdict(errors)}


def by_card(runs: Iterable[Run]) -> dict[str, dict[str, float]]:
    """What these runs measured on each kind of card, for `explain` to use."""
    points: dict[str, list[StoredPoint]] = {}
    for run in sorted(runs, key=lambda run: run.header["started"]):
        # A smoke run's arrays are too small to fill a card.
        if (card := card_of(run.header["machine"]["device"])) and run.header["profile"] != "smoke":
            points.setdefault(card.name, []).extend(run.points)
    return {card: measured_by(some) for card, some in points.items()}


def with_measured_constants(rows: pd.DataFrame) -> pd.DataFrame:
    """The errors on some reported rows, with the fitted constants and with their card's own."""
    found = []
    for card, own in rows.groupby("card"):
        if not (measured := measured_on(CARDS[card])):
            continue
        choices = {"all fitted": fitted(), "the host's measured (used)": for_card(CARDS[card])}
        choices["all measured"] = replace(fitted(), **measured, measured=frozenset())
        for source, constants in choices.items():
            errors = factor([p.seconds for p in predictions_of(own, constants)] / own.seconds)
            found.append([card, source, len(own), errors.median(), errors.max()])
    return pd.DataFrame(found, columns=["card", "constants", "times", "median", "worst"])
