"""The constants that `explain` assumes, beside those that `ceilings` measured."""

import pandas as pd

from loopcost.codegen.cards import card_named, card_of
from loopcost.codegen.constants import NAMES, Constants
from loopcost.measure import store
from loopcost.measure.units import digits, format_seconds
from loopcost.study.analysis import select
from loopcost.study.analysis.constants import measured_by


def _written(name: str, value: float | None) -> str | None:
    if value is None:
        return None
    if name == "bytes_per_s":
        return f"{digits(value / 1e9)} GB/s"
    return f"{digits(value / 1e12)} TFLOP/s" if name.endswith("per_s") else format_seconds(value)


def beside_the_assumed(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` are one device's. If that is no card that we know, the assumptions are an H100's."""
    device, shown = rows.device.iloc[0], set(zip(rows.folder, rows.point, strict=True))
    points = [
        point
        for run in store.read_runs(*set(rows.folder))
        for point in run.points
        if (str(run.folder), point.identity[1]) in shown
    ]
    card, measured = card_of(device) or card_named("H100"), measured_by(points)
    if not measured:
        raise select.MissingError("these runs measured none of the constants.")
    assumed = vars(Constants.assumed(card))
    return pd.DataFrame(
        [
            (words, _written(n, assumed[n]), _written(n, measured.get(n)))
            for n, words in NAMES.items()
        ],
        columns=["constant", f"assumed for the {card.name}", f"measured on {device}"],
    )
