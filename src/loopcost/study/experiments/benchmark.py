"""`loopcost.scan` against stock JAX's recipes and against Equinox, by default and tuned."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments._scans import (
    DEFAULT,
    EQUINOX,
    GPU_PART,
    PLAIN,
    PYTHON,
    STOCK,
    TWO_LEVELS,
    transformer_size,
    unrolled,
    workload,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.strategies import strategy

DEFAULTS = [EQUINOX, DEFAULT, PLAIN, STOCK, TWO_LEVELS]
AMPLE_BYTES = 1 << 40
ours, binomial = partial(Variant, DEFAULT.family), partial(Variant, "loopcost binomial")


def _everywhere(n: int) -> list[Variant]:
    """`memory="Equinox"` stands for what Equinox's default holds, and "ample" for no limit."""
    k = min(4, n)
    return [
        *DEFAULTS,
        unrolled(STOCK, k),
        Variant(STOCK.family, unroll=k, prevent_cse=False),
        Variant(STOCK.family, policy="dots_saveable"),
        Variant("Equinox", checkpoints="all"),
        ours(unroll=k),
        ours(unroll=min(8, n)),
        ours(block=min(8, n)),
        ours(memory="Equinox"),
    ]


def _for_heavy_bodies(n: int) -> list[Variant]:
    return [
        *([PYTHON] if n <= 12 else []),
        Variant("Equinox", inner=2),
        binomial(slots=(n + 1) // 2),
        Variant("loopcost step"),
        Variant("loopcost step", policy="dots_saveable"),
        Variant("loopcost step", unroll=3, policy="dots_with_no_batch_dims_saveable"),
    ]


def _for_light_bodies(n: int, cheap: bool) -> list[Variant]:
    """No Python loop: thousands of steps and their gradient, written out, do not compile."""
    few = math.isqrt(n) // 4
    always = [unrolled(PLAIN, 4), unrolled(TWO_LEVELS, 4), unrolled(EQUINOX, 4), ours(hoist=True)]
    always += [ours(memory="ample", unroll=4), ours(memory="ample", hoist=True), ours(block=4)]
    more = [unrolled(PLAIN, 2), unrolled(EQUINOX, 8), Variant("Equinox", checkpoints=few)]
    more += [ours(unroll=2), ours(memory="ample"), ours(memory="ample", unroll=2)]
    more += [binomial(unroll=4), binomial(block=4), binomial(slots=few), ours(hoist=True, unroll=4)]
    return always + more * cheap


def points(plan: Plan) -> Iterator[Point]:
    def row(params: dict[str, Any], tuned: list[Variant], part: int) -> Iterator[Point]:
        variants = _everywhere(params["n"]) + tuned if plan.full else [*DEFAULTS, ours(unroll=4)]
        point = Point(
            params | {"variants": list(dict.fromkeys(variants))},
            Priority.REST if plan.full else Priority.MAIN,
            side_by_side=True,
        )
        return point.in_parts(part if plan.gpu else None)

    long = 200 if plan.profile == "smoke" else 1000 if plan.gpu else 10_000
    light = {
        "RNN of 32": long,
        "GRU": 500,
        "RNN of 256": long,
        "ODE": long,
        "RNN of 512": 1000,
        "wave": 256,
    }
    for loop, n in list(light.items())[: plan.pick(1, 2, None)]:
        tuned = _for_light_bodies(n, cheap=loop not in ("GRU", "RNN of 512"))
        yield from row({"loop": loop, "n": n}, tuned, 6)
    for n in plan.pick((), (), (3, 12, 48)):
        size = transformer_size(plan, cpu_batch=8)
        yield from row({"loop": "transformer", "n": n, **size}, _for_heavy_bodies(n), GPU_PART)
    if plan.full:
        yield from row(
            {"loop": "layer_stack", "n": 64}, [ours(memory="ample"), Variant("loopcost step")], 6
        )


def measure(bench: Bench, variants: list[Variant], part: int = 0, **size: Any) -> list[Record]:
    # A third of the rounds choose a best setting, and the rest score it, so there must be enough.
    bench = replace(
        bench, effort=replace(bench.effort, min_rounds=3 * bench.effort.min_rounds // 2)
    )
    (make_step, args), check = workload(**size), AgreesWithFirst(size.get("dtype"))

    def entry(variant: Variant) -> Entry:
        if memory := variant.options.get("memory"):
            limit = AMPLE_BYTES if memory == "ample" else bench.temp_bytes(EQUINOX, entry(EQUINOX))
            variant = Variant(variant.family, **variant.options | {"memory": limit})
        return Entry(make_step(strategy(variant)), args, check)

    return bench.compare({variant: entry(variant) for variant in variants})
