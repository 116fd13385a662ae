"""The device's own constants: its bandwidth, its products, and what a call and a step cost."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.large_array import LargeArray
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point, Priority

NO_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
COPIES = 16
"""The copies in one call, so many that dispatching the call is a small part of its time."""
TINY_BYTES = 1024


def points(plan: Plan) -> Iterator[Point]:
    point = partial(Point, priority=Priority.CEILINGS, side_by_side=True)
    large = plan.gpu and plan.profile != "smoke"
    # A Hopper card's L2 cache is two halves, and one of them must hold an input and two outputs.
    sizes = {"in cache": (plan.l2_mib << 20) // 8, "out of cache": 512 << 20}
    if not large:
        sizes = {"in cache": 128 << 10, "out of cache": plan.pick(4, 128, 128) << 20}
    for place, size in sizes.items():
        yield point({"sweep": "copy", "place": place, "n": size})
    dtype = "float16" if plan.gpu else "float32"
    yield point({"sweep": "product", "n": 8192 if large else 512, "dtype": dtype})
    yield point({"sweep": "call", "n": TINY_BYTES})

    counts = plan.pick((1, 8), (1, 8, 32), (1, 2, 4, 8, 16, 32))
    variants = [Variant(loop, kernels=k) for loop in LOOPS for k in counts]
    params = {"sweep": "steps", "n": 200, "variants": variants}
    yield point(params | {"graphs": plan.gpu})
    if plan.gpu:
        yield point(params | {"graphs": False}, env=NO_GRAPHS)


def tiny_kernels(count: int, x: jax.Array) -> jax.Array:
    """So many kernels that do almost nothing. Barriers keep them from being fused into one."""
    for _ in range(count):
        x = lax.optimization_barrier(0.5 * x + 1)
    return x


def scanned(kernels: int, n: int, x: jax.Array, _: jax.Array) -> jax.Array:
    return lax.scan(lambda x, _: (tiny_kernels(kernels, x), None), x, length=n)[0]


def until_told(kernels: int, n: int, x: jax.Array, end: jax.Array) -> jax.Array:
    """A loop of tiny kernels whose end is an argument, so that the compiler cannot count its
    trips."""
    return lax.fori_loop(0, end, lambda _, x: tiny_kernels(kernels, x), x)


def under_cond(kernels: int, n: int, x: jax.Array, end: jax.Array) -> jax.Array:
    def step(i: jax.Array, x: jax.Array) -> jax.Array:
        return lax.cond(i < end, partial(tiny_kernels, kernels), lambda x: x, x)

    return lax.fori_loop(0, n, step, x)


LOOPS = {"scan": scanned, "while_loop": until_told, "cond": under_cond}


def copies_in_a_loop(x: jax.Array) -> jax.Array:
    """Copies made by a loop.

    The first stands outside it, or XLA would copy the argument for the carry.
    """
    return lax.fori_loop(1, COPIES, lambda _, x: tiny_kernels(1, x), tiny_kernels(1, x))[:8]


def copies_written_out(x: jax.Array) -> jax.Array:
    """Copies in one CUDA graph, where a loop would make two launches for a microsecond of
    copying."""
    return tiny_kernels(COPIES, x)[:8]


def _copy(plan: Plan, size: int, place: str) -> Timings:
    is_short = place == "in cache"
    copies = copies_written_out if plan.gpu and is_short else copies_in_a_loop

    def entry(size: int) -> Entry:
        x = LargeArray(lambda: jnp.ones(size // 4, jnp.float32), copies=3)
        return Entry(copies, (x,), AgreesWithFirst(), {"bytes_moved": 2 * size * COPIES})

    # The cache's speed shows only in what a copy takes beyond this control.
    control = {"launches alone": entry(TINY_BYTES)} if is_short else {}
    return Timings({"copy": entry(size), **control})


def _product(n: int, dtype: str) -> Timings:
    # Random, since a card multiplies zeros and ones with less power, and so at a higher clock.
    x = LargeArray(lambda: jax.random.normal(jax.random.key(0), (n, n), dtype), copies=4)
    check = AgreesWithFirst(view=lambda product: product[:8])
    return Timings({"product": Entry(jnp.matmul, (x, x), check, {"flops": 2 * n**3})})


def work(
    plan: Plan,
    sweep: str,
    n: int,
    place: str = "",
    dtype: str = "float32",
    graphs: bool = False,
    variants: list[Variant] | None = None,
) -> Timings:
    if sweep == "copy":
        return _copy(plan, n, place)
    if sweep == "product":
        return _product(n, dtype)
    args, check = (jnp.zeros(256), jnp.int32(n)), AgreesWithFirst()
    if sweep == "call":
        return Timings({"one tiny kernel": Entry(partial(tiny_kernels, 1), args[:1], check)})
    return Timings(
        {
            v: Entry(partial(LOOPS[v.family], int(v.options["kernels"]), n), args, check)
            for v in variants or ()
        }
    )
