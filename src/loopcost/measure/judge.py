"""The one judge: whether two programs gave the same answer, as far as rounding allows.

Each value is judged by its own size and its own noise, so that no other value can hide it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from loopcost.measure.records import UndecidedError, WrongAnswerError

Outputs = Mapping[str, np.ndarray]
"""A call's arrays by name. One that lies under no key or attribute is named by its place."""

NUDGES = 8
"""How many runs on nudged arguments a noise is estimated from."""
NOISE_MARGIN = 3
"""Two programs round apart at every operation, where a nudge moves only the arguments."""
UNLUCKY_ESTIMATE = 12
"""Once in 100,000 times, so few runs make a value's noise seem this many times too small."""
LEAST_VISIBLE_SHARE = 0.01
"""A difference of this share of a value shows a lost answer, even if its noise could explain it."""
OCTAVES_ALIKE = 3
SAMPLE = 1 << 14


class Leeway(NamedTuple):
    """What is known of how far rounding alone can move one output."""

    share: float
    """As a share of each value."""
    start: np.ndarray | None = None
    """The argument that the output is an update of, as `w` is for `w - 1e-3 * g`. The share is then
    of the change, for a step uphill would be as close to `w` as the right one."""
    noise: np.ndarray | None = None
    """How far each value moves if the arguments move by their last place. A value that is near zero
    because its terms cancel has no size but this."""
    negligible: float = 0
    """A difference that is only the rounding of the call's other values."""


