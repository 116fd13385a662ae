"""The two transformers, their sizes on each device, and the strategies that they are given."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import NotRequired, TypedDict

from loopcost.measure.variant import Variant
from loopcost.study.plan import Plan
from loopcost.workloads import layered, transformer
from loopcost.workloads.catalogue import (
    BOTH_WRITTEN_OUT,
    CHECKPOINTED_SCAN,
    EQUINOX,
    LAX_SCAN,
    LAYER,
    LOOPCOST_SCAN,
    PYTHON,
    PYTHON_AND_LAYER,
    STEP_AND_LAYER,
    WITH_SCAN,
    unrolled,
)
from loopcost.workloads.layered import AUTHORS
from loopcost.workloads.loop import Loop
from loopcost.workloads.shapes import Shape

THREAD_N, SCRIPT_N = 3, AUTHORS.n
"""The steps that the thread's table names, and those in its author's launch script."""
DEEP_N, DEEPEST = 12, 4096
LONGEST_PYTHON_LOOP = 12

THREAD_STRATEGIES = [LAX_SCAN, unrolled(LAX_SCAN, 2), EQUINOX, PYTHON]
FOR_ONE_BLOCK = [*THREAD_STRATEGIES, CHECKPOINTED_SCAN, LOOPCOST_SCAN]
ROLLED_FOR_ONE_BLOCK = [LAX_SCAN, EQUINOX, CHECKPOINTED_SCAN, LOOPCOST_SCAN]
ROLLED_FOR_LAYERS = [LAX_SCAN, EQUINOX, CHECKPOINTED_SCAN, LAYER, STEP_AND_LAYER, WITH_SCAN]
FOR_LAYERS = list(
    dict.fromkeys([*THREAD_STRATEGIES, unrolled(EQUINOX, 2), *ROLLED_FOR_LAYERS, PYTHON_AND_LAYER])
)
FEW_FOR_LAYERS = [*THREAD_STRATEGIES, CHECKPOINTED_SCAN, LAYER, PYTHON_AND_LAYER]
AGAINST_WRITING_OUT = [LAX_SCAN, PYTHON_AND_LAYER, BOTH_WRITTEN_OUT]
"""These are built alone, since the time to compile is the price of writing out both loops."""

CARD_SHARE = 0.8
"""The share of what JAX may allocate that the residuals of `lax.scan` are to fill."""
SAVED_PER_VALUE = 80
"""About how many values `lax.scan` saves in a step, for each one of the one block's carry."""
SAVED_PER_WIDTH, SAVED_PER_LENGTH = 55, 3 * layered.HEADS
"""About how many values `lax.scan` saves for one token of one layer, per unit of width and of
length. The second is for the attention weights, which are kept in both 16 and 32 bits."""


class Size(TypedDict):
    """A `Shape` but for its depth, as a point stores it. One block has no `layers` in its key."""

    width: int
    length: int
    batch: int
    dtype: str
    layers: NotRequired[int]


def _dtype(plan: Plan) -> str:
    """The type to compute in. It also refuses sizes that neither model can have."""
    if (plan.width or 0) % 2:
        raise ValueError(f"width must be even, for the sines and cosines, not {plan.width}")
    if (plan.batch or 0) % plan.devices:
        raise ValueError(f"batch={plan.batch} cannot be shared among {plan.devices} devices")
    return plan.dtype or ("bfloat16" if plan.gpu and plan.capability >= 8 else "float32")


def _batch_that_fits(plan: Plan, saved_values: int, most: int) -> int:
    saved_bytes = saved_values * (4 if _dtype(plan) == "float32" else 2)
    return min(max(int(CARD_SHARE * (plan.device_bytes or 0) / saved_bytes), 1), most)


def one_block_size(plan: Plan, cpu_batch: int) -> Size:
    """The sizes of the model of one block.

    On a GPU, `lax.scan` at n=48 then fills most of the card.
    """
    usual = (16, 8) if plan.profile == "smoke" else (1024, 512) if plan.gpu else (128, 64)
    width, length = plan.width or usual[0], plan.length or usual[1]
    batch = 2 if plan.profile == "smoke" else cpu_batch
    if plan.gpu and plan.profile != "smoke":
        batch = _batch_that_fits(plan, 48 * SAVED_PER_VALUE * width * length, 256)
    return Size(
        width=width, length=length, batch=plan.batch or batch * plan.devices, dtype=_dtype(plan)
    )


def layers_of(plan: Plan) -> int:
    return plan.layers or AUTHORS.layers


def layered_size(plan: Plan) -> Size:
    """The sizes of the model with layers.

    On a GPU they are the author's, with a smaller batch if `lax.scan` would not fit at `DEEP_N`.
    """
    is_authors = plan.gpu and plan.profile != "smoke"
    usual = (AUTHORS.width, AUTHORS.length) if is_authors else (96, 128)
    usual = (16, 8) if plan.profile == "smoke" else usual
    width, length, layers, batch = (
        plan.width or usual[0],
        plan.length or usual[1],
        layers_of(plan),
        2,
    )
    if is_authors:
        per_token = SAVED_PER_WIDTH * width + SAVED_PER_LENGTH * length
        batch = _batch_that_fits(plan, DEEP_N * layers * length * per_token, AUTHORS.batch)
    batch = plan.batch or batch * plan.devices
    return Size(width=width, length=length, batch=batch, dtype=_dtype(plan), layers=layers)


def has_authors_sizes(shape: Shape) -> bool:
    return asdict(shape) | {"n": AUTHORS.n} == asdict(AUTHORS)


def depths(plan: Plan, usual: Iterable[int]) -> list[int]:
    if max(plan.sizes or [0]) > DEEPEST:
        raise ValueError(
            f"the transformer's depth may be at most {DEEPEST:,}, not {max(plan.sizes or [0]):,}"
        )
    return list(plan.sizes or usual)


def at_depth(variants: Iterable[Variant], n: int) -> list[Variant]:
    """The variants for a depth of n, without the Python loops where those take too long to
    compile."""
    return [v for v in variants if n <= LONGEST_PYTHON_LOOP or v not in (PYTHON, PYTHON_AND_LAYER)]


def against_unroll(families: Iterable[Variant], factors: Iterable[int], n: int) -> list[Variant]:
    factors = sorted({1, *(min(k, n) for k in factors)})
    return [unrolled(variant, k) for variant in families for k in factors]


def training(shape: Shape, devices: int = 1) -> Loop:
    mesh = transformer.data_parallel(devices) if devices > 1 else None
    return (layered if shape.layers > 1 else transformer).training(shape, mesh)
