"""The device's own constants: its bandwidth, its rate of products, and what a tiny step costs."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.plan import Plan, Point, Priority

NO_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
COPIES = 16
"""In one call, so that dispatching the call is a small part of its time."""


def points(plan: Plan) -> Iterator[Point]:
    point = partial(Point, priority=Priority.CEILINGS, side_by_side=True)
    large = plan.gpu and plan.profile != "smoke"
    # Two arrays of the smaller size fit in any card's L2 cache, and of the larger in none's.
    sizes = {"in cache": 2 << 20, "out of cache": 512 << 20}
    if not large:
        sizes = {"in cache": 128 << 10, "out of cache": plan.pick(4, 128, 128) << 20}
    for place, size in sizes.items():
        yield point({"sweep": "copy", "place": place, "n": size})
    dtype = "float16" if plan.gpu else "float32"
    yield point({"sweep": "product", "n": 8192 if large else 512, "dtype": dtype})

    counts = plan.pick((1, 8), (1, 8, 32), (1, 2, 4, 8, 16, 32))
    variants = [Variant(loop, kernels=k) for loop in LOOPS for k in counts]
    params = {"sweep": "steps", "n": 200, "variants": variants}
    yield point(params | {"graphs": plan.gpu})
    if plan.gpu:
        yield point(params | {"graphs": False}, env=NO_GRAPHS)


def tiny_kernels(count: int, x: jax.Array) -> jax.Array:
    """The barriers keep them from being fused into one."""
    for _ in range(count):
        x = lax.optimization_barrier(0.5 * x + 1)
    return x


def scanned(kernels: int, n: int, x: jax.Array, _: jax.Array) -> jax.Array:
    return lax.scan(lambda x, _: (tiny_kernels(kernels, x), None), x, length=n)[0]


def until_told(kernels: int, n: int, x: jax.Array, end: jax.Array) -> jax.Array:
    """The end is an argument, so the compiler cannot count the trips."""
    return lax.fori_loop(0, end, lambda _, x: tiny_kernels(kernels, x), x)


def under_cond(kernels: int, n: int, x: jax.Array, end: jax.Array) -> jax.Array:
    def step(i: jax.Array, x: jax.Array) -> jax.Array:
        return lax.cond(i < end, partial(tiny_kernels, kernels), lambda x: x, x)

    return lax.fori_loop(0, n, step, x)


LOOPS = {"scan": scanned, "while_loop": until_told, "cond": under_cond}


def _copy(bench: Bench, size: int) -> list[Record]:
    x = bench.make(lambda: jnp.ones(size // 4), 3 * size, "a copy")

    def copies(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, COPIES, lambda _, x: tiny_kernels(1, x), x)[:8]

    facts = {"bytes_moved": 2 * size * COPIES}
    return bench.compare({"copy": Entry(copies, (x,), AgreesWithFirst(), facts)})


def _product(bench: Bench, n: int, dtype: str) -> list[Record]:
    # Random, since a card multiplies zeros and ones with less power, and so at a higher clock.
    x = bench.make(lambda: jax.random.normal(jax.random.key(0), (n, n), dtype), 8 * n * n, "X")
    check = AgreesWithFirst(view=lambda product: product[:8])
    return bench.compare({"product": Entry(jnp.matmul, (x, x), check, {"flops": 2 * n**3})})


def measure(
    bench: Bench,
    sweep: str,
    n: int,
    place: str = "",
    dtype: str = "float32",
    graphs: bool = False,
    variants: list[Variant] | None = None,
) -> list[Record]:
    if sweep == "copy":
        return _copy(bench, n)
    if sweep == "product":
        return _product(bench, n, dtype)
    args, check = (jnp.zeros(256), jnp.int32(n)), AgreesWithFirst()
    return bench.compare(
        {
            v: Entry(partial(LOOPS[v.family], int(v.options["kernels"]), n), args, check)
            for v in variants or ()
        }
    )
