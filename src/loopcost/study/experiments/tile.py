"""The tile kernel, timed on the device at hand: compiled on a GPU, and else interpreted.

It is the kernel of https://github.com/jax-ml/jax/issues/20909. The sweep "protocol" times it as
that issue does, with its input drawn inside the timed function.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from loopcost.measure.bench import Entry
from loopcost.measure.large_array import LargeArray
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import tile, tile_answer
from loopcost.workloads.mosaic import mosaic_kernel
from loopcost.workloads.tile import Tiling

SIZES_IN_THE_ISSUE = (256, 2048, 8192, 16384, 32768, 65536)
BATCH_IN_THE_ISSUE, LARGEST_T, ROWS_TO_CHECK_IN_FLOAT32 = 512, 1 << 20, 8192
BOTH_LOOPS = [Variant("Python loop"), Variant("fori_loop")]
FLOAT32_SCALAR, SCALAR, COPY = map(Variant, ("float32 scalar carry", "scalar carry", "copy"))
MAIN_CONTROLS = [*BOTH_LOOPS, Variant("fori_loop from tile"), SCALAR, FLOAT32_SCALAR, COPY]
CONTROLS = [*map(Variant, tile.PROGRAMS), Variant("fori_loop", unroll=2)]
KERNELS = {"Triton": tile.triton_kernel, "Mosaic GPU": mosaic_kernel}


def unrolled(factors: Iterable[int], steps: int) -> list[Variant]:
    return [
        Variant("loopcost fori_loop", unroll=k) for k in sorted({min(k, steps) for k in factors})
    ]


def tiling_of(plan: Plan) -> Tiling:
    return Tiling(
        **{name: getattr(plan, name) or size for name, size in asdict(tile.THREAD).items()}
    )


def sizes_of(plan: Plan, usual: Iterable[int]) -> list[int]:
    """The values of T that the user asked for, or else the usual ones that the tiles divide."""
    tiling, usual = tiling_of(plan), list(usual)
    whole = [T for T in usual if T % tiling.block_rows == T % tiling.step_rows == 0]
    sizes = sorted(plan.sizes or whole or usual)
    for T in sizes:
        tiling.steps(T)
    if sizes[-1] > LARGEST_T:
        raise ValueError(f"T may be at most {LARGEST_T:,}, not {sizes[-1]:,}")
    return sizes


def points(plan: Plan) -> Iterator[Point]:
    tiling = tiling_of(plan)
    sizes = sizes_of(
        plan,
        plan.pick((256, 1024), SIZES_IN_THE_ISSUE[: None if plan.gpu else 4], SIZES_IN_THE_ISSUE),
    )
    # Beyond this, written-out controls take minutes to build, and the interpreter seconds a call.
    moderate = [T for T in sizes if T <= 16384] or sizes[:1]
    dtype = plan.dtype or ("float16" if plan.gpu else "float32")
    # The interpreter takes the Triton kernel on any JAX.
    backend = "Mosaic GPU" if plan.gpu and not plan.triton else "Triton"

    def batch(T: int, copies: int) -> int:
        """The issue's batch, halved until the card holds that many copies of the input."""
        size, row_bytes = (
            BATCH_IN_THE_ISSUE,
            copies * T * tiling.columns * jnp.dtype(dtype).itemsize,
        )
        while size > 1 and size * row_bytes > (plan.device_bytes or 0):
            size //= 2
        return plan.batch or (size if plan.gpu else 1)

    def point(
        sweep: str,
        T: int,
        variants: list[Variant],
        priority: Priority,
        repeat: int = 0,
        **other: object,
    ) -> Point:
        usual = {
            "batch": batch(sizes[-1], 3),
            "backend": backend,
            "dtype": dtype,
            **asdict(tiling),
        }
        params = {"sweep": sweep, "T": T, **usual, **other, "variants": variants}
        # Compile time against T is one of the issue's results.
        return Point(params, priority, repeat, side_by_side=sweep != "length")

    def against_length(T: int, priority: Priority, repeat: int = 0) -> Point:
        more = [] if plan.gpu else [*unrolled([3], tiling.steps(T)), COPY]
        return point("length", T, [*BOTH_LOOPS, FLOAT32_SCALAR, *more], priority, repeat)

    T = moderate[-1]
    every = (1, 2, 3, 4, 8, 16, 32, 64, 128, T)
    factors = plan.unrolls or plan.pick(
        (1, 3), every[::2], (1, 2, 4, 16, 64) if plan.gpu else every
    )
    yield point(
        "unroll", T, [BOTH_LOOPS[0], *unrolled(factors, tiling.steps(T))], Priority.KERNEL_ENDS
    )
    for size in reversed(sizes):
        yield against_length(size, Priority.KERNEL_ENDS.or_middle(size, sizes))
    if plan.profile == "smoke":
        return
    controls = point("controls", T, CONTROLS, Priority.CONTROLS)
    yield from controls.in_parts(5 if plan.gpu else None)
    # Mosaic GPU's interpreter simulates every thread, so it checks a small size and times nothing.
    if backend == "Triton":
        size = T if plan.gpu else sizes[0]
        yield point("mosaic", size, MAIN_CONTROLS, Priority.MOSAIC, backend="Mosaic GPU")
    for size in reversed(sizes if plan.gpu else moderate):
        priority = Priority.PROTOCOL if plan.gpu else Priority.MAIN
        yield point("protocol", size, BOTH_LOOPS, priority, batch=batch(size, 9))
    if plan.full:
        yield point("overflow", sizes[-1], [SCALAR], Priority.REST, dtype="float16", batch=1)
        for other in ("float16", "bfloat16", "float32"):
            size = max([size for size in moderate if size <= 8192] or moderate)
            yield point(
                "dtype", size, [*BOTH_LOOPS, FLOAT32_SCALAR, COPY], Priority.REST, dtype=other
            )
        yield from (against_length(sizes[-1], Priority.REST, repeat) for repeat in (1, 2))


