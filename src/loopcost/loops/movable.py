"""Whether an equation gives the same values and derivatives outside its loop, batched or once."""

from collections.abc import Container

import jax
import jax.numpy as jnp
from jax.extend import core

from loopcost.loops import compat, jaxprs

_STAYS = frozenset({
    "cond", "while", "pure_callback", "ffi_call", "pallas_call", "shard_map", "custom_vjp_call",
    "call_hi_primitive", "custom_lin", "linear_map", "custom_partitioning", "rng_bit_generator",
    "rng_uniform",
})  # fmt: skip
"""Moved, these may do other work or draw other numbers. A backward rule need not be linear, so it
must see each step's cotangent, and not their sum."""


def is_movable(eqn: core.JaxprEqn, fixed: Container[core.Var]) -> bool:
    """`fixed` are the values that are the same at every step."""
    within = list(compat.equations([eqn]))
    if any(inner.effects or inner.primitive.name in _STAYS or _uses_rbg(inner) for inner in within):
        return False
    # The gradient of a weight is summed over the steps where the weight enters the loop. If that
    # were after a cast, the sum would be in the narrower type.
    reads = jaxprs.variables(eqn.invars)
    reads_a_weight = any(var in fixed and jaxprs.differentiable(var.aval) for var in reads)
    if reads_a_weight and any(map(_narrows, within)):
        return False
    return all(var in fixed for var in reads) or _has_a_batching_rule(eqn, fixed)


def _uses_rbg(eqn: core.JaxprEqn) -> bool:
    return any("rbg" in str(getattr(var.aval, "dtype", "")) for var in eqn.invars)


def _narrows(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    avals = eqn.invars[0].aval, eqn.outvars[0].aval
    if not all(map(jaxprs.differentiable, avals)):
        return False
    before, after = (jnp.finfo(aval.dtype) for aval in avals)  # type: ignore[attr-defined]
    return after.nmant < before.nmant or after.nexp < before.nexp


def _has_a_batching_rule(eqn: core.JaxprEqn, fixed: Container[core.Var]) -> bool:
    """Found by trying, since a rule may take only some combinations of batched operands."""
    reads = jaxprs.variables(eqn.invars)

    def one(*values: jax.Array) -> jaxprs.Leaves:
        return compat.bind(eqn, jaxprs.read(dict(zip(reads, values, strict=True)), eqn.invars))

    def batched(*values: jax.Array) -> jaxprs.Leaves:
        axes = [None if var in fixed else 0 for var in reads]
        rows = [
            v if axis is None else jnp.stack([v, v]) for v, axis in zip(values, axes, strict=True)
        ]
        return jax.vmap(one, axes)(*rows)

    try:
        jax.eval_shape(batched, *(compat.shaped_like(var.aval) for var in reads))
    except (NotImplementedError, TypeError, ValueError, AssertionError):
        return False
    return True
