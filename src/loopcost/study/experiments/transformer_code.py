"""The transformer's training step at a GPU's size, compiled for cards that need not be there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from loopcost.codegen.explanation import Explanation
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, _compiled, _stacks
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
    THREAD_STRATEGIES,
    against_unroll,
    at_depth,
    depths,
    has_authors_sizes,
    layered_size,
    layers_of,
    one_block_size,
    training,
)
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads import layered, strategies
from loopcost.workloads.catalogue import (
    CHECKPOINTED_SCAN,
    EQUINOX,
    LAX_SCAN,
    LAYER,
    LOOPCOST_SCAN,
    PYTHON,
    PYTHON_AND_LAYER,
    having,
    step_of,
    strategy,
    unrolled,
)
from loopcost.workloads.shapes import Shape

NO_COND, NO_INNER_SCAN = "where for cond", "layers written out"
"""The changes to the model that look for the cause."""


def _point(
    plan: Plan, layers: int, card: str, n: int, variants: Iterable[Variant], **other: str
) -> Point:
    on_card = Plan.for_card(replace(plan, devices=1), card)
    size = layered_size(on_card) if layers > 1 else one_block_size(on_card, cpu_batch=1)
    params = {"card": card, "n": n, **size, **other}
    params["variants"] = at_depth(dict.fromkeys(variants), n)
    return Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def _shallow_block(plan: Plan, n: int) -> list[Variant]:
    checkpointed = (
        (CHECKPOINTED_SCAN, having(CHECKPOINTED_SCAN, prevent_cse=False), LOOPCOST_SCAN)
        if plan.full
        else ()
    )
    return [*FOR_ONE_BLOCK, *(unrolled(variant, min(n, 3)) for variant in checkpointed)]


def _one_block(plan: Plan) -> Iterator[Point]:
    lengths = depths(plan, plan.pick((), (THREAD_N,), (THREAD_N, DEEP_N, 48)))
    for n in lengths:
        variants = _shallow_block(plan, n) if n == lengths[0] else [*ROLLED_FOR_ONE_BLOCK, PYTHON]
        if n == max(plan.sizes or [DEEP_N]):
            families = [LAX_SCAN, EQUINOX, CHECKPOINTED_SCAN] if plan.full else [LAX_SCAN]
            variants += against_unroll(families, plan.unrolls or (2, 4), n)
        yield _point(plan, 1, "H100", n, variants)
    if plan.full:
        yield _point(plan, 1, "A100", lengths[0], FOR_ONE_BLOCK)


def _with_layers(plan: Plan) -> Iterator[Point]:
    """The points of the model with layers.

    First come those that a Hopper card would measure first.
    """
    point = partial(_point, plan, layers_of(plan))
    first, *others = depths(plan, plan.pick((), (SCRIPT_N,), (SCRIPT_N, THREAD_N)))
    variants = FOR_LAYERS if plan.full else FEW_FOR_LAYERS
    factors = plan.unrolls or plan.pick((), (2,), (2, min(first, SCRIPT_N)))
    yield point(
        "H100",
        first,
        variants + against_unroll([LAX_SCAN, CHECKPOINTED_SCAN, LAYER], factors, first),
    )
    if plan.full and plan.layers is None:
        yield _point(plan, 1, "H100", THREAD_N, _shallow_block(plan, THREAD_N))
    yield from (point("H100", n, variants) for n in others)
    if plan.full:
        yield point("A100", first, [*THREAD_STRATEGIES, PYTHON_AND_LAYER])
        yield from (point("A100", n, THREAD_STRATEGIES) for n in others)
    if plan.full and not plan.resized:
        cause = partial(point, "A100", sweep="cause")
        yield cause(
            SCRIPT_N - 1, [LAX_SCAN, unrolled(LAX_SCAN, 2), PYTHON]
        )  # No step is left over.
        yield cause(SCRIPT_N, THREAD_STRATEGIES, change=NO_COND)
        yield cause(SCRIPT_N, THREAD_STRATEGIES, change=NO_INNER_SCAN)
        yield point("H100", DEEP_N, ROLLED_FOR_LAYERS)
        both = point("H100", SCRIPT_N, AGAINST_WRITING_OUT, sweep="both written out")
        yield replace(both, side_by_side=False)


def points(plan: Plan) -> Iterator[Point]:
    if plan.full or (plan.resized and plan.profile == "quick"):
        yield from _with_layers(plan) if layers_of(plan) > 1 else _one_block(plan)


def _with_equinox_trips(found: Explanation, n: int, inner: int) -> Explanation:
    """The counts, given the trips of Equinox's backward loop, which no compiler knows.

    They are found by running a tiny loop of the same length.
    """
    chunks, rest = divmod(n, min(inner, n))
    loops = [i for i, part in enumerate(found.parts) if part.kind == "loop" and part.trips is None]
    trips = {}
    # Steps that `inner` leaves over have a scan of their own, which is reversed first.
    for place, length in zip(reversed(loops), [chunks, rest], strict=False):
        loop = found.parts[place]
        trips[loop.name] = strategies.evaluations(strategy(EQUINOX), length) - length
        for part in found.parts[place + 1 :]:
            if part.depth <= loop.depth:
                break
            if part.kind == "branch" and part.depth == loop.depth + 1:
                trips[part.name] = length
    return found.with_trips(trips)


def work(
    plan: Plan, card: str, variants: list[Variant], sweep: str = "", change: str = "", **size: Any
) -> Jobs:
    shape = Shape(**size)
    loop = layered.training(shape, cond=False) if change == NO_COND else training(shape)
    if change == NO_INNER_SCAN:
        loop = loop._replace(make_step=partial(loop.make_step, layer_scan=strategies.python_loop))

    def run(variant: Variant, step: Callable[..., object]) -> Record:
        found = explain_for_a_card(step, *loop.args, card=card)
        if variant.family == EQUINOX.family:
            found = _with_equinox_trips(found, shape.n, int(variant.options.get("inner", 1)))
        # Stacks are known by their shapes, which at other sizes could be those of anything.
        stacks = _stacks.facts(found.hlo, shape) if has_authors_sizes(shape) else {}
        return _compiled.record(found, **stacks)

    steps = {variant: step_of(loop, variant) for variant in variants}
    jobs = {v: Job(partial(run, v, step), step, loop.args) for v, step in steps.items()}
    return Jobs(jobs, "compiled")
