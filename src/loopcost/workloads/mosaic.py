"""The tile kernel on Mosaic GPU, the back end that replaces Triton."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from loopcost.workloads import backends
from loopcost.workloads.tile import THREAD, Program, Tiling


def mosaic_kernel(
    program: Program, interpret: bool, tiling: Tiling = THREAD
) -> Callable[[jax.Array], jax.Array]:
    """As `tile.triton_kernel`. Raises NotImplementedError where JAX lacks what it needs."""
    plgpu = backends.mosaic_gpu()
    rows = tiling.block_rows
    layout = plgpu.Layout.WG_STRIDED((rows, tiling.columns), vec_size=8)

    def kernel(x_ref: Any, y_ref: Any) -> None:
        where = (lax.axis_index("batch"), pl.ds(lax.axis_index("tile") * rows, rows))
        tile = plgpu.layout_cast(x_ref[where], layout)

        def spread(value: Any) -> jax.Array:
            return plgpu.layout_cast(jnp.full_like(tile, value), layout)

        y_ref[where] = program(tile, tiling.steps(x_ref.shape[1]), spread)

    def launch(x: jax.Array) -> jax.Array:
        return plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(x.shape[0], x.shape[1] // rows),
            grid_names=("batch", "tile"),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=interpret and plgpu.InterpretGPUParams(),
        )(x)

    return launch
