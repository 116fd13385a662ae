"""`loopcost.scan` against stock JAX's recipes and against Equinox, by default and tuned."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, Staged, Timings, Work
from loopcost.study.experiments._scans import GPU_PART, TO_CHOOSE_AND_SCORE, temp_bytes, workload
from loopcost.study.experiments._transformers import one_block_size
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads.catalogue import (
    BINOMIAL,
    CHECKPOINTED_SCAN,
    EACH_STEP,
    EQUINOX,
    LAX_SCAN,
    LOOPCOST_SCAN,
    PYTHON,
    TWO_LEVELS,
    having,
    strategy,
    unrolled,
)

DEFAULTS = [EQUINOX, LOOPCOST_SCAN, LAX_SCAN, CHECKPOINTED_SCAN, TWO_LEVELS]
AMPLE_BYTES = 1 << 40
ours, binomial = partial(having, LOOPCOST_SCAN), partial(having, BINOMIAL)


def _everywhere(n: int) -> list[Variant]:
    """`memory="Equinox"` stands for what Equinox's default holds, and "ample" for no limit."""
    k = min(4, n)
    return [
        *DEFAULTS,
        unrolled(CHECKPOINTED_SCAN, k),
        having(CHECKPOINTED_SCAN, unroll=k, prevent_cse=False),
        having(CHECKPOINTED_SCAN, policy="dots_saveable"),
        having(EQUINOX, checkpoints="all"),
        ours(unroll=k),
        ours(unroll=min(8, n)),
        ours(block=min(8, n)),
        ours(memory="Equinox"),
    ]


def _for_heavy_bodies(n: int) -> list[Variant]:
    return [
        *([PYTHON] if n <= 12 else []),
        having(EQUINOX, inner=2),
        binomial(slots=(n + 1) // 2),
        EACH_STEP,
        having(EACH_STEP, policy="dots_saveable"),
        having(EACH_STEP, unroll=3, policy="dots_with_no_batch_dims_saveable"),
    ]


def _for_light_bodies(n: int, cheap: bool) -> list[Variant]:
    """No Python loop: thousands of steps and their gradient, written out, do not compile."""
    few = math.isqrt(n) // 4
    always = [
        unrolled(LAX_SCAN, 4),
        unrolled(TWO_LEVELS, 4),
        unrolled(EQUINOX, 4),
        ours(hoist=True),
    ]
    always += [ours(memory="ample", unroll=4), ours(memory="ample", hoist=True), ours(block=4)]
    more = [unrolled(LAX_SCAN, 2), unrolled(EQUINOX, 8), having(EQUINOX, checkpoints=few)]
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
        size = one_block_size(plan, cpu_batch=8)
        yield from row({"loop": "transformer", "n": n, **size}, _for_heavy_bodies(n), GPU_PART)
    if plan.full:
        yield from row({"loop": "layer_stack", "n": 64}, [ours(memory="ample"), EACH_STEP], 6)


def work(plan: Plan, variants: list[Variant], part: int = 0, **size: Any) -> Work:
    (make_step, args), check = workload(**size), AgreesWithFirst(size.get("dtype"))

    def timings(found: Mapping[str, Record]) -> Timings:
        limits = {"ample": AMPLE_BYTES} | {label: r.temp_bytes for label, r in found.items()}
        entries = {}
        for variant in variants:
            options = variant.options
            if "memory" in options:
                if (limit := limits[str(options["memory"])]) is None:
                    continue  # Equinox's own record says why it could not be built.
                options["memory"] = limit
            step = make_step(strategy(Variant(variant.family, **options)))
            entries[variant] = Entry(step, args, check)
        return Timings(entries, more_rounds=TO_CHOOSE_AND_SCORE)

    def equinox_memory() -> Record:
        return Record("", temp_bytes=temp_bytes(make_step(strategy(EQUINOX)), args))

    if ours(memory=EQUINOX.family) not in variants:
        return timings({})
    return Staged(Jobs({EQUINOX: Job(equinox_memory)}), timings)
