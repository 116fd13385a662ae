"""Evaluating jaxprs, and finding out which values a derivative reaches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from loopcost.loops import compat

Leaves = list[Any]
"""Arrays, or None in the place of one that is left out."""
Result = TypeVar("Result")
Mask = Sequence[bool]
Rule = Callable[[core.JaxprEqn, Leaves], Leaves]


def read(env: dict[core.Var, Any], atoms: Iterable[Any]) -> Leaves:
    return [atom.val if isinstance(atom, core.Literal) else env[atom] for atom in atoms]


def run(
    eqns: Iterable[core.JaxprEqn], env: dict[core.Var, Any], rule: Rule = compat.bind
) -> dict[core.Var, Any]:
    """`env`, with the results of `eqns` added."""
    env = dict(env)
    for eqn in eqns:
        env.update(zip(eqn.outvars, rule(eqn, read(env, eqn.invars)), strict=True))
    return env


def evaluate(closed: Any, args: Sequence[Any], rule: Rule = compat.bind) -> Leaves:
    """Call a jaxpr, with `rule` in charge of each of its own equations."""
    jaxpr, consts = compat.opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    return read(run(jaxpr.eqns, env, rule), jaxpr.outvars)


def intercepted(loop: Callable[[], Result], rule: Rule) -> Result:
    """The result of one of JAX's loops, which traces and checks the body, while `rule` runs it."""
    traced, shape = jax.make_jaxpr(lambda: loop(), return_shape=True)()
    out = evaluate(traced, [], rule)
    # An output that forwards an input may be a constant of the trace, and so not yet an array.
    out = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in out]
    return jax.tree.unflatten(jax.tree.structure(shape), out)


def variables(atoms: Iterable[core.Var | core.Literal]) -> list[core.Var]:
    """Each once, without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def differentiable(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def keep_only(mask: Mask, values: Sequence[Any]) -> Leaves:
    """`values`, with None in the places that `mask` does not mark."""
    return [value if kept else None for kept, value in zip(mask, values, strict=True)]


def spread(mask: Mask, values: Iterable[Any]) -> Leaves:
    """`values` in the places that `mask` marks, and None in the others."""
    rest = iter(values)
    return [next(rest) if marked else None for marked in mask]


def present(values: Sequence[Any]) -> list[bool]:
    return [value is not None for value in values]


def fill(holes: Sequence[Any], values: Sequence[Any]) -> Leaves:
    """`holes`, with each None taken from `values`."""
    return [value if hole is None else hole for hole, value in zip(holes, values, strict=True)]


def add(first: Leaves, second: Leaves) -> Leaves:
    """Sums of derivatives, where None is zero."""
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]


def nonzero(derivatives: Sequence[Any]) -> Leaves:
    """Tangents or cotangents, with None for each that is known to be zero."""
    return [
        None if d is None or isinstance(d, SymbolicZero) or not differentiable(d) else d
        for d in derivatives
    ]


def or_zero(tangents: Leaves, values: Leaves) -> Leaves:
    """The reverse of `nonzero`, for a `custom_jvp` rule to return."""
    return fill(tangents, [compat.zero_tangent(value) for value in values])


def perturbed(values: Leaves) -> list[bool]:
    """Inside a function that is being differentiated, which of `values` have a derivative."""
    found = [False] * len(values)
    probe = jax.custom_jvp(lambda _: ())

    def rule(_: object, tangents: tuple[Leaves]) -> tuple[tuple[()], tuple[()]]:
        found[:] = present(nonzero(tangents[0]))
        return (), ()

    probe.defjvp(rule, symbolic_zeros=True)
    probe(
        [value if hasattr(value, "dtype") and differentiable(value) else None for value in values]
    )
    return found


def jvp(
    function: Callable[[Leaves], Leaves], primals: Leaves, tangents: Leaves
) -> tuple[Leaves, Leaves]:
    """As `jax.jvp`, with None for a zero tangent, given or returned."""

    def varied(some: Leaves) -> tuple[Leaves, Leaves]:
        out = function(fill(some, primals))
        mask = perturbed(out)
        return keep_only(mask, out), keep_only([not flag for flag in mask], out)

    some, out, rest = jax.jvp(
        varied, (keep_only(present(tangents), primals),), (tangents,), has_aux=True
    )
    return fill(some, rest), out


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
        vjp(jax.tree.map(compat.zero_cotangent, out))

    jax.eval_shape(pull_back)
    return found
