"""Derivatives with None for a zero, and finding out which values a derivative reaches."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from loopcost._jax import avals
from loopcost._jax.avals import differentiable
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only, present

Function = Callable[[Leaves], Leaves]
Result = TypeVar("Result")

NO_DERIVATIVE = ValueError, NotImplementedError
"""What JAX raises for an operation that it cannot differentiate."""


def nonzero(derivatives: Iterable[object]) -> Leaves:
    """Tangents or cotangents, with None for each that is known to be zero."""
    return [
        None if d is None or isinstance(d, SymbolicZero | ad.Zero) or not differentiable(d) else d
        for d in derivatives
    ]


def or_symbolic_zeros(tangents: Leaves, values: Leaves) -> Leaves:
    """`tangents`, with a symbolic zero for each None, as a `custom_jvp` rule must return them."""
    return fill(tangents, map(avals.symbolic_zero, values))


def or_zeros(tangents: Leaves, values: Leaves) -> Leaves:
    """A tangent for each of `values` that is there: the one given, or else zeros."""
    pairs = zip(tangents, values, strict=True)
    return [None if v is None else avals.zero_tangent(v) if t is None else t for t, v in pairs]


def perturbed(values: Leaves) -> list[bool]:
    """Inside a function that is being differentiated, which of `values` have a derivative."""
    found = [False] * len(values)
    probe = jax.custom_jvp(lambda _: ())

    def rule(_: object, tangents: tuple[Leaves]) -> tuple[tuple[()], tuple[()]]:
        found[:] = present(nonzero(tangents[0]))
        return (), ()

    probe.defjvp(rule, symbolic_zeros=True)
    probe([value if differentiable(value) else None for value in values])
    return found


def _of_some(function: Function, primals: Leaves) -> Callable[[Leaves], tuple[Leaves, Leaves]]:
    """`function`, taking only the inputs that vary.

    It returns the outputs that then vary, and the others.
    """

    def varied(some: Leaves) -> tuple[Leaves, Leaves]:
        out = function(fill(some, primals))
        mask = perturbed(out)
        return keep_only(mask, out), keep_only([not flag for flag in mask], out)

    return varied


def jvp(function: Function, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
    """As `jax.jvp`, with None for a zero tangent, given or returned."""
    varying = keep_only(present(tangents), primals)
    some, found, rest = jax.jvp(_of_some(function, primals), (varying,), (tangents,), has_aux=True)
    return fill(some, rest), found


def values_under_vjp(function: Function, primals: Leaves, varying: Mask) -> Leaves:
    some, _, rest = jax.vjp(_of_some(function, primals), keep_only(varying, primals), has_aux=True)
    return fill(some, rest)


def jvp_by_transposing(function: Function, primals: Leaves, given: Leaves) -> tuple[Leaves, Leaves]:
    """As `jvp`, for a function with a `custom_vjp`, whose backward rule must then be linear."""
    varying = keep_only(present(given), primals)
    some, pull_back, rest = jax.vjp(_of_some(function, primals), varying, has_aux=True)
    try:
        (found,) = jax.linear_transpose(pull_back, some)((given,))
    except (AssertionError, *NO_DERIVATIVE) as error:
        raise TypeError(
            "this derivative of a loop needs the forward mode of its body, which holds a "
            "custom_vjp whose backward rule JAX cannot transpose; write that as a custom_jvp"
        ) from error
    return fill(some, rest), found


def reached(function: Callable[[Leaves], object], primals: Leaves) -> list[bool]:
    """Which of `primals` get a cotangent from the outputs of `function`. Nothing is computed."""
    found = [False] * len(primals)
    probe = jax.custom_vjp(lambda values: values)

    def backward(_: None, cotangents: Leaves) -> tuple[None]:
        found[:] = present(nonzero(cotangents))
        return (None,)

    values = jax.custom_derivatives.custom_vjp_primal_tree_values
    probe.defvjp(lambda given: (values(given), None), backward, symbolic_zeros=True)

    def pull_back() -> None:
        out, vjp = jax.vjp(lambda given: function(probe(given)), primals)
        vjp(jax.tree.map(avals.zero_cotangent, out))

    jax.eval_shape(pull_back)
    return found


_watched = core.Primitive("watched")
"""The identity, which notes whether a cotangent comes back through it."""


def _note_cotangent(cotangent: jax.Array, _: object, note: Callable[[], None]) -> Leaves:
    if not isinstance(cotangent, ad.Zero):
        note()
    return [cotangent]


_watched.def_abstract_eval(lambda aval, note: aval)
ad.primitive_transposes[_watched] = _note_cotangent


def transposed(function: Function, shapes: Leaves, cotangents: Leaves) -> Leaves:
    """As `jax.linear_transpose`, with None for a zero, which Equinox's rules tell from zeros."""
    reached: set[int] = set()

    def watching(linear: Leaves) -> Leaves:
        return function(
            [_watched.bind(x, note=partial(reached.add, i)) for i, x in enumerate(linear)]
        )

    (found,) = jax.linear_transpose(watching, shapes)(cotangents)
    return keep_only([i in reached for i in range(len(shapes))], found)


def checkpoint(function: Callable[..., Result], **options: object) -> Callable[..., Result]:
    """`jax.checkpoint` of the jitted function.

    On JAX 0.12.1, `checkify` fails on indexing that lies directly in a checkpoint, but not in a
    `jit`.
    """
    return jax.checkpoint(jax.jit(function), **options)  # type: ignore[arg-type]