def work(
    plan: Plan,
    sweep: str,
    T: int,
    batch: int,
    backend: str,
    dtype: str,
    variants: list[Variant],
    part: int = 0,
    **sizes: int,
) -> Timings:
    plan.require_pallas(backend)
    interpret, tiling = not plan.gpu, Tiling(**sizes)
    shape = (batch, T, tiling.columns)
    x = None if sweep == "protocol" else LargeArray(partial(tile.normal_input, shape, dtype), 2)

    def kernel(variant: Variant, x: jax.Array) -> jax.Array:
        return KERNELS[backend](tile.program(variant), interpret, tiling)(x)

    def check(variant: Variant, output: jax.Array) -> dict[str, float]:
        # A sum that overflows 16 bits proves nothing, so the kernel is also checked in float32.
        if x is None or dtype != "float32":
            rows = (
                T
                if T % ROWS_TO_CHECK_IN_FLOAT32 or ROWS_TO_CHECK_IN_FLOAT32 % tiling.step_rows
                else ROWS_TO_CHECK_IN_FLOAT32
            )
            in_float32 = tile.normal_input((1, rows, tiling.columns), "float32")
            tile_answer.check(
                variant, in_float32, jax.jit(partial(kernel, variant))(in_float32), tiling
            )
        if x is None:
            return {"overflow": float(np.mean(~np.isfinite(np.float32(output))))}
        return tile_answer.check(variant, x.array, output, tiling)

    def entry(variant: Variant) -> Entry:
        run = partial(kernel, variant)
        function = tile.thread_protocol(run, shape, dtype) if x is None else run
        argument = jax.random.key(0) if x is None else x
        return Entry(function, (argument,), partial(check, variant), {"interpreted": interpret})

    timed = sweep != "overflow" and not (interpret and backend == "Mosaic GPU")
    return Timings({variant: entry(variant) for variant in variants}, timed)
