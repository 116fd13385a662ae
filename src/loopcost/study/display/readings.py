"""Sentences that read a curve, whichever way it came out."""

import pandas as pd

from loopcost.measure import table
from loopcost.study.analysis import fusing, select
from loopcost.study.display import show
from loopcost.workloads.filters import MANY_SENSORS


def verdict(subject: str, row: pd.Series, baseline: str) -> str:
    """Whether a row is slower or faster than its baseline, and by how much."""
    if row.low > 1:
        found = f"{subject} is slower than {baseline}"
    elif row.high < 1:
        found = f"{subject} is faster than {baseline}"
    else:
        found = f"{subject} shows no detectable difference from {baseline}"
    return f"**{found}.** It takes {show.told(row)} the time."


def best_unroll(sweep: pd.DataFrame, named: str = "`unroll`") -> str:
    """The fastest `unroll` of one loop at one size, against that loop rolled."""
    rolled = select.one(sweep, unroll=1)
    unrolled = table.against(sweep, rolled.variant).query("unroll > 1")
    best = select.extreme(unrolled, "ratio")
    if best.high < 1:
        return f"The best {named} is {best.unroll:.0f}, at {show.told(best)} the rolled time."
    is_always_slower = (unrolled.low > 1).all()
    found = f"Every {named} is slower" if is_always_slower else f"No {named} is clearly faster"
    return (
        f"{found} than the rolled loop. "
        f"The nearest is {best.unroll:.0f}, at {show.told(best)} its time."
    )


def where_fuse_stops_gaining(sizes: pd.DataFrame) -> str:
    """From the rows of `fuse_sizes`."""
    kalman = min(fusing.last_size_that_gains(sizes, "kalman", of) for of in ("value", "gradient"))
    if sizes.loop.eq(MANY_SENSORS).any():
        kalman = min(kalman, fusing.last_size_that_gains(sizes, MANY_SENSORS, "gradient"))
    solve = fusing.last_size_that_gains(sizes, "solve", "value")
    return (
        f"Of the sizes timed, a Kalman filter and its gradient are at least {fusing.CLEAR_GAIN} "
        f"times as fast while the largest matrix in the step, be it of states or of sensors, is "
        f"at most {kalman}×{kalman}. A loop of `solve` gains as much up to "
        f"{solve}×{solve} ({show.source(sizes)})."
    )
