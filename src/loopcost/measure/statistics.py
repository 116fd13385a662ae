"""Ratios of times taken in the same rounds, with intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
BUILD_TO_BUILD_NOISE = 0.01
"""Two builds of one program differ by up to about this share, in every round alike, so no number
of rounds reveals it. Intervals are widened by it."""


class Ratio(NamedTuple):
    """A ratio and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def detectable(self) -> bool:
        return self.low > 1 or self.high < 1

    def __str__(self) -> str:
        places = 2 if self.value < 10 else 1
        if self.high == math.inf:
            return f"{self.value:.{places}f}× (too few rounds for an interval)"
        value, low, high = (f"{x:.{places}f}" for x in self)
        return f"{value}× ({low}–{high})" if self.low < self.high else f"{value}×"


def _middle(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half: nearly as robust as the median, and smoother to bootstrap."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def paired_ratio(*processes: tuple[Sequence[float], Sequence[float]]) -> Ratio:
    """A variant's time over a baseline's, from each process's (samples, baseline samples).

    The bootstrap draws processes, then rounds within each. Its percentiles are widened for small
    samples as in Hesterberg, "What Teachers Should Know About the Bootstrap" (2015).
    """
    from scipy.special import ndtr, stdtrit

    logs = [np.log(np.divide(samples, baseline)) for samples, baseline in processes]
    value = math.exp(np.mean([_middle(rounds) for rounds in logs]))
    count = sum(map(len, logs))
    if not any(rounds.any() for rounds in logs):  # The baseline itself.
        return Ratio(1.0, 1.0, 1.0)
    if count < 3:
        return Ratio(value, 0.0, math.inf)
    rng = np.random.default_rng(0)
    within = np.array([_middle(rng.choice(rounds, (RESAMPLES, len(rounds)))) for rounds in logs])
    shape = (RESAMPLES, len(logs))
    draws = within[rng.integers(len(logs), size=shape), rng.integers(RESAMPLES, size=shape)]
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025))
    reach = np.quantile(draws.mean(axis=1), [tail, 1 - tail]) - math.log(value)
    below, above = np.exp(np.hypot(reach, BUILD_TO_BUILD_NOISE)).tolist()
    return Ratio(value, value / below, value * above)


def across_processes(ratios: Sequence[float]) -> Ratio:
    """A ratio and its interval by Student's t, from one ratio for each pair of processes."""
    from scipy.special import stdtrit

    logs, count = np.log(ratios), len(ratios)
    if count < 2:
        return Ratio(math.exp(logs[0]), 0.0, math.inf)
    reach = stdtrit(count - 1, 0.975) * logs.std(ddof=1) / math.sqrt(count)
    return Ratio(
        *np.exp(
            logs.mean() + math.hypot(reach, BUILD_TO_BUILD_NOISE) * np.array([0, -1, 1])
        ).tolist()
    )
