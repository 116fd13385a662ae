"""results/predictions.csv: every time that a run on a card could check, stored before it runs."""

import numpy as np
import pandas as pd

from loopcost.codegen import constants, roofline
from loopcost.codegen.cards import CARDS, card_named
from loopcost.study.analysis import blind, predictions

_TIMES = ["predicted_s", "low_s", "high_s"]


def _on_an_h200(code: pd.Series) -> roofline.Prediction:
    """Predictions for an H200, from code for the H100. They are one chip with other memory."""
    h100, h200 = CARDS["H100"], CARDS["H200"]
    kernels = np.array(code.kernel_table) * [1, 1, h100.bandwidth_gb_s / h200.bandwidth_gb_s, 1]
    counts = kernels.tolist(), code.graph_launches, code.host_waits
    return roofline.predict_call(*counts, constants.for_card(h200))


def for_cards(results: pd.DataFrame) -> pd.DataFrame:
    """Every time that a run on a card could check, with its range."""
    rows = []

    def add(code: pd.Series, experiment: str, card: str, prediction: roofline.Prediction) -> None:
        times = prediction.seconds, *constants.errors().range_of(*prediction)
        about = {"experiment": experiment, "card": card}
        rows.append({**code, **about, **dict(zip(_TIMES, times, strict=True))})

    tiles = results.query("experiment == 'tile_code' and sweep in ['length', 'cards']")
    for _, code in tiles.query("status == 'ok'").iterrows():
        for card in CARDS.values():
            if card.architecture == card_named(code.device).architecture:
                add(code, "tile", card.name, predictions.call_of_the_kernel(code, card))
    unchanged = predictions.transformer_code(results).query("change.isna()")
    has_kernels = unchanged.reindex(columns=["kernel_table"]).kernel_table.notna()
    for _, code in unchanged[has_kernels].iterrows():
        add(code, "transformer", code.card, roofline.Prediction(code.predicted_s, code["limit"]))
        # The model of one block fills the card, so on an H200 it has another batch.
        if code.card == "H100" and code.layers > 1:
            add(code, "transformer", "H200", _on_an_h200(code))
    found = pd.DataFrame(rows, columns=[*blind.KEYS, *_TIMES, "commit"])
    return blind.comparable(found).drop_duplicates(blind.KEYS)


def kept_blind(results: pd.DataFrame) -> pd.DataFrame:
    """What the file should hold. A row follows the model until a card has run it.

    Then it stays as it was, or stays out if there was none, so every row in the file is blind.
    """
    timed = pd.MultiIndex.from_frame(blind.timed(results)[blind.KEYS])

    def has_run(rows: pd.DataFrame) -> np.ndarray:
        return pd.MultiIndex.from_frame(rows[blind.KEYS]).isin(timed)

    old, new = blind.stored(), for_cards(results)
    return pd.concat([old[has_run(old)], new[~has_run(new)]], ignore_index=True)
