"""The predictions that were stored before any card had run their programs, and their scores."""

import pandas as pd

from loopcost import shipped
from loopcost.codegen.cards import CARDS, card_of
from loopcost.study.analysis import predictions, select
from loopcost.workloads.shapes import TILE_SIZES, TRANSFORMER_SIZES

_WHAT = ["experiment", "card", "jax", "variant"]
KEYS = list(dict.fromkeys([*_WHAT, *TILE_SIZES, *TRANSFORMER_SIZES]))
"""The columns that say what a prediction is of. A time scores it only if they agree in all."""


def comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with their keys as text, since a table holds 7 as 7.0 if another row lacks it."""

    def text(value: object) -> str:
        is_number = isinstance(value, int | float)
        return "" if pd.isna(value) else f"{value:.0f}" if is_number else str(value)

    return rows.assign(**{key: rows[key].map(text).astype(object) for key in KEYS})


def stored() -> pd.DataFrame:
    return comparable(pd.read_csv(shipped.PREDICTIONS, dtype={"jax": str}))


def timed(results: pd.DataFrame) -> pd.DataFrame:
    """The first time of each program that a prediction could be of, on a card that we know."""
    rows = select.on_cards(results).query(
        "seconds > 0 and ((experiment == 'transformer' and not devices > 1) "
        "or (experiment == 'tile' and sweep == 'length'))"
    )
    rows = rows.assign(card=[getattr(card_of(name), "name", None) for name in rows.device])
    rows = comparable(rows.dropna(subset="card")).sort_values("when")
    return rows.drop_duplicates(["run", *KEYS])


def scored(results: pd.DataFrame) -> pd.DataFrame:
    """The timed rows that were predicted blind. `error` is a factor, either way."""
    predicted = stored()[[*KEYS, "predicted_s", "low_s", "high_s"]]
    rows = timed(results).drop(columns="predicted_s").merge(predicted, on=KEYS)
    return _with_errors(select.leading(rows))


def mended(scores: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """The tile kernel's rows of `scored`, as today's model predicts them from the same counts."""
    code, card = (
        results.query("experiment == 'tile_code' and total > 0"),
        CARDS[scores.card.iloc[0]],
    )
    code = code[[CARDS[name].architecture == card.architecture for name in code.device]]
    seconds = [predictions.call_of_the_kernel(row, card).seconds for _, row in code.iterrows()]
    today = comparable(code.assign(experiment="tile", card=card.name, predicted_s=seconds))
    today = today.drop_duplicates(KEYS)[[*KEYS, "predicted_s"]]
    return _with_errors(scores.drop(columns="predicted_s").merge(today, on=KEYS))


def _with_errors(rows: pd.DataFrame) -> pd.DataFrame:
    ratios = rows.predicted_s / rows.seconds
    return rows.assign(error=ratios.where(ratios > 1, 1 / ratios))
