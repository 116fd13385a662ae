"""What the experiments on scans have in common."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.study.plan import Plan
from loopcost.workloads import recurrent, small, transformer
from loopcost.workloads.loop import Loop
from loopcost.workloads.strategies import strategy

PYTHON, PLAIN, STOCK = Variant("Python loop"), Variant("lax.scan"), Variant("jax.checkpoint")
EQUINOX, DEFAULT = Variant("Equinox"), Variant("loopcost.scan")
TWO_LEVELS = Variant("two-level scan")
GPU_PART = 7
"""The variants beside its baseline that a GPU's point holds, if each is a transformer to build."""
DEEPEST = 4096
SAVED_PER_VALUE = 80
"""About how many values `lax.scan` saves in a step, for each one of the transformer's carry."""


def transformer_size(plan: Plan, cpu_batch: int) -> dict[str, Any]:
    """On a GPU, the batch with which `lax.scan` at n=48 fills most of the card."""
    if (plan.width or 0) % 2:
        raise ValueError(f"width must be even, for the sines and cosines, not {plan.width}")
    if (plan.batch or 0) % plan.devices:
        raise ValueError(f"batch={plan.batch} cannot be shared among {plan.devices} devices")
    dtype = plan.dtype or ("bfloat16" if plan.gpu and plan.capability >= 8 else "float32")
    usual = (16, 8) if plan.profile == "smoke" else (1024, 512) if plan.gpu else (128, 64)
    width, length = plan.width or usual[0], plan.length or usual[1]
    batch = 2 if plan.profile == "smoke" else cpu_batch
    if plan.gpu and plan.profile != "smoke":
        saved = 48 * SAVED_PER_VALUE * width * length * (4 if dtype == "float32" else 2)
        batch = min(max(int(0.8 * (plan.device_bytes or 0) / saved), 1), 256)
    return {
        "width": width,
        "length": length,
        "batch": plan.batch or batch * plan.devices,
        "dtype": dtype,
    }


def depths(plan: Plan, usual: Iterable[int]) -> list[int]:
    if max(plan.sizes or [0]) > DEEPEST:
        raise ValueError(
            f"the transformer's depth may be at most {DEEPEST:,}, not {max(plan.sizes or [0]):,}"
        )
    return list(plan.sizes or usual)


def unrolled(variant: Variant, k: int) -> Variant:
    """Equinox has no `unroll`, so its maintainer's inner loop stands in."""
    name = "inner" if variant.family == "Equinox" else "unroll"
    return Variant(variant.family, **{name: k}, **variant.options)


def workload(loop: str, n: int, **size: Any) -> Loop:
    """The value and gradient of a loop, by its name."""
    if loop == "transformer":
        return transformer.gradient(transformer.Shape(n, **size))
    loops: dict[str, Callable[[int], Loop]] = {
        "RNN of 32": partial(recurrent.rnn, width=32),
        "RNN of 256": partial(recurrent.rnn, width=256),
        "RNN of 512": recurrent.batched_rnn,
        "GRU": recurrent.gru,
        "MLP": recurrent.mlp,
        "five scans deep": recurrent.five_deep,
        "1,000 leaves": recurrent.thousand_leaves,
        "ODE": partial(recurrent.ode, width=128),
    }
    return (loops | small.LOOPS)[loop](n)


def scans(
    loop: Loop, variants: Iterable[Variant], check: AgreesWithFirst | None = None
) -> dict[Variant, Entry]:
    """The loop under each strategy, all checked against the first."""
    check = check or AgreesWithFirst()
    return {v: Entry(loop.make_step(strategy(v)), loop.args, check) for v in variants}
