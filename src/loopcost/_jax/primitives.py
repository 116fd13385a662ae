"""Small primitives that a derivative rule needs, and JAX does not have."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, mlir

from loopcost._jax import avals, sources
from loopcost._jax.avals import differentiable
from loopcost._jax.leaves import Leaves
from loopcost._jax.vmap import define_batching


def _primitive(name: str, compute: Callable[..., jax.Array]) -> core.Primitive:
    """A new primitive, whose result has the type of its only operand."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    primitive.def_impl(compute)
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    return primitive


def _identity(name: str) -> core.Primitive:
    primitive = _primitive(name, lambda value, **_: value)
    define_batching(
        primitive,
        lambda _, args, axes, **params: (
            primitive.bind(jnp.moveaxis(args[0], axes[0], 0), **params),
            0,
        ),
    )
    return primitive


def _is_plain(value: jax.Array) -> bool:
    return not avals.is_high_level(jax.typeof(value))


def _refuse(*_: object, refusal: str) -> NoReturn:
    raise ValueError(refusal)


_batch_first = _identity("batch_first")
ad.deflinear2(_batch_first, lambda cotangent, _: [cotangent])
_forward_mode_only, _untransposable = _identity("forward_mode_only"), _identity("untransposable")
ad.deflinear2(_untransposable, _refuse)
ad.defjvp(_forward_mode_only, lambda tangent, _, **params: _untransposable.bind(tangent, **params))

_any_in_batch = _primitive("any_in_batch", lambda flag: flag)
define_batching(_any_in_batch, lambda _, args, axes: (_any_in_batch.bind(args[0].any()), None))
_if_batched = _primitive("if_batched", jnp.ones_like)
define_batching(_if_batched, lambda _, args, axes: (args[0], axes[0]))


def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any element of the `vmap`s around it. It is never batched."""
    return _any_in_batch.bind(flag)


def if_batched(flag: jax.Array) -> jax.Array:
    """`flag` under `vmap`, and True outside it.

    Call it only where the flag holds for some element.

    Outside `vmap` that makes it the constant True, and XLA drops whatever selects by it.
    """
    return _if_batched.bind(flag)


def batch_first(tree: Any) -> Any:
    """The same values, whose batch axis under `vmap` is their first.

    `vmap` batches a `custom_jvp` function and its rule apart, and takes it for granted that their
    outputs come out batched alike. Ours are different programs, so both end with this.
    """
    return jax.tree.map(lambda x: _batch_first.bind(x) if _is_plain(x) else x, tree)


def forward_mode_only(tree: Any, refusal: str) -> Any:
    """The same values, which refuse to be differentiated in reverse.

    JAX would refuse too, but without saying which loop it is, or what to do.
    """

    def marked(x: jax.Array) -> jax.Array:
        can_be_marked = differentiable(x) and _is_plain(x)
        return _forward_mode_only.bind(x, refusal=refusal) if can_be_marked else x

    return jax.tree.map(marked, tree)


def on_a_derivative(operands: Leaves, act: Callable[[], None]) -> Leaves:
    """The same operands, which call `act` if they are ever differentiated."""
    identity = jax.custom_jvp(lambda leaf: leaf)

    @identity.defjvp
    def _(primals: Leaves, tangents: Leaves) -> tuple[jax.Array, jax.Array]:
        act()
        return primals[0], tangents[0]

    def watched(leaf: object) -> bool:
        if not isinstance(leaf, jax.core.Tracer):
            return False
        aval = jax.typeof(leaf)
        return isinstance(aval, jax.core.ShapedArray) and differentiable(aval)

    return [identity(leaf) if watched(leaf) else leaf for leaf in operands]


def refusing_a_derivative(operands: Leaves, error: Exception) -> Leaves:
    def refuse() -> NoReturn:
        raise error

    return on_a_derivative(operands, refuse)


def warning_of_a_derivative(operands: Leaves, text: str) -> Leaves:
    return on_a_derivative(operands, partial(warn, text))


def warn(text: str) -> None:
    """Warn at the user's line, which lies many of JAX's frames above a derivative rule."""
    frame, level = sys._getframe(), 1
    while frame.f_back and sources.is_jaxs_or_ours(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
