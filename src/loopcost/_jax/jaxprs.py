"""Evaluating, pruning and walking jaxprs."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from loopcost._jax.avals import shaped_like
from loopcost._jax.leaves import Leaves, Mask

Atom = core.Var | core.Literal
Rule = Callable[[core.JaxprEqn, Leaves], Leaves]
"""Evaluates one equation, given its operands."""
_ONLY_UNDER_X64 = ("float64", "complex128", "int64", "uint64")


def opened(jaxpr: Any) -> tuple[core.Jaxpr, Leaves]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


@contextmanager
def place_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """A context with the names, source lines and mesh that an equation was traced with."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def in_its_precision(eqn: core.JaxprEqn) -> AbstractContextManager[object]:
    """A context in which what is written anew for an equation keeps its 64-bit types.

    One that was traced under a local `jax.enable_x64` is rewritten after that has ended, when
    `jax.numpy` would silently narrow each new value to 32 bits.
    """
    return precision_for(atom.aval for atom in (*eqn.invars, *eqn.outvars))


def precision_for(types: Iterable[jax.core.AbstractValue]) -> AbstractContextManager[object]:
    needs_64_bits = any(str(getattr(aval, "dtype", None)) in _ONLY_UNDER_X64 for aval in types)
    return jax.enable_x64(True) if needs_64_bits else nullcontext()


def is_concrete(value: object) -> bool:
    """Whether a value is known now, as it is outside `jit` even under `jax.grad`."""
    return not isinstance(value, jax.core.Tracer) or value.to_concrete_value() is not None


def key_of(eqn: core.JaxprEqn) -> Hashable:
    """A key that is equal for equations that do the same to their operands."""
    return eqn.primitive, tuple(eqn.params.items())


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> Leaves:
    with place_of(eqn):
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def read(env: dict[core.Var, Any], atoms: Iterable[Atom]) -> Leaves:
    return [atom.val if isinstance(atom, core.Literal) else env[atom] for atom in atoms]


def run(
    eqns: Iterable[core.JaxprEqn], env: dict[core.Var, Any], rule: Rule = bind
) -> dict[core.Var, Any]:
    """`env`, with the results of `eqns` added."""
    env = dict(env)
    for eqn in eqns:
        env.update(zip(eqn.outvars, rule(eqn, read(env, eqn.invars)), strict=True))
    return env


def evaluate(
    closed: core.Jaxpr | core.ClosedJaxpr, args: Sequence[Any], rule: Rule = bind
) -> Leaves:
    """Call a jaxpr, with `rule` in charge of each of its own equations."""
    jaxpr, consts = opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    return read(run(jaxpr.eqns, env, rule), jaxpr.outvars)


def retraced(function: Callable[..., Leaves], like: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`function`, traced for the inputs of another jaxpr."""
    with precision_for(like.in_avals):
        return jax.make_jaxpr(function)(*map(shaped_like, like.in_avals))


def pruned(jaxpr: core.Jaxpr, wanted: Mask | None = None) -> core.Jaxpr:
    """A jaxpr with the same inputs, and only the work that the `wanted` outputs need.

    By default that is all of them.
    """
    wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
    return partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=True)[0]


def pruned_whole(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same inputs and outputs, without the work that no output needs."""
    jaxpr, consts = opened(closed)
    return core.ClosedJaxpr(pruned(jaxpr), consts)


def inputs_read(jaxpr: core.Jaxpr, wanted: Mask) -> list[bool]:
    """Which inputs the `wanted` outputs need."""
    return list(partial_eval.dce_jaxpr(jaxpr, list(wanted))[1])


def variables(atoms: Iterable[Atom]) -> list[core.Var]:
    """The variables among these atoms, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs that an equation holds.

    JAX's high-level primitives keep theirs inside an object.
    """
    own = getattr(eqn.params.get("_prim"), "params", {})
    traced = [value.jaxpr for value in own.values() if isinstance(value, jax.stages.Traced)]
    found = [*core.jaxprs_in_params(eqn.params), *core.jaxprs_in_params(own), *traced]
    return [opened(jaxpr)[0] for jaxpr in found]


def equations(eqns: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These equations, and those within them at any depth."""
    for eqn in eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner.eqns)


def parameter_leaves(jaxpr: core.Jaxpr) -> Iterator[object]:
    """The values in the parameters of its equations, at any depth."""
    return (leaf for eqn in equations(jaxpr.eqns) for leaf in jax.tree.leaves(eqn.params))


def donated_inputs(jaxpr: core.Jaxpr) -> list[int]:
    """The places of the inputs that it donates to a jitted function."""
    given = [
        var
        for eqn in jaxpr.eqns
        for var, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    ]
    return [i for i, var in enumerate(jaxpr.invars) if any(var is other for other in given)]
