"""What the experiments on `fuse` have in common."""

import warnings
from collections.abc import Callable
from functools import partial

import jax
from jax import lax

from loopcost.fusing.fuse import fuse
from loopcost.fusing.kernel import launch
from loopcost.loops.with_scan import with_scan
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.variant import Variant
from loopcost.workloads import field, filters, operations, other_packages
from loopcost.workloads.catalogue import LAX_SCAN
from loopcost.workloads.filters import MANY_SENSORS, Problem

Function = Callable[..., object]
FUSED, FUSED_AFTER = Variant("fuse"), Variant("fuse around the gradient")
WITH_ITS_KERNEL = Variant("fuse with its kernel")
"""`fuse` on a card. In a card's run, the plain name means only the algebra written out."""
ON_THE_HOST = Variant("on the host's CPU, fused")
PASSES = ("value", "gradient")
CPU_STEPS = 2000
"""One length for every figure of a CPU, since `fuse`'s gain depends on it.

A call has a fixed cost, which is nothing to a filter as written and much of a short fused one.
"""


def problem(loop: str, n: int, size: int) -> Problem:
    if loop == MANY_SENSORS:
        return Problem(filters.kalman_loss, filters.state_space(n, size, sensors=size))
    if loop == "dynamax":
        other_packages.require("dynamax.linear_gaussian_ssm")
        return Problem(other_packages.dynamax_loss, filters.state_space(n, size))
    if loop == "Diffrax":
        other_packages.require("diffrax")
        rates = jax.numpy.array(other_packages.ROBERTSON_RATES)
        return Problem(other_packages.diffrax_loss, (rates,))
    if loop in field.REPORTS:
        return field.REPORTS[loop].build(n)
    if loop in operations.OPERATIONS:
        return operations.one_operation(loop, n, size)
    return filters.PROBLEMS[loop](n, size)


def _fused(function: Function) -> Function:
    """`fuse`, without its warning that nothing changed, since sizes that it leaves are measured
    too."""

    def quietly(*args: object) -> object:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "loopcost.fuse changed nothing")
            return fuse(function)(*args)

    return quietly


def fused_for(is_a_card: bool) -> Variant:
    return WITH_ITS_KERNEL if is_a_card else FUSED


def _with_its_kernel(function: Function) -> Function:
    """Without its kernel, `fuse` would be timed under a name that is false."""

    def checked(*args: object) -> object:
        if problem := launch.why_it_cannot():
            raise NotImplementedError(problem)
        return _fused(function)(*args)

    return checked


def written_as(variant: Variant, loss: Function, of: str) -> Function:
    """The loss, or its value and gradient."""
    if variant == FUSED_AFTER:
        return _fused(jax.value_and_grad(loss))
    if variant == WITH_ITS_KERNEL:
        loss = _with_its_kernel(loss)
    elif variant in (FUSED, ON_THE_HOST):
        loss = _fused(loss)
    elif variant != LAX_SCAN:
        loss = with_scan(loss, partial(lax.scan, unroll=int(variant.options["unroll"])), None)
    return jax.value_and_grad(loss) if of == "gradient" else loss


def entries(found: Problem, variants: list[Variant], of: str) -> dict[Variant, Entry]:
    check = AgreesWithFirst()

    def args_of(variant: Variant) -> tuple[object, ...]:
        is_moved = variant == ON_THE_HOST
        return jax.device_put(found.args, jax.devices("cpu")[0]) if is_moved else found.args

    return {v: Entry(written_as(v, found.loss, of), args_of(v), check) for v in variants}
