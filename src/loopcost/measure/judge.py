"""Whether two functions that we did not write gave the same answer, as far as rounding allows.

`race`, `tune` and `compare --python` all judge by this.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from loopcost._jax import costs
from loopcost.measure import agreement
from loopcost.measure.agreement import distance, is_float, norm, to_host, tolerance
from loopcost.measure.program import Program
from loopcost.measure.records import WrongAnswerError

NUDGES = 3
NOISE_MARGIN = 4
"""Two programs differ by rounding at every operation, and nudging their input rounds only once."""
LAST_PLACES = 4
"""What a float32 output may be off by, in the last places of a coarser type that it came from."""


class Leeway(NamedTuple):
    """How far rounding alone can move one output."""

    share: float
    """As a share of the output's own size."""
    noise: float
    """As a distance. The gradient of a bias that a softmax cancels has no size but its noise."""


def eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)


def _nudged_outputs(program: Program, dtype: np.dtype) -> Iterator[list[np.ndarray]]:
    """What a program returns when each float argument moves by about the last place of `dtype`."""

    def nudge(rng: np.random.Generator, array: object) -> object:
        if not (isinstance(array, jax.Array) and is_float(array)):
            return array
        goes_up = rng.random(array.shape) < 0.5
        # A product with Python's own floats is all that keeps a weak type weak.
        moved = jnp.where(goes_up, array * (1 + eps(dtype)), array * (1 - eps(dtype)))
        return jax.device_put(moved, array.sharding)

    for seed in range(NUDGES):
        args = jax.tree.map(partial(nudge, np.random.default_rng(seed)), program.args)
        yield to_host(replace(program, args=args).call()[0])


@dataclass
class Answer:
    """One function's outputs on the host, with the means to compute them again."""

    outputs: list[np.ndarray]
    jaxpr: core.ClosedJaxpr
    program: Program
    _nudged: dict[np.dtype, list[list[np.ndarray]]] = field(default_factory=dict)

    def computed_in(self, index: int) -> np.dtype:
        """The coarsest type on the way to an output."""
        return max([self.outputs[index].dtype, *costs.floats_computed(self.jaxpr, index)], key=eps)

    def leeway(self, index: int, dtype: np.dtype | None = None) -> Leeway:
        """The leeway of an output that was computed in `dtype`.

        It runs the program a few times more.
        """
        dtype = self.computed_in(index) if dtype is None else dtype
        if dtype not in self._nudged:
            self._nudged[dtype] = list(_nudged_outputs(self.program, dtype))
        moved = max(distance(other[index], self.outputs[index]) for other in self._nudged[dtype])
        # Noise must be small beside the other outputs too, or a chaotic loop would pass anything.
        most_noise = tolerance(dtype) * max(map(norm, filter(is_float, self.outputs)))
        # A float64 output is only as good as the float32 that it came from.
        share = max(LAST_PLACES * eps(dtype), min(tolerance(dtype), tolerance("float32")))
        return Leeway(share, min(NOISE_MARGIN * moved, most_noise))


def _error_of_worst_element(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest error of any element, over the largest element.

    A norm alone would not show one wrong value among a million.
    """
    finite = np.isfinite(expected)
    ours, theirs = (agreement.widened(array)[finite] for array in (actual, expected))
    return float(abs(ours - theirs).max() / abs(theirs).max())


def require_the_same(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], leeway: Callable[[int], Leeway]
) -> float:
    """Raise unless the outputs agree, and return their largest relative error.

    `leeway` is asked only of an output that is off by more than its type allows.
    """
    errors = agreement.relative_errors(actual, expected)
    for index, error in enumerate(errors):
        if not error:
            continue
        ours, theirs = actual[index], expected[index]
        worst = max(error, _error_of_worst_element(ours, theirs)) if error < math.inf else error
        if worst <= tolerance(theirs.dtype):
            continue
        allowed = leeway(index)
        if worst <= allowed.share or distance(ours, theirs) <= allowed.noise:
            continue
        if error > max(allowed.share, tolerance(theirs.dtype)):
            raise agreement.off_by(index, error)
        raise WrongAnswerError(
            f"output {index} has a value that is off by {worst:.2g} of its largest"
        )
    return max(errors, default=0.0)
