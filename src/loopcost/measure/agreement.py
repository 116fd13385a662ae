"""Whether two programs gave the same answer, as far as rounding allows."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from loopcost.measure.records import WrongAnswerError

Array = np.ndarray | jax.Array

LARGE = 1 << 16
"""From this many elements on, a float array is compared where it lies, and not on the host."""
SMALLEST_NORM_ON_DEVICE = 1e-10
"""The squares that make up a smaller norm may have been lost in 32 bits."""


def _plain(leaf: jax.Array) -> jax.Array:
    is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def to_host(output: object) -> list[np.ndarray]:
    """The leaves of `output`, copied off the device."""
    return [np.array(_plain(leaf)) for leaf in jax.tree.leaves(output)]


def _is_large_on_device(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.size >= LARGE and is_float(leaf)


def is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def tolerance(dtype: DTypeLike) -> float:
    """The relative error that rounding may cause, even in a sum taken in another order.

    It is half the digits of the type, or less.
    """
    half_the_digits = float(jnp.finfo(dtype).eps) ** 0.5
    return max(half_the_digits, min(3 * half_the_digits, 1e-3))


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def norm(array: np.ndarray) -> float:
    """The 2-norm of an array's finite elements.

    They are scaled first, since the square of 1e-200 is 0.
    """
    sizes = np.abs(widened(array))
    sizes = sizes[np.isfinite(sizes)]
    largest = sizes.max(initial=0)
    return float(largest * np.linalg.norm(sizes / largest)) if largest else 0.0


def distance(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return norm(widened(a) - widened(b))


def require_something_to_check(leaves: Sequence[np.ndarray]) -> None:
    """Refuse outputs that are all NaN. Any two programs agree on those, and a loop that meets a NaN
    may end at once and seem fast."""
    for index, leaf in enumerate(leaves):
        if leaf.size and is_float(leaf) and np.isnan(leaf).all():
            raise ValueError(f"output {index} is all NaN, so it can be neither checked nor timed")
    if leaves and all(leaf.size and not np.isfinite(leaf).any() for leaf in leaves):
        raise ValueError("every output is infinite or NaN, so none can be checked")


@jax.jit
def _distances_and_norms(
    pairs: dict[int, tuple[jax.Array, jax.Array]],
) -> dict[int, tuple[jax.Array, jax.Array]]:
    def of_pair(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        a, b = (x.astype("float32") if x.dtype.itemsize < 4 else x for x in (a, b))
        return jnp.linalg.vector_norm(a - b), jnp.linalg.vector_norm(b)

    return {index: of_pair(*pair) for index, pair in pairs.items()}


def _errors_on_device(actual: Sequence[Array], expected: Sequence[Array]) -> dict[int, float]:
    """The relative errors of the large outputs, by index.

    A transformer's gradient takes seconds to bring to the host and widen. Only the plain case is
    settled here: an output with a NaN, an infinity or an extreme size is left for the host.
    """
    pairs = dict(enumerate(zip(actual, expected, strict=True)))
    large = {i: pair for i, pair in pairs.items() if all(map(_is_large_on_device, pair))}
    found = jax.device_get(_distances_and_norms(large)) if large else {}
    return {
        index: float(apart / size)
        for index, (apart, size) in found.items()
        if np.isfinite(apart) and SMALLEST_NORM_ON_DEVICE < size < math.inf
    }


def _error_on_host(index: int, a: np.ndarray, b: np.ndarray) -> float:
    if not is_float(b):
        if not np.array_equal(a, b):
            raise WrongAnswerError(f"output {index} differs")
        return 0.0
    a, b = widened(a), widened(b)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], True) or not np.isfinite(a[finite]).all():
        raise WrongAnswerError(f"output {index} differs in where it is not finite")
    apart, size = distance(a, b), norm(b)
    return apart and (apart / size if size else math.inf)


def relative_errors(actual: Sequence[Array], expected: Sequence[Array]) -> list[float]:
    """Each output's error over its norm. A difference that no rounding can make is an error."""
    if [(a.shape, a.dtype) for a in actual] != [(b.shape, b.dtype) for b in expected]:
        raise WrongAnswerError("the outputs differ in number, shape or dtype")
    settled = _errors_on_device(actual, expected)
    return [
        settled[i] if i in settled else _error_on_host(i, np.asarray(a), np.asarray(b))
        for i, (a, b) in enumerate(zip(actual, expected, strict=True))
    ]


def off_by(index: int, error: float) -> WrongAnswerError:
    how = f"is off by {error:.2g} of its norm" if error < math.inf else "should be zero"
    return WrongAnswerError(f"output {index} {how}")


def require_agreement(
    actual: Sequence[Array], expected: Sequence[Array], dtype: DTypeLike | None = None
) -> float:
    """The largest error of any output, relative to its norm. `dtype` is the one computed in."""
    errors = relative_errors(actual, expected)
    for index, error in enumerate(errors):
        if error and error > tolerance(dtype or expected[index].dtype):
            raise off_by(index, error)
    return max(errors, default=0.0)


def facts_of(leaves: Sequence[np.ndarray], error: float) -> dict[str, float]:
    is_finite = all(np.isfinite(leaf).all() for leaf in leaves)
    return {"error": error} | ({} if is_finite else {"finite": False})


class AgreesWithFirst:
    """A check that takes the first output that it is shown as the reference.

    The large leaves of that output stay in the device's memory for as long as the check does.
    """

    def __init__(
        self, dtype: DTypeLike | None = None, view: Callable[..., object] = lambda output: output
    ) -> None:
        self.dtype, self.view = dtype, view
        self.reference: list[Array] | None = None
        self._facts: dict[str, float] = {}

    def __call__(self, output: object) -> dict[str, float]:
        leaves = [
            leaf if _is_large_on_device(leaf) else np.array(_plain(leaf))
            for leaf in jax.tree.leaves(self.view(output))
        ]
        if self.reference is None:
            require_something_to_check(on_host := to_host(leaves))
            # An output that agrees with it is finite in just the same places.
            self.reference, self._facts = leaves, facts_of(on_host, 0.0)
        return self._facts | {"error": require_agreement(leaves, self.reference, self.dtype)}
