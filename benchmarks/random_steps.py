"""A search for loops that `fuse` makes slower: random mixes of algebra and costly functions."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from loopcost.study.experiments import Timings, _fusing
from loopcost.study.plan import Plan, Point
from loopcost.workloads.catalogue import LAX_SCAN
from loopcost.workloads.filters import Problem
from loopcost.workloads.recurrent import random_array

STEPS = 200
ROWS, COLUMNS, BATCHES = (2, 3, 5, 6, 7, 9, 11, 13, 15, 19), (1, 3, 30, 100, 400), (0, 0, 0, 5, 60)


def _square(h: jax.Array, w: jax.Array) -> jax.Array:
    """A well-conditioned matrix that changes from step to step."""
    return w * jnp.cos(h[:, :1].real) + 2 * jnp.eye(len(w))


def _definite(h: jax.Array, w: jax.Array) -> jax.Array:
    return _square(h, w) @ _square(h, w).conj().T


LINKS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "product": lambda h, w: w @ h,
    "product of sines": lambda h, w: w @ jnp.sin(h),
    "product of powers": lambda h, w: jnp.exp(-abs(w * h[0, 0])) @ abs(h) ** 1.5 / len(w) + 0 * h,
    "Gram matrix": lambda h, w: jnp.sin(h @ h.conj().T / h.shape[1]) @ h / len(w),
    "solve": lambda h, w: jnp.linalg.solve(_square(h, w), h),
    "inverse": lambda h, w: jnp.linalg.inv(_square(h, w)) @ h,
    "determinant": lambda h, w: h * jnp.linalg.slogdet(_square(h, w))[1] / len(w),
    "Cholesky": lambda h, w: jnp.linalg.cholesky(_definite(h, w)) @ h / 3,
    "triangular solve": lambda h, w: solve_triangular(_square(h, w), jnp.sin(h)),
    "QR": lambda h, w: jnp.linalg.qr(_square(h, w))[0] @ h,
    "sort": lambda h, w: h + jnp.sort(jnp.cos(h.real), axis=0) / 9,
    "gamma": lambda h, w: h * jax.scipy.special.gammaln(3 + abs(h)) / 3,
    "logarithm": lambda h, w: h * jnp.log1p(abs(h)),
}


def points(plan: Plan) -> Iterator[Point]:
    for seed in range(plan.pick(1, 10, 240)):
        draw = np.random.default_rng(seed).choice
        rows = int(draw(ROWS))
        params = {
            "loop": ", ".join(draw(list(LINKS), draw([1, 1, 2, 3]))),
            "size": rows,
            "columns": int(draw([rows, rows, *COLUMNS])),
            "batch": int(draw(BATCHES)),
            "dtype": str(draw(["float32", "float32", "complex64"])),
            "of": str(draw(["value", "value", "gradient"])),
        }
        yield Point(params | {"trial": seed}, side_by_side=True)


def problem(loop: str, size: int, columns: int, batch: int, dtype: str) -> Problem:
    def of_one(w: jax.Array, start: jax.Array) -> jax.Array:
        def step(h: jax.Array, _: None) -> tuple[jax.Array, None]:
            for name in loop.split(", "):
                h = LINKS[name](h, w)
            return start + 0.2 * h, None

        return abs(lax.scan(step, start, length=STEPS // (10 if batch else 1))[0]).mean()

    def of_a_batch(w: jax.Array, starts: jax.Array) -> jax.Array:
        return jax.vmap(of_one, (None, 0))(w, starts).mean()

    def drawn(seed: int, *shape: int) -> jax.Array:
        real, imaginary = random_array(seed, 2, *shape, scale=0.3)
        return real + 1j * imaginary if dtype == "complex64" else real

    w = drawn(0, size, size) / size**0.5
    if batch:
        return Problem(of_a_batch, (w, drawn(1, batch, size, columns)))
    return Problem(of_one, (w, drawn(1, size, columns)))


def work(
    plan: Plan, loop: str, size: int, columns: int, batch: int, dtype: str, of: str, trial: int
) -> Timings:
    found = problem(loop, size, columns, batch, dtype)
    return Timings(_fusing.entries(found, [LAX_SCAN, _fusing.fused_for(plan.gpu)], of))
