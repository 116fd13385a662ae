"""The tile kernel, compiled for GPUs at the thread's batch, with its instructions counted."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import jax

from loopcost.measure.variant import Variant
from loopcost.study.experiments import Jobs, _compiled
from loopcost.study.experiments import tile as timed
from loopcost.study.experiments.tile import BOTH_LOOPS, FLOAT32_SCALAR
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads import tile

THREAD_CARD = "RTX A6000"


def points(plan: Plan) -> Iterator[Point]:
    tiling, sizes = timed.tiling_of(plan), timed.sizes_of(plan, timed.SIZES_IN_THE_ISSUE)
    usual = {"batch": plan.batch or timed.BATCH_IN_THE_ISSUE, "backend": "Triton", **asdict(tiling)}
    usual |= {"dtype": plan.dtype or "float16"}

    def point(sweep: str, card: str, T: int, variants: list[Variant], **other: str) -> Point:
        params = {"sweep": sweep, "card": card, "T": T, **usual, **other, "variants": variants}
        # Compile time against T is a result, and Mosaic GPU dumps its code through the environment.
        alone = sweep in ("length", "mosaic")
        return Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=not alone)

    if plan.profile == "smoke" and not plan.resized:
        return
    for T in sizes if plan.profile != "smoke" else timed.sizes_of(plan, (256, 1024)):
        yield point("length", THREAD_CARD, T, [*BOTH_LOOPS, FLOAT32_SCALAR])
    if plan.profile == "smoke" or not (plan.full or plan.resized):
        return
    T = max([T for T in sizes if T <= 16384] or sizes[:1])
    unrolled = timed.unrolled(plan.unrolls or (1, 3, 8, 32, 128, T), tiling.steps(T))
    yield point("controls", THREAD_CARD, T, timed.CONTROLS)
    yield point("unroll", THREAD_CARD, T, unrolled)
    if plan.full:
        for dtype in ("bfloat16", "float32"):
            yield point("dtype", THREAD_CARD, T, [*BOTH_LOOPS, FLOAT32_SCALAR], dtype=dtype)
        for card in ("A100", "H100"):
            for size in sizes[-1 if card == "A100" else -3 :]:
                yield point("cards", card, size, [*BOTH_LOOPS, FLOAT32_SCALAR])
        more = [Variant("hoisted sum"), *timed.unrolled([3], tiling.steps(T))]
        yield point("mosaic", "H100", T, [*timed.MAIN_CONTROLS, *more], backend="Mosaic GPU")


def work(
    plan: Plan,
    sweep: str,
    card: str,
    T: int,
    batch: int,
    backend: str,
    dtype: str,
    variants: list[Variant],
    **sizes: int,
) -> Jobs:
    tiling = tile.Tiling(**sizes)
    x = jax.ShapeDtypeStruct((batch, T, tiling.columns), dtype)

    def kernel(variant: Variant, x: jax.Array) -> jax.Array:
        return timed.KERNELS[backend](tile.program(variant), False, tiling)(x)

    jobs = {v: _compiled.kernel(card, partial(kernel, v), x) for v in variants}
    return Jobs(jobs, "compiled")
