"""`loopcost.results`."""

import os
from typing import TYPE_CHECKING

from loopcost import shipped
from loopcost.measure import store

if TYPE_CHECKING:
    import pandas as pd


def results(*folders: str | os.PathLike[str]) -> "pd.DataFrame":
    """Stored runs, by default the published ones, with a row for each variant at each point.

    docs/results.md describes the columns.
    """
    from loopcost.study.analysis import tidy

    return tidy.of_runs(store.read_runs(*folders or shipped.published_runs()))
