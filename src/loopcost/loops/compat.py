"""All that differs between versions of JAX, or leans on its less stable parts."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad, partial_eval

if TYPE_CHECKING:
    from jax.pallas import CompilerParams

BARRIERS_HOLD = jax.__version_info__ >= (0, 11)
"""Before, the CPU back end merged a recomputation with its original in spite of a barrier."""

INLINES_ONLY_WHEN_STAGING = jax.__version_info__ >= (0, 11)
"""Before, an eager gradient inlined `jit(inline=True)` too, and so compiled on every call."""

HAS_TRITON = jax.__version_info__ <= (0, 12, 1)

KERNEL_CALLS = ("pallas_call", "mpmd_map", "core_map")
CALLBACKS = ("debug_print", "debug_callback", "pure_callback", "io_callback")
_SAFE_TO_REPLAY = ("DebugEffect", "OrderedDebugEffect", "NamedAxisEffect", "ErrorEffect")
_SYMBOLIC_SIZE = 128
"""What a symbolic dimension counts as, where sizes are only compared."""


def triton_params(interpret: bool, **options: int) -> "CompilerParams | None":
    """The interpreter needs none, and so outlives the back end."""
    if interpret:
        return None
    if not HAS_TRITON:
        raise NotImplementedError("Pallas's Triton back end needs JAX 0.12.1 or older")
    return importlib.import_module("jax.experimental.pallas.triton").CompilerParams(**options)


def mosaic_gpu() -> ModuleType:
    if jax.__version_info__ < (0, 11):
        raise NotImplementedError("the Mosaic GPU kernel needs JAX 0.11 or newer")
    home = "jax.pallas" if jax.__version_info__ >= (0, 12) else "jax.experimental.pallas"
    return importlib.import_module(f"{home}.mosaic_gpu")


def register_compiler(plugin: str) -> None:
    """Load a CUDA plugin that refused for want of libraries that compiling never uses."""
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")  # It checks for them only if it may be chosen.
    try:
        importlib.import_module(plugin).initialize()
    finally:
        jax.config.update("jax_platforms", platforms)


def scan_arity(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def opened(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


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


def retraced(function: Callable[..., list[Any]], like: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`function`, traced for the inputs of another jaxpr."""
    return jax.make_jaxpr(function)(*map(shaped_like, like.in_avals))


def pruned(jaxpr: core.Jaxpr, wanted: Sequence[bool] | None = None) -> core.Jaxpr:
    """The same inputs, and only the work that the `wanted` outputs need. By default, all are."""
    wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
    return partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=True)[0]


def inputs_read(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> list[bool]:
    """Which inputs the `wanted` outputs need."""
    return list(partial_eval.dce_jaxpr(jaxpr, list(wanted))[1])


@contextmanager
def place_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """The names, source lines and mesh that an equation was traced with."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    with place_of(eqn):
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def shardings(jit: core.JaxprEqn) -> dict[str, list[jax.sharding.Sharding | None]]:
    """Its `in_shardings` and `out_shardings`, for each side on which any was given."""
    sides = {
        side: [s if isinstance(s, jax.sharding.Sharding) else None for s in jit.params[side]]
        for side in ("in_shardings", "out_shardings")
    }
    return {side: given for side, given in sides.items() if any(given)}


def donated(jaxpr: core.Jaxpr) -> list[int]:
    """The places of the inputs that it donates to a jitted function."""
    given = [
        var
        for eqn in jaxpr.eqns
        for var, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    ]
    return [i for i, var in enumerate(jaxpr.invars) if any(var is other for other in given)]


def equations(eqns: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These, and those within them at any depth."""
    for eqn in eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner.eqns)


def has_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    """Its forward-mode derivative then holds a placeholder that cannot be batched."""
    names = (eqn.primitive.name for eqn in equations(jaxpr.eqns))
    return any("custom_vjp" in name or "hi_primitive" in name for name in names)


def has_checks(part: core.ClosedJaxpr | core.JaxprEqn) -> bool:
    return any(type(effect).__name__ == "ErrorEffect" for effect in part.effects)


def unrepeatable(closed: core.ClosedJaxpr) -> str | None:
    """An effect that must not happen twice, in words. A jaxpr has those of all that it calls."""
    # A ref that only a backward rule writes to shows as no effect yet.
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in closed.in_avals):
        return "a ref"
    for name in sorted(type(effect).__name__ for effect in closed.effects):
        if any(word in name for word in ("Read", "Write", "Accum", "Mutable")):
            return "a ref"
        if name not in _SAFE_TO_REPLAY:
            return "an io_callback" if "IO" in name else f"an effect ({name})"
    return None


def device_bytes(aval: Any) -> int:
    """The share of one device, as far as the type tells."""
    if not hasattr(aval, "dtype") or aval.dtype == jax.dtypes.float0:
        return 0
    shape = [_SYMBOLIC_SIZE if jax.export.is_symbolic_dim(d) else d for d in aval.shape]
    sharding = getattr(aval, "sharding", None)
    if sharding is not None and any(axis is not None for axis in tuple(sharding.spec.partitions)):
        shape = sharding.shard_shape(tuple(shape))
    return math.prod(shape) * aval.dtype.itemsize


def is_plain(value: Any) -> bool:
    """Whether a primitive of ours can take it: JAX first rewrites an unreduced array as another."""
    return not getattr(jax.typeof(value), "is_high", False)


def checkpoint(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`checkify` fails on indexing that lies directly in a `jax.checkpoint`, but not in a `jit`."""
    return jax.checkpoint(jax.jit(function), **options)


def on_host(value: Any) -> bool:
    return getattr(jax.typeof(value), "memory_space", None) == jax.memory.Space.Host


def zero_cotangent(value: Any) -> jax.Array:
    """Its type is not the value's own when that is sharded as `reduced` or `unreduced`."""
    return ad.zeros_like_aval(jax.typeof(value).to_ct_aval())


def zero_tangent(value: Any) -> Any:
    return jax.custom_derivatives.SymbolicZero(jax.typeof(value).to_tangent_aval())
