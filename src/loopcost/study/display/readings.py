"""Sentences that read a curve, whichever way it came out."""

import pandas as pd

from loopcost.measure import table
from loopcost.study.analysis import fusing, select
from loopcost.study.display import show


def verdict(subject: str, row: pd.Series, baseline: str) -> str:
    """Whether a row is slower or faster than its baseline, and by how much."""
    if row.low > 1:
        found = f"{subject} is slower than {baseline}"
    elif row.high < 1:
        found = f"{subject} is faster than {baseline}"
    else:
        found = f"{subject} shows no detectable difference from {baseline}"
    return f"**{found}.** It takes {show.told(row)} the time."


def best_unroll(sweep: pd.DataFrame) -> str:
    """The fastest `unroll` of one loop at one size, against that loop rolled."""
    rolled = select.one(sweep, unroll=1)
    best = select.extreme(table.against(sweep, rolled.variant).query("unroll > 1"), "ratio")
    if best.high < 1:
        return f"The best `unroll` is {best.unroll:.0f}, at {show.told(best)} the rolled time."
    return (
        f"No `unroll` is clearly faster than the rolled loop. The nearest is {best.unroll:.0f}, "
        f"at {show.told(best)} its time."
    )


def where_fuse_stops_gaining(sizes: pd.DataFrame) -> str:
    """From the rows of `fuse_sizes`."""
    kalman = min(fusing.last_size_that_gains(sizes, "kalman", of) for of in ("value", "gradient"))
    solve = fusing.last_size_that_gains(sizes, "solve", "value")
    return (
        f"Of the sizes timed, a Kalman filter and its gradient are at least {fusing.CLEAR_GAIN} "
        f"times as fast up to {kalman} states. So is a step of one `solve`, up to "
        f"{solve}×{solve} ({show.source(sizes)})."
    )
