"""The kernel of jax-ml/jax#20909, and controls that each change one thing in it.

Each program takes some rows of X as its tile. It adds the scalar sum(tile) + j to an accumulator of
the tile's shape, for j = 0 .. n - 1, and stores the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from loopcost.loops.fori_loop import fori_loop
from loopcost.measure.variant import Variant
from loopcost.workloads.backends import triton_params
from loopcost.workloads.shapes import Tiling

PROTOCOL_REPEATS = 16

Spread = Callable[[jax.typing.ArrayLike], jax.Array]
"""Makes a tile that is full of one scalar, which each back end writes in its own way."""
ForiLoop = Callable[..., jax.Array]
Program = Callable[[jax.Array, int, Spread], jax.Array]
"""A kernel's work, from the input tile and the number of steps to the output tile."""


THREAD = Tiling()


def python_loop(lower: int, upper: int, body: Any, carry: Any) -> Any:
    for j in range(lower, upper):
        carry = body(j, carry)
    return carry


def from_zeros(tile: jax.Array, n: int, spread: Spread, loop: ForiLoop) -> jax.Array:
    return loop(0, n, lambda j, total: total + (tile.sum() + j), spread(0))


def from_tile(tile: jax.Array, n: int, spread: Spread, loop: ForiLoop) -> jax.Array:
    return loop(0, n, lambda j, total: total + (tile.sum() + j), tile)


def hoisted_sum(tile: jax.Array, n: int, spread: Spread) -> jax.Array:
    tile_sum = tile.sum()
    return lax.fori_loop(0, n, lambda j, total: total + (tile_sum + j), spread(0))


def scalar_carry(tile: jax.Array, n: int, spread: Spread) -> jax.Array:
    tile_sum = tile.sum()
    return spread(
        lax.fori_loop(0, n, lambda j, total: total + (tile_sum + j), jnp.zeros_like(tile_sum))
    )


def float32_scalar_carry(tile: jax.Array, n: int, spread: Spread) -> jax.Array:
    """The rewrite to copy: it also spares the slow conversion of j to a 16-bit float."""
    tile_sum = tile.astype(jnp.float32).sum()
    return spread(lax.fori_loop(0, n, lambda j, total: total + (tile_sum + j), jnp.float32(0)))


def closed_form(tile: jax.Array, n: int, spread: Spread) -> jax.Array:
    return spread(n * tile.astype(jnp.float32).sum() + n * (n - 1) / 2)


def unused_index(tile: jax.Array, n: int, spread: Spread) -> jax.Array:
    """The same loop with the mean of j in place of j, which gives the same result and reads no
    index."""
    return lax.fori_loop(0, n, lambda _, total: total + (tile.sum() + (n - 1) / 2), spread(0))


PROGRAMS: dict[str, Program] = {
    "Python loop": partial(from_zeros, loop=python_loop),
    "fori_loop": partial(from_zeros, loop=lax.fori_loop),
    "Python loop from tile": partial(from_tile, loop=python_loop),
    "fori_loop from tile": partial(from_tile, loop=lax.fori_loop),
    "hoisted sum": hoisted_sum,
    "unused index": unused_index,
    "scalar carry": scalar_carry,
    "float32 scalar carry": float32_scalar_carry,
    "closed form": closed_form,
    "copy": lambda tile, n, spread: tile,
}


STARTS_FROM_TILE = ("Python loop from tile", "fori_loop from tile", "copy")
TAKES_NO_STEPS = ("copy",)
LOOPS: dict[str, Callable[..., Any]] = {
    "Python loop": python_loop,
    "fori_loop": lax.fori_loop,
    "loopcost fori_loop": fori_loop,
}


def loop(variant: Variant) -> Callable[..., Any]:
    return partial(LOOPS[variant.family], **variant.options)


def program(variant: Variant) -> Program:
    if variant.family in LOOPS:
        return partial(from_zeros, loop=loop(variant))
    return PROGRAMS[variant.family]


def triton_kernel(
    program: Program, interpret: bool, tiling: Tiling = THREAD
) -> Callable[[jax.Array], jax.Array]:
    """A function of X, of shape (batch, T, columns), launched as in the thread."""

    def kernel(x_ref: Any, y_ref: Any) -> None:
        rows = pl.ds(pl.program_id(0) * tiling.block_rows, tiling.block_rows)
        tile = x_ref[rows, :]
        y_ref[rows, :] = program(tile, tiling.steps(x_ref.shape[0]), partial(jnp.full_like, tile))

    def launch(x: jax.Array) -> jax.Array:
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(len(x) // tiling.block_rows,),
            compiler_params=triton_params(interpret),
            interpret=interpret,
        )(x)

    return jax.vmap(launch)


def thread_protocol(kernel: Any, shape: tuple[int, ...], dtype: str) -> Callable[[Any], jax.Array]:
    """What the thread timed: 16 rounds of drawing X from one key, the kernel, and a mean."""

    def rounds(key: jax.Array) -> jax.Array:
        def once(carry: None, _: None) -> Any:
            return carry, kernel(jax.random.normal(key, shape, dtype)).mean()

        return lax.scan(once, None, length=PROTOCOL_REPEATS)[1]

    return rounds


@partial(jax.jit, static_argnums=(0, 1))
def normal_input(shape: tuple[int, int, int], dtype: str) -> jax.Array:
    """The kernel's input, drawn a row of the batch at a time so that nothing larger is ever
    held."""
    keys = jax.random.split(jax.random.key(0), shape[0])
    return lax.map(lambda key: jax.random.normal(key, shape[1:], dtype), keys)
