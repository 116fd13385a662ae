"""Sampling in shuffled, interleaved rounds, and how many rounds to take."""

import gc
import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from loopcost.measure.statistics import paired_ratio

Name = TypeVar("Name", bound=Hashable)

PRECISION = 0.05
"""How far the ends of a ratio's interval may lie from it, as a share, if there is time for that."""
MOST_ROUNDS = 2000
"""The most rounds in all, with the pilot and any narrowing. It keeps the stored samples few."""


@dataclass(frozen=True)
class Effort:
    """How long to sample: a pilot of `seconds` a variant, in `min_rounds` to `max_rounds`."""

    seconds: float
    min_rounds: int
    max_rounds: int
    narrowing_s: float = 0
    """The most seconds for further rounds, which bring the intervals within `PRECISION`."""

    def rounds(self, mean_sample_s: float) -> int:
        return min(max(round(self.seconds / mean_sample_s), self.min_rounds), self.max_rounds)


def rounds_lacking(samples: Sequence[Sequence[float]]) -> int:
    """How many rounds to take next. It is 0 at `MOST_ROUNDS`, or once every ratio is precise."""
    baseline, *others = samples
    ratios = [paired_ratio((taken, baseline)) for taken in others]
    widest = max((max(r.high / r.value - 1, 1 - r.low / r.value) for r in ratios), default=0)
    if widest <= PRECISION:
        return 0
    # An interval narrows with the root of the rounds. A short pilot overstates its width, so
    # at most double them before looking again. At least a quarter more keeps the looks few.
    growth = min(max((widest / PRECISION) ** 2, 1.25), 2)
    return max(min(math.ceil(growth * len(baseline)), MOST_ROUNDS) - len(baseline), 0)


def interleave(
    samplers: Mapping[Name, Callable[[], float]], rounds: int, rng: random.Random
) -> dict[Name, list[float]]:
    """Samples of each function, one in every round, taken in a new order each time."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in rng.sample(list(samplers), len(samplers)):
                samples[name].append(samplers[name]())
    finally:
        if collecting:
            gc.enable()
    return samples
