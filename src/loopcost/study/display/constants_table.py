"""The constants that `explain` uses, beside those that `ceilings` measured."""

import pandas as pd

from loopcost.codegen import constants
from loopcost.codegen.cards import card_of
from loopcost.study.analysis import select
from loopcost.study.analysis.constants import measured_in


def fitted_and_measured(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each constant, with a column for each known card that `ceilings` has run on."""
    fitted = constants.fitted()
    table = pd.DataFrame(
        [
            (
                words,
                constants.written(name, getattr(fitted, name)),
                constants.source_of(name, fitted),
            )
            for name, words in constants.NAMES.items()
        ],
        columns=["constant", "value", "source"],
    )
    on_gpus = results.query("experiment == 'ceilings' and platform == 'gpu'")
    for device, rows in on_gpus.groupby("device"):
        if card := card_of(str(device)):
            found = constants.as_shares(card, measured_in(select.by_precedence(rows)[0]))
            table[f"measured on {device}"] = [
                constants.written(name, found[name]) if name in found else None
                for name in constants.NAMES
            ]
    return table