def is_float(array: np.ndarray | jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def eps(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def tolerance(dtype: DTypeLike) -> float:
    """The relative error of a sum that is taken in another order: about half the type's digits."""
    half_the_digits = eps(dtype) ** 0.5
    return max(half_the_digits, min(3 * half_the_digits, 1e-3))


def finite_part(array: np.ndarray) -> np.ndarray:
    """A flat copy in at least 32 bits, with zero in place of each infinity and NaN."""
    wide = array.astype("float32" if array.dtype.itemsize < 4 else array.dtype).ravel()
    wide[~np.isfinite(wide)] = 0
    return wide


def largest(arrays: Iterable[np.ndarray]) -> float:
    return max(
        (float(abs(finite_part(a)).max(initial=0)) for a in arrays if is_float(a)), default=0
    )


def _norm(sizes: np.ndarray) -> float:
    """They are scaled first, since the square of 1e-200 is 0."""
    most = float(sizes.max(initial=0))
    return most * float(np.linalg.norm(sizes / most)) if 0 < most < math.inf else most


def _typical(sizes: np.ndarray) -> float:
    """About the usual size, even if most are a mask's one value, or some are far larger."""
    if sizes.size > SAMPLE:
        sizes = sizes[np.random.default_rng(0).integers(sizes.size, size=SAMPLE)]
    distinct = np.unique(sizes)
    # A quarter of a normal variable's sizes lie under a third of its deviation.
    return 3 * float(distinct[(len(distinct) - 1) // 4]) if len(distinct) else 0.0


def _noise_allowed(sizes: np.ndarray, leeway: Leeway) -> tuple[np.ndarray, np.ndarray]:
    """What the values may be off by beyond their share: on the whole, and at the worst."""
    if (noise := leeway.noise) is None:
        return (np.zeros(1, sizes.dtype),) * 2
    margin = NOISE_MARGIN + UNLUCKY_ESTIMATE / math.sqrt(noise.size)
    usual = margin * noise
    # Among n estimates, the unluckiest is n ** (1 / NUDGES) times as unlucky as one alone.
    worst = np.minimum(UNLUCKY_ESTIMATE * noise.size ** (1 / NUDGES) * noise, usual.max())
    # No nudge moves what is made of constants or random bits, so its neighbours give it a scale.
    is_unmoved = noise == 0
    of_the_moved = min(_typical(usual[~is_unmoved]), leeway.negligible)
    floor = max(leeway.share * _typical(sizes[is_unmoved]), of_the_moved)
    return np.where(is_unmoved, floor, usual), np.where(is_unmoved, floor, np.maximum(worst, usual))


def _is_lost(apart: np.ndarray, sizes: np.ndarray, noise: np.ndarray, leeway: Leeway) -> bool:
    """Whether a difference that noise has excused is too large to mean that the answers agree.

    A value whose terms cancel is as noisy as others that are far larger. In chaos, no value is much
    larger than its noise. So each is set beside the largest value that is about as noisy.
    """
    share = max(LEAST_VISIBLE_SHARE, 3 * leeway.share)
    is_visible = (noise > 0) & (apart > np.maximum(share * sizes, leeway.negligible))
    octaves = np.frexp(noise)[1]
    for octave in np.unique(octaves[is_visible]):
        are_alike = (noise > 0) & (abs(octaves - octave) <= OCTAVES_ALIKE)
        if apart[is_visible & (octaves == octave)].max() > share * sizes[are_alike].max():
            return True
    return False


def _objection(name: str, ours: np.ndarray, theirs: np.ndarray, leeway: Leeway) -> Exception | None:
    actual, expected = finite_part(ours), finite_part(theirs)
    sizes = abs(expected if leeway.start is None else expected - finite_part(leeway.start))
    apart = abs(actual - expected)
    beyond_rounding = np.maximum(apart - eps(theirs.dtype) * abs(expected), 0)
    usual, worst = (np.hypot(leeway.share * sizes, n) for n in _noise_allowed(sizes, leeway))
    excess = np.where(beyond_rounding > 0, beyond_rounding / usual, 0)
    is_off_on_the_whole = _norm(excess) > math.sqrt(excess.size)
    if is_off_on_the_whole or (beyond_rounding > worst).any():
        place = np.unravel_index(excess.argmax(), theirs.shape)
        where = f" at {list(map(int, place))}" if place else ""
        of = "" if leeway.start is None else f", from {leeway.start.reshape(theirs.shape)[place]!s}"
        return WrongAnswerError(
            f"output {name} is {ours[place]!s}{where}, not {theirs[place]!s}{of}"
        )
    if leeway.noise is not None and _is_lost(beyond_rounding, sizes, leeway.noise, leeway):
        return UndecidedError(
            f"output {name} differs by {apart.max():.2g}, but the last place of an argument moves "
            "it as far, so it is chaotic or all rounding"
        )
    return None


def _paired(actual: Outputs, expected: Outputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Outputs of one name. If either side names none, as a tuple does not, they go by place."""
    if len(actual) == len(expected) and any(all(map(str.isdigit, o)) for o in (actual, expected)):
        actual = dict(zip(expected, actual.values(), strict=True))
    if actual.keys() != expected.keys():
        odd = min(actual.keys() ^ expected.keys())
        raise WrongAnswerError(f"the outputs differ in number or name: only one has {odd}")
    return {name: (actual[name], expected[name]) for name in expected}


def _require_alike(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Raise for a difference that no rounding can make."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise WrongAnswerError(f"output {name} differs in shape or dtype")
    if not is_float(theirs):
        if not np.array_equal(ours, theirs):
            raise WrongAnswerError(f"output {name} differs")
        return
    is_odd = ~(np.isfinite(ours) & np.isfinite(theirs))
    if not np.array_equal(
        ours[is_odd].astype(complex), theirs[is_odd].astype(complex), equal_nan=True
    ):
        raise WrongAnswerError(f"output {name} differs in where it is not finite")


def require_the_same(
    actual: Outputs, expected: Outputs, leeways: Callable[[str], Iterable[Leeway]]
) -> float:
    """Raise unless the outputs agree, and return the largest error of any, relative to its norm.

    `leeways` gives those of an output, the cheapest to find first. One that excuses it is enough.
    """
    errors, doubts = [0.0], []
    for name, (ours, theirs) in _paired(actual, expected).items():
        _require_alike(name, ours, theirs)
        if not is_float(theirs):
            continue
        with np.errstate(all="ignore"):
            if not (apart := _norm(abs(finite_part(ours) - finite_part(theirs)))):
                continue
            objections = []
            for leeway in leeways(name):
                if (objection := _objection(name, ours, theirs, leeway)) is None:
                    break
                objections.append(objection)
            else:
                doubt = next((o for o in objections if isinstance(o, UndecidedError)), None)
                if doubt is None:
                    raise objections[-1]
                doubts.append(doubt)  # A later output may yet be plainly wrong.
        errors.append(apart / (_norm(abs(finite_part(theirs))) or apart))
    if doubts:
        raise doubts[0]
    return max(errors)
