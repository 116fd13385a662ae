"""One operation on a small matrix, in an otherwise trivial loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from loopcost.workloads.filters import Problem
from loopcost.workloads.recurrent import random_array


def _dominant(h: jax.Array) -> jax.Array:
    """A matrix with a dominant diagonal, which is well conditioned if each element of `h` is within
    1."""
    return h + (len(h) + 1) * jnp.eye(len(h))


def _histogram(h: jax.Array) -> jax.Array:
    """As many bins as `h` has elements, each of which is added to one."""
    bins = (jnp.arange(h.size) * 7 + (h[0, 0] > 2)) % h.size
    return h.ravel().at[bins].add(h.ravel()).reshape(h.shape)


def _tridiagonal_solve(h: jax.Array) -> jax.Array:
    """One system, with as many unknowns as `h` has elements."""
    x = h.ravel()
    return lax.linalg.tridiagonal_solve(x, x + 4, x, x[:, None]).reshape(h.shape)


OPERATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda h: h,
    "product": lambda h: h @ h / len(h),
    "Cholesky": lambda h: jnp.linalg.cholesky(_dominant(h)),
    "triangular solve": lambda h: solve_triangular(_dominant(h), h),
    "solve": lambda h: jnp.linalg.solve(_dominant(h), h),
    "QR": lambda h: jnp.linalg.qr(_dominant(h))[0],
    "tridiagonal solve": _tridiagonal_solve,
    "sort": jnp.sort,
    "histogram": _histogram,
    "setting rows": lambda h: h.at[jnp.arange(len(h))[::-1] + (h[0, 0] > 2)].set(h),
}


def one_operation(operation: str, n: int, size: int) -> Problem:
    def loss(weights: jax.Array) -> jax.Array:
        def step(h: jax.Array, _: None) -> tuple[jax.Array, None]:
            return jnp.tanh(weights * OPERATIONS[operation](h) + 0.1), None

        return lax.scan(step, weights, length=n)[0].sum()

    return Problem(loss, (jnp.tanh(random_array(0, size, size)),))
