"""jax-ml/jax#20909 and its fix, on Mosaic GPU. Needs only JAX 0.11 or newer.

A card needs compute capability 8.0. Without one the kernel is small, and interpreted.
"""

import timeit

import jax
import jax.numpy as jnp
from jax.experimental.pallas import ds
from jax.experimental.pallas import mosaic_gpu as plgpu

BATCH, T, interpret = 1, 256, plgpu.InterpretGPUParams()
if jax.default_backend() == "gpu":
    BATCH, T, interpret = 64, 65536, False
LAYOUT = plgpu.Layout.WG_STRIDED((128, 64), vec_size=8)


def spread(value, tile):
    return plgpu.layout_cast(jnp.full_like(tile, value), LAYOUT)


def python_loop(tile, n):
    total = spread(0, tile)
    for j in range(n):
        total += tile.sum() + j
    return total


def fori_loop(tile, n):
    return jax.lax.fori_loop(0, n, lambda j, total: total + (tile.sum() + j), spread(0, tile))


def the_fix(tile, n):  # Carry only what changes, and broadcast it after the loop.
    tile_sum = tile.sum()
    return spread(jax.lax.fori_loop(0, n, lambda j, t: t + (tile_sum + j), jnp.float32(0)), tile)


def launch(body, x, interpret=interpret):
    def kernel(x_ref, y_ref):
        where = jax.lax.axis_index("batch"), ds(jax.lax.axis_index("tile") * 128, 128)
        y_ref[where] = body(plgpu.layout_cast(x_ref[where], LAYOUT), x.shape[1] // 64)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[0], x.shape[1] // 128),
        grid_names=("batch", "tile"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(x)


if __name__ == "__main__":
    x, expected = jax.random.normal(jax.random.key(0), (BATCH, T, 64)), None
    where = f"{jax.devices()[0].device_kind}{', interpreted' if interpret else ''}"
    for body in (python_loop, fori_loop, the_fix):
        run = jax.jit(lambda x, body=body: launch(body, x))
        expected = run(x) if expected is None else expected
        assert jnp.allclose(run(x), expected, rtol=1e-3, atol=T / 1000)
        seconds = min(timeit.repeat(lambda run=run: run(x).block_until_ready(), number=1, repeat=5))
        print(f"{body.__name__:12}{1e3 * seconds:8.2f} ms on {where}")
