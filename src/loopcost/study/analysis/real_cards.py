"""The times that other people reported for real cards, and the model's score on them."""

from itertools import combinations

import numpy as np
import pandas as pd

from loopcost import shipped
from loopcost.study.analysis import select

EXPERIMENT = "real_cards"
CLEARLY_APART = 1.1


def reported() -> pd.DataFrame:
    """The times that others reported.

    `variant` is a row's label in the benchmark that compiles it.
    """
    rows = select.reported("gpu_times").fillna("")
    return rows.assign(variant=(rows.program + " " + rows.sizes).str.strip())


def factor(ratios: pd.Series) -> pd.Series:
    """How far each is from 1, either way: both 0.5 and 2 give 2."""
    return np.maximum(ratios, 1 / ratios)


def scored(predictions: pd.DataFrame | None = None) -> pd.DataFrame:
    """The reported rows beside their left-out predictions, by default the published ones."""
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
        error=factor(found.predicted / found.reported),
        is_clear=factor(found.reported) >= CLEARLY_APART,
        is_wrong=is_reversed & (factor(found.reported) >= CLEARLY_APART),
    )


def accuracy(rows: pd.DataFrame) -> dict[str, float]:
    """The model's record on rows that `scored` gives."""
    factors, compared = factor(rows.predicted_s / rows.seconds), pairs(rows)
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
