"""The model of a GPU's time, fitted to times that other people reported, and scored on them.

An origin is one repository or thread. Its rows share a machine and a way of timing, so each origin
is predicted with constants, and given a range, that owe nothing to it.
"""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from loopcost import shipped
from loopcost.codegen import roofline
from loopcost.codegen.constants import ANY_LIMIT, Constants, Errors
from loopcost.measure.store import Run
from loopcost.study.analysis import select

EXPERIMENT = "real_cards"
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
CLEARLY_APART = 1.1


def reported() -> pd.DataFrame:
    """The times that others reported.

    `variant` is a row's label in the benchmark that compiles it.
    """
    rows = select.reported("gpu_times").fillna("")
    return rows.assign(variant=(rows.program + " " + rows.sizes).str.strip())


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


def _predictions(rows: pd.DataFrame, constants: Constants) -> list[roofline.Prediction]:
    counts = zip(rows.kernel_table, rows.graph_launches, rows.host_waits, strict=True)
    return [roofline.predict_call(*of_a_row, constants) for of_a_row in counts]


def fit(rows: pd.DataFrame) -> Constants:
    """The constants that bring the logarithms of the predictions closest to the reported ones."""
    start = np.log(list(START.values()))

    def constants(logs: np.ndarray) -> Constants:
        return Constants(**dict(zip(START, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        predicted = [prediction.seconds for prediction in _predictions(rows, constants(logs))]
        return np.append(np.log(predicted / rows.seconds), PULL_TO_START * (logs - start))

    no_share_above_one = -np.inf, 0
    found = least_squares(
        residuals, start, bounds=no_share_above_one, loss="soft_l1", f_scale=USUAL_LOG_ERROR
    )
    return constants(found.x)


def _factor(ratios: pd.Series) -> pd.Series:
    """How far each is from 1, either way: both 0.5 and 2 give 2."""
    return np.maximum(ratios, 1 / ratios)


def _ranges(rows: pd.DataFrame) -> dict[str, tuple[float, float]]:
    """A range for each limit. It is symmetric, since an error's sign goes with its origin."""
    factors = _factor(rows.predicted_s / rows.seconds)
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
        seconds, limits = zip(*_predictions(own, fit(rows[rows.origin != origin])), strict=True)
        parts.append(own.assign(predicted_s=seconds, limit=limits))
    predicted = pd.concat(parts).sort_index()
    for origin, own in predicted.groupby("origin"):
        errors = Errors(_ranges(predicted[predicted.origin != origin]), ratio=1)
        ends = list(map(errors.range_of, own.predicted_s, own.limit))
        predicted.loc[own.index, ["low_s", "high_s"]] = ends
    return predicted[["card", "variant", "limit", "predicted_s", "low_s", "high_s"]]


def scored(predictions: pd.DataFrame | None = None) -> pd.DataFrame:
    """The reported rows beside what `left_out` gave, by default when it was last published."""
    predictions = pd.read_csv(shipped.LEFT_OUT) if predictions is None else predictions
    return reported().merge(predictions, on=["card", "variant"], validate="one_to_one")


def pairs(rows: pd.DataFrame) -> pd.DataFrame:
    """Every two ways of writing one computation that were timed on one card."""
    found = pd.DataFrame(
        {"first": first.variant, "second": second.variant, "shortest_s": shortest_s}
        | {"reported": first.seconds / second.seconds}
        | {"predicted": first.predicted_s / second.predicted_s}
        for _, case in rows[rows.case != ""].groupby("case")
        for first, second in combinations(case.itertuples(), 2)
        for shortest_s in [min(first.seconds, second.seconds)]
    )
    is_reversed = (found.reported > 1) != (found.predicted > 1)
    return found.assign(
        error=_factor(found.predicted / found.reported),
        is_clear=_factor(found.reported) >= CLEARLY_APART,
        is_wrong=is_reversed & (_factor(found.reported) >= CLEARLY_APART),
    )


def model(rows: pd.DataFrame, predictions: pd.DataFrame) -> dict[str, object]:
    """What results/model.json holds: constants fitted to every row, and the left-out errors."""
    both, constants = scored(predictions), fit(rows)
    errors = Errors(_ranges(both), float(pairs(both).error.median()))
    return {"constants": {n: getattr(constants, n) for n in START}, "errors": asdict(errors)}


def accuracy(rows: pd.DataFrame) -> dict[str, float]:
    """The model's record on rows that `scored` gives."""
    factors, compared = _factor(rows.predicted_s / rows.seconds), pairs(rows)
    return {
        "rows": len(rows),
        "median error, as a factor": factors.median(),
        "worst error, as a factor": factors.max(),
        "per cent within a factor of 2": 100 * (factors <= 2).mean(),
        "per cent inside their range": 100 * rows.seconds.between(rows.low_s, rows.high_s).mean(),
        "median factor from a range's low end to its high": (rows.high_s / rows.low_s).median(),
        "pairs of variants": len(compared),
        "median error of their ratio, as a factor": compared.error.median(),
        "pairs reported at least 10% apart": compared.is_clear.sum(),
        "of those, predicted in the wrong order": compared.is_wrong.sum(),
    }


_UVA, _UVA_LOOP = "uva_transformer loop=scan", "uva_transformer loop=python"
_TOYLIB, _BYTES = "toylib_transformer batch=2 checkpoint=", "byte_transformer length=1024"
ABOUT_CHECKPOINTS = [
    ("scan / Python loop", _UVA, _UVA_LOOP),
    ("checkpointed scan / scan", f"{_UVA} checkpoint=halves", _UVA),
    ("checkpointed scan / scan", f"{_TOYLIB}dots", f"{_TOYLIB}none"),
    ("checkpointed scan / Python loop", f"{_UVA} checkpoint=halves", _UVA_LOOP),
    ("checkpointed Python loop / Python loop", f"{_BYTES} checkpoint=dots", _BYTES),
]
"""The pairs that bear on the second thread. Each is a loop over a transformer's layers."""


def about_checkpoints(rows: pd.DataFrame) -> pd.DataFrame:
    found = []
    for words, *labels in ABOUT_CHECKPOINTS:
        first, second = (rows[rows.variant == label].iloc[0] for label in labels)
        found.append(
            {"loop over layers": words, "card": first.card}
            | {"reported": first.seconds / second.seconds}
            | {"predicted": first.predicted_s / second.predicted_s}
            | {"origin": first.origin, "url": first.url}
        )
    return pd.DataFrame(found)


def credits(rows: pd.DataFrame) -> str:
    """Markdown links to the origins of some rows."""
    first_of_each = rows.drop_duplicates("origin")
    return ", ".join(f"[{row.origin}]({row.url})" for row in first_of_each.itertuples())
