"""Whether an equation gives the same values and derivatives outside its loop, batched or once."""

from collections.abc import Container

import jax
import jax.numpy as jnp
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves

_STAYS = (
    kinds.is_cond, kinds.is_while, kinds.is_shard_map, kinds.is_opaque, kinds.uses_rbg,
    kinds.may_be_a_custom_vjp,
)  # fmt: skip
"""The kinds of equation that stay in a loop. Moved, they may do other work or draw other numbers. A
backward rule need not be linear, so it must see each step's cotangent, and not their sum."""


def is_movable(eqn: core.JaxprEqn, fixed: Container[core.Var]) -> bool:
    """Whether an equation may run outside its loop, for many steps at once.

    `fixed` are the values that are the same at every step.
    """
    within = list(jaxprs.equations([eqn]))
    if any(inner.effects or any(kind(inner) for kind in _STAYS) for inner in within):
        return False
    # The gradient of a weight is summed over the steps where the weight enters the loop. If that
    # were after a cast, the sum would be in the narrower type.
    reads = jaxprs.variables(eqn.invars)
    reads_a_weight = any(var in fixed and avals.differentiable(var.aval) for var in reads)
    if reads_a_weight and any(map(is_a_narrowing_cast, within)):
        return False
    return all(var in fixed for var in reads) or _has_a_batching_rule(eqn, fixed)


def is_a_narrowing_cast(eqn: core.JaxprEqn) -> bool:
    if not kinds.is_cast(eqn):
        return False
    types = eqn.invars[0].aval, eqn.outvars[0].aval
    if not all(map(avals.differentiable, types)):
        return False
    before, after = (jnp.finfo(aval.dtype) for aval in types)  # type: ignore[attr-defined]
    return after.nmant < before.nmant or after.nexp < before.nexp


def _has_a_batching_rule(eqn: core.JaxprEqn, fixed: Container[core.Var]) -> bool:
    """Whether `vmap` takes an equation.

    It is tried, since a rule may take only some batched operands.
    """
    reads = jaxprs.variables(eqn.invars)

    def one(*values: jax.Array) -> Leaves:
        return jaxprs.bind(eqn, jaxprs.read(dict(zip(reads, values, strict=True)), eqn.invars))

    def batched(*values: jax.Array) -> Leaves:
        axes = [None if var in fixed else 0 for var in reads]
        rows = [
            v if axis is None else jnp.stack([v, v]) for v, axis in zip(values, axes, strict=True)
        ]
        return jax.vmap(one, axes)(*rows)

    try:
        jax.eval_shape(batched, *(avals.shaped_like(var.aval) for var in reads))
    except (NotImplementedError, TypeError, ValueError, AssertionError):
        return False
    return True
