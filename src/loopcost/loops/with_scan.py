"""`loopcost.with_scan`: replace the loops that a function calls, by walking its jaxpr."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core

from loopcost.loops import compat, jaxprs
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.rewriting import Loop, Rewrite
from loopcost.loops.scan import scan as default_scan
from loopcost.loops.stateful import Modules
from loopcost.loops.while_loop import while_loop as default_while_loop

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

MUST_BE_PURE = (
    "loopcost.with_scan traces its function, which must be pure. Pass an NNX model as an argument, "
    "and wrap a NumPyro model's log density and not the model"
)
_HOLD_STATE = ("flax", "numpyro", "haiku")


def with_scan(
    function: Callable[Arguments, Output],
    scan: Loop = default_scan,
    while_loop: Loop | None = default_while_loop,
) -> Callable[Arguments, Output]:
    """The same function, with every loop inside it replaced. Nothing is patched.

    Wrap the loss, and differentiate the result. It reaches `lax.map` and `fori_loop` too, at any
    depth, but leaves alone whatever has a custom derivative rule. With `while_loop=None`, it
    leaves while loops alone as well.
    """
    if not (callable(function) and callable(scan) and (while_loop is None or callable(while_loop))):
        raise TypeError(
            "with_scan takes a function, a scan that is called as lax.scan is, and a while_loop "
            "that is called as lax.while_loop is, or None"
        )
    replacing = _Replacing(scan, while_loop)

    @functools.wraps(function)
    def replaced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        modules = Modules((args, kwargs))
        traced, rebuild = _trace(functools.partial(modules.call, function))
        if not replacing.finds_any(traced.jaxpr):
            name = getattr(function, "__name__", type(function).__name__)
            warnings.warn(f"loopcost.with_scan found no scan to replace in {name}", stacklevel=2)
        # Outputs that the function drops then count against no limit.
        jaxpr, consts = compat.opened(traced)
        needed = compat.pruned(jaxpr)
        env = jaxprs.run(needed.eqns, dict(zip(needed.constvars, consts, strict=True)), replacing)
        output, changes = rebuild(jaxprs.read(env, needed.outvars))
        modules.update(changes)
        return output

    return replaced


def _trace(function: Callable[[], Output]) -> tuple[core.ClosedJaxpr, Callable[[Leaves], Output]]:
    """The jaxpr of the arrays that it returns, and how to put those back among the other leaves."""
    structure, static = jax.tree.structure(None), []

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
    arrays.__name__ = arrays.__qualname__ = f"one given to with_scan ({MUST_BE_PURE})"
    try:
        return jax.make_jaxpr(arrays)(), rebuild
    except Exception as error:
        if type(error).__module__.startswith(_HOLD_STATE):
            error.add_note(f"{MUST_BE_PURE}.")
        raise


@dataclass(frozen=True)
class _Replacing(Rewrite):
    scan: Loop
    while_loop: Loop | None

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name == "while" and self.while_loop:
            parts = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
            return not any(map(compat.unrepeatable, parts))
        return eqn.primitive.name == "scan"

    def rebuild_scan(self, eqn: core.JaxprEqn, args: Leaves, scan: Loop = lax.scan) -> Leaves:
        return super().rebuild_scan(eqn, args, self.scan)

    def rebuild_while(
        self, eqn: core.JaxprEqn, args: Leaves, while_loop: Loop = lax.while_loop
    ) -> Leaves:
        if self.while_loop and self.wants(eqn):
            while_loop = self.while_loop
        return super().rebuild_while(eqn, args, while_loop)
