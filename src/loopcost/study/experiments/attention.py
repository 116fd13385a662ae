"""Flash attention against T and unroll, timed beside `jax.nn.dot_product_attention`."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import attention


def points(plan: Plan) -> Iterator[Point]:
    sizes = plan.pick((256,), (1024,), (1024, 4096, 16384) if plan.gpu else (1024, 2048, 4096))
    unrolls = plan.unrolls or plan.pick(
        (1, 3), (1, 2, 4), (1, 2, 4) if plan.gpu else (1, 2, 4, 8, 16)
    )
    for T in sizes:
        batch, dtype = (max((1 << 18) // T, 1), "float16") if plan.gpu else (1, "float32")
        yield Point(
            {"T": T, "batch": batch, "dtype": dtype, "unrolls": list(unrolls)},
            Priority.ATTENTION if plan.gpu else Priority.REST,
            side_by_side=True,
        )


def work(plan: Plan, T: int, batch: int, dtype: str, unrolls: list[int]) -> Timings:
    plan.require_pallas("Triton")
    interpret = not plan.gpu
    qkv = tuple(jax.random.normal(jax.random.key(0), (3, batch, T, attention.HEAD), dtype))

    agrees = AgreesWithFirst(dtype, view=lambda output: output[-1:].astype(jnp.float32))

    def check(output: jax.Array) -> dict[str, float]:
        if agrees.reference is None:  # For the last sequence alone, so that T by T scores fit.
            agrees(attention.reference(*(x[-1:].astype(jnp.float32) for x in qkv)))
        return agrees(output)

    variants = {
        Variant("flash attention", unroll=k): Entry(
            attention.flash_attention(k, interpret), qkv, check, {"interpreted": interpret}
        )
        for k in sorted({1, *unrolls})
    }
    for implementation in () if interpret else ("xla", "cudnn"):
        reference = partial(attention.reference, implementation=implementation)
        variants[Variant("dot_product_attention", implementation=implementation)] = Entry(
            reference, qkv, check
        )
    return Timings(variants)
