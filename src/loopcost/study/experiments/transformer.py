"""Whole training steps of the Universal Transformer, against depth and against unroll."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.study import user_file
from loopcost.study.experiments import Timings
from loopcost.study.experiments._scans import GPU_PART, scans
from loopcost.study.experiments._transformers import (
    AGAINST_WRITING_OUT,
    DEEP_N,
    FEW_FOR_LAYERS,
    FOR_LAYERS,
    FOR_ONE_BLOCK,
    ROLLED_FOR_LAYERS,
    ROLLED_FOR_ONE_BLOCK,
    SCRIPT_N,
    THREAD_N,
    Size,
    against_unroll,
    at_depth,
    depths,
    layered_size,
    layers_of,
    one_block_size,
    training,
)
from loopcost.study.plan import Plan, Point, Priority
from loopcost.workloads import transformer
from loopcost.workloads.catalogue import (
    CHECKPOINTED_SCAN,
    EQUINOX,
    LAX_SCAN,
    LAYER,
    LOOPCOST_SCAN,
    PYTHON,
    YOURS,
)
from loopcost.workloads.shapes import Shape


def _point(
    plan: Plan,
    size: Size,
    sweep: str,
    n: int,
    variants: Iterable[Variant],
    priority: Priority = Priority.SCAN_ENDS,
    repeat: int = 0,
) -> Point:
    params = {"sweep": sweep, "n": n, **size, "devices": plan.devices}
    variants = list(dict.fromkeys(variants))
    if plan.variant:
        theirs = Variant(f"{YOURS}: {user_file.locate(plan.variant)[1]}")
        factors = [int(v.options.get("unroll", 1)) for v in variants] if "unroll" in sweep else []
        variants += against_unroll([theirs], factors, n)
    params["variants"] = variants
    return Point(params, priority, repeat, side_by_side=True)


def _place(n: int, lengths: Collection[int]) -> Priority:
    return Priority.SCAN_ENDS.or_middle(n, lengths)


def _smoke(plan: Plan, size: Size, variants: list[Variant]) -> Iterator[Point]:
    point, lengths = partial(_point, plan, size), depths(plan, (2, 3))
    yield point(
        "unroll", max(lengths), against_unroll([LAX_SCAN], plan.unrolls or (2,), max(lengths))
    )
    yield from (point("depth", n, variants, _place(n, lengths)) for n in lengths)


def _with_layers(plan: Plan) -> Iterator[Point]:
    """The points of the model with layers.

    The launch script's depth comes first, and most of its builds serve both curves.
    """
    point = partial(_point, plan, layered_size(plan))
    lengths = depths(plan, (SCRIPT_N, THREAD_N))
    first, *others = lengths
    variants = FOR_LAYERS if plan.full else FEW_FOR_LAYERS
    if plan.full and not plan.sizes and not plan.gpu:
        others.append(DEEP_N)
        lengths.append(DEEP_N)
    yield point("depth", first, at_depth(variants, first), _place(first, lengths))
    families = (
        [LAX_SCAN, CHECKPOINTED_SCAN, LAYER, EQUINOX]
        if plan.full
        else [LAX_SCAN, CHECKPOINTED_SCAN, LAYER]
    )
    factors = plan.unrolls or plan.pick((), (2,), (2, min(first, SCRIPT_N)))
    yield point("unroll", first, against_unroll(families, factors, first))
    yield from (point("depth", n, at_depth(variants, n), _place(n, lengths)) for n in others)
    if plan.full and not plan.sizes and plan.gpu:
        yield point("depth", DEEP_N, ROLLED_FOR_LAYERS, Priority.MAIN)
    if plan.full and not plan.sizes and plan.layers is None:
        both = point("both written out", SCRIPT_N, AGAINST_WRITING_OUT, Priority.MAIN)
        yield replace(both, side_by_side=False)


def _one_block(plan: Plan) -> Iterator[Point]:
    point = partial(_point, plan, one_block_size(plan, cpu_batch=4))
    if plan.gpu:
        # Each build takes about 20 s, so the shallowest depth serves both curves.
        first, *deeper = depths(plan, (THREAD_N, 48))
        more = against_unroll([LAX_SCAN], plan.unrolls or (2,), first)
        more += against_unroll([CHECKPOINTED_SCAN], plan.unrolls or (first,), first)
        yield point("depth and unroll", first, FOR_ONE_BLOCK + more)
        yield from (
            point("depth", n, ROLLED_FOR_ONE_BLOCK, _place(n, [first, *deeper])) for n in deeper
        )
        if not plan.sizes:
            swept = against_unroll(ROLLED_FOR_ONE_BLOCK, plan.unrolls or (4,), DEEP_N)
            yield from point("depth", DEEP_N, FOR_ONE_BLOCK, Priority.MAIN).in_parts(GPU_PART)
            yield from point("unroll", DEEP_N, swept, Priority.MAIN).in_parts(GPU_PART)
            yield point("written out", 48, [LAX_SCAN, PYTHON], Priority.REST)
        return
    lengths, n = depths(plan, plan.pick((), (3, 12), (3, 12, 48))), max(plan.sizes or [DEEP_N])
    families = ROLLED_FOR_ONE_BLOCK if plan.full else [LAX_SCAN, CHECKPOINTED_SCAN, LOOPCOST_SCAN]
    factors = plan.unrolls or plan.pick((), (4,), (2, 4, n))
    yield point("unroll", n, against_unroll(families, factors, n))
    yield from (point("depth", n, FOR_ONE_BLOCK, _place(n, lengths)) for n in lengths)
    for repeat in (1, 2) if plan.full else ():
        yield point("depth", lengths[0], FOR_ONE_BLOCK, Priority.REST, repeat)


def points(plan: Plan) -> Iterator[Point]:
    has_layers = layers_of(plan) > 1
    if plan.profile == "smoke" and has_layers:
        yield from _smoke(plan, layered_size(plan), [LAX_SCAN, CHECKPOINTED_SCAN, LAYER])
    elif plan.profile == "smoke":
        yield from _smoke(plan, one_block_size(plan, cpu_batch=4), [LAX_SCAN, CHECKPOINTED_SCAN])
    else:
        yield from _with_layers(plan) if has_layers else _one_block(plan)
    if plan.full and plan.layers is None:
        # One block goes deep enough to show how a single loop's memory grows.
        for point in _one_block(plan):
            if point.priority.is_headline and point.params["sweep"] != "unroll":
                yield Point(point.params, Priority.MAIN, side_by_side=True)


def work(
    plan: Plan, sweep: str, devices: int, variants: list[Variant], part: int = 0, **size: Any
) -> Timings:
    shape = Shape(**size)
    check = AgreesWithFirst(shape.dtype, view=transformer.loss_and_gradient)
    loop, theirs = training(shape, devices), [v for v in variants if v.family.startswith(YOURS)]
    entries = scans(loop, [variant for variant in variants if variant not in theirs], check)
    for variant in theirs:
        scan = user_file.function(plan.variant)
        if _takes(scan, variant.options):
            step = loop.make_step(partial(scan, **variant.options))
            entries[variant] = Entry(step, loop.args, check)
    return Timings(entries)


def _takes(scan: Callable[..., object], options: Mapping[str, object]) -> bool:
    """Whether a reader's scan takes these options. It need not have an `unroll`."""
    try:
        inspect.signature(scan).bind_partial(**options)
    except TypeError:
        return False
    return True
