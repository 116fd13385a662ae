"""The types of values: their size, their sharding, and their zeros."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

_SYMBOLIC_SIZE = 128
"""What a symbolic dimension counts as, where sizes are only compared."""


for_a_card = jax.make_user_context(False)
"""True while tracing for a card that is not there, on a mesh that cannot say so."""


def differentiable(array_or_aval: Any) -> bool:
    return bool(jnp.issubdtype(getattr(array_or_aval, "dtype", int), jnp.inexact))


def shape_of(aval: jax.core.AbstractValue) -> tuple[int, ...]:
    return getattr(aval, "shape", ())


def dtype_of(aval: jax.core.AbstractValue) -> jnp.dtype:
    return getattr(aval, "dtype", jax.dtypes.float0)


def is_narrow_float(aval: Any) -> bool:
    return differentiable(aval) and aval.dtype.itemsize < 4


def is_sharded(aval: Any) -> bool:
    """Whether the type says that the value is sharded, which it does only on an explicit mesh."""
    sharding = getattr(aval, "sharding", None)
    return sharding is not None and any(axis is not None for axis in sharding.spec.partitions)


def counted_as(dimension: int) -> int:
    return _SYMBOLIC_SIZE if jax.export.is_symbolic_dim(dimension) else dimension


def device_bytes(aval: Any) -> int:
    """The bytes that one device holds of a value of this type."""
    if not hasattr(aval, "dtype") or aval.dtype == jax.dtypes.float0:
        return 0
    shape = tuple(map(counted_as, aval.shape))
    shape = aval.sharding.shard_shape(shape) if is_sharded(aval) else shape
    return math.prod(shape) * aval.dtype.itemsize


def shaped_like(aval: Any) -> jax.ShapeDtypeStruct:
    """A stand-in for a value of this type, to trace with."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type,
    )


def varying_axes(aval: Any) -> frozenset[str]:
    """Inside `shard_map`, the axes of the mesh along which devices may hold different values."""
    return frozenset(aval.manual_axis_type.varying)


def varying_over(axes: frozenset[str], value: jax.Array) -> jax.Array:
    lacking = axes - varying_axes(jax.typeof(value))
    return lax.pcast(value, tuple(sorted(lacking)), to="varying") if lacking else value


def varying_like(other: jax.Array, value: jax.Array) -> jax.Array:
    return varying_over(varying_axes(jax.typeof(other)), value)


def is_high_level(aval: jax.core.AbstractValue) -> bool:
    """Whether JAX rewrites this type as others before it lowers, as it does an unreduced array."""
    return bool(getattr(aval, "is_high", False))


def on_host(value: jax.Array) -> bool:
    return getattr(jax.typeof(value), "memory_space", None) == jax.memory.Space.Host


def tracing_for_a_cpu() -> bool:
    """Whether the program that is being traced is for a CPU. Under `explain` it may be for an
    absent card."""
    if for_a_card.value:
        return False
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return bool(device.device_kind == "cpu")
    chosen = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def zeros(aval: Any) -> jax.Array:
    """Zeros of a type, on the current mesh.

    Zeros on no mesh could not be batched along one of its axes.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if aval.sharding.mesh.empty and not mesh.empty:
        aval = aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec))
    return ad.zeros_like_aval(aval)


def zero_cotangent(value: jax.Array) -> jax.Array:
    """A zero cotangent for a value. Its type differs if the value is `reduced` or `unreduced`."""
    return zeros(jax.typeof(value).to_ct_aval())


def zero_tangent(value: jax.Array) -> jax.Array:
    return zeros(jax.typeof(value).to_tangent_aval())


def symbolic_zero(value: jax.Array) -> jax.custom_derivatives.SymbolicZero:
    return jax.custom_derivatives.SymbolicZero(jax.typeof(value).to_tangent_aval())


def is_a_plain_array(aval: jax.core.AbstractValue) -> bool:
    """Whether it is numbers or keys, of a known size, that lie whole in a device's own memory."""
    is_an_array = isinstance(aval, jax.core.ShapedArray) and dtype_of(aval) != jax.dtypes.float0
    is_on_the_host = getattr(aval, "memory_space", None) == jax.memory.Space.Host
    is_symbolic = any(map(jax.export.is_symbolic_dim, shape_of(aval)))
    return is_an_array and not (is_on_the_host or is_symbolic or is_sharded(aval))
