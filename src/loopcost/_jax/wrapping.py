"""A function whose jaxpr is rewritten on each call, as `with_scan` and `fuse` return."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend import core

from loopcost._jax import jaxprs, kinds, sources
from loopcost._jax.jaxprs import Rule
from loopcost._jax.leaves import Leaves
from loopcost._jax.nnx_modules import Modules

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

MUST_BE_PURE = (
    "loopcost.{} traces its function, which must be pure. Pass an NNX model as an argument, "
    "and wrap a NumPyro model's log density and not the model"
)
_HOLD_STATE = ("flax", "numpyro", "haiku")


class _CompiledOnce:
    """Spares a second call outside `jit` the compile that its loops would otherwise need again.

    JAX finds a compiled loop by its body's identity, and each rewriting makes a new body.
    """

    MOST_KEPT = 64

    def __init__(self) -> None:
        self._jitted: dict[Hashable, Callable[..., Leaves]] = {}

    def apply(self, rule: Rule, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        is_eager = all(jaxprs.is_concrete(arg) for arg in args)
        if not (is_eager and (kinds.is_jit(eqn) or kinds.is_loop(eqn))) or eqn.effects:
            return rule(eqn, args)
        # `tune` may have other settings for the same loop on another line.
        key = jaxprs.key_of(eqn), tuple(sources.callers(eqn))
        if key not in self._jitted:
            if len(self._jitted) == self.MOST_KEPT:
                del self._jitted[next(iter(self._jitted))]
            self._jitted[key] = jax.jit(lambda *args: rule(eqn, list(args)))
        with jaxprs.in_its_precision(eqn):
            return self._jitted[key](*args)


def rewritten(
    function: Callable[Arguments, Output],
    front: str,
    rule_for: Callable[[core.Jaxpr], Rule],
    why_not_rewritten: Callable[[core.Jaxpr, str], str | None],
) -> Callable[Arguments, Output]:
    """`function`, evaluated by a rule, on behalf of the public function that is named `front`.

    `why_not_rewritten(jaxpr, name)` says what the user should be warned of, if anything.
    """
    name = getattr(function, "__name__", type(function).__name__)
    compiled = _CompiledOnce()

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        modules = Modules((args, kwargs))
        traced, rebuild = _trace(functools.partial(modules.call, function), front)
        if problem := why_not_rewritten(traced.jaxpr, name):
            warnings.warn(f"loopcost.{front} {problem}", stacklevel=2)
        # Outputs that the function drops then count against no limit.
        jaxpr, consts = jaxprs.opened(traced)
        needed = jaxprs.pruned(jaxpr)
        env = dict(zip(needed.constvars, consts, strict=True))
        env = jaxprs.run(needed.eqns, env, functools.partial(compiled.apply, rule_for(needed)))
        output, changes = rebuild(jaxprs.read(env, needed.outvars))
        modules.update(changes)
        return output

    return wrapped


def _trace(
    function: Callable[[], Output], front: str
) -> tuple[core.ClosedJaxpr, Callable[[Leaves], Output]]:
    """The jaxpr of the arrays that it returns, and how to put those back among the other leaves."""
    structure, static = jax.tree.structure(None), []
    must_be_pure = MUST_BE_PURE.format(front)

    def arrays() -> Leaves:
        nonlocal structure, static
        leaves, structure = jax.tree.flatten(function())
        static = [None if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]
        return [leaf for leaf, kept in zip(leaves, static, strict=True) if kept is None]

    def rebuild(found: Leaves) -> Output:
        rest = iter(found)
        return jax.tree.unflatten(
            structure, [next(rest) if leaf is None else leaf for leaf in static]
        )

    # A value that escapes fails only later, in an error that quotes the traced function's name.
    arrays.__name__ = arrays.__qualname__ = f"one given to {front} ({must_be_pure})"
    try:
        return jax.make_jaxpr(arrays)(), rebuild
    except Exception as error:
        if type(error).__module__.startswith(_HOLD_STATE):
            error.add_note(f"{must_be_pure}.")
        raise
