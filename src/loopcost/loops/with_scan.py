"""`loopcost.with_scan`: replace the loops that a function calls, by walking its jaxpr."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
from jax.extend import core

from loopcost._jax import kinds, rewriting, sources
from loopcost._jax.leaves import Leaves
from loopcost._jax.primitives import forward_mode_only
from loopcost._jax.rewriting import Loop, Rewrite
from loopcost._jax.traced import TracedWhile
from loopcost._jax.wrapping import Arguments, Output, rewritten
from loopcost.loops.scan import scan as default_scan
from loopcost.loops.while_loop import while_loop as default_while_loop

STOPS_ON_A_FLOAT = (
    "reverse mode does not work for the lax.while_loop at {}, and loopcost.with_scan left that "
    "alone, because the number of its steps depends on a float. If the steps are the model, as in "
    "an adaptive integrator, give with_scan while_loop=loopcost.while_loop. If they only find a "
    "solution, their gradient can be far from the solution's: put the solver in lax.custom_root"
)
AROUND_A_VMAP = (
    "reverse mode does not work for the lax.while_loop at {}, which vmap has batched. An element "
    "that has stopped is still stepped, and could put a NaN in the gradient. Put the wrapper "
    "inside the vmap: jax.vmap(loopcost.with_scan(f)). Or write the loop as loopcost.while_loop"
)


def with_scan(
    function: Callable[Arguments, Output],
    scan: Loop = default_scan,
    while_loop: Loop | Literal["counted"] | None = "counted",
) -> Callable[Arguments, Output]:
    """The same function, with the loops inside it replaced. Nothing is patched.

    Wrap the loss, and differentiate the result. It reaches `lax.map` and `fori_loop` too, at any
    depth, but leaves alone whatever has a custom derivative rule.

    Args:
        while_loop: By default, `loopcost.while_loop` replaces those while loops whose number of
            steps depends on no float. A function replaces all of them, and None none.
    """
    is_valid = while_loop in ("counted", None) or callable(while_loop)
    if not (callable(function) and callable(scan) and is_valid):
        raise TypeError(
            "with_scan takes a function, a scan that is called as lax.scan is, and a while_loop "
            "that is called as lax.while_loop is, or None"
        )
    replacing = Replacing(scan, while_loop)
    return rewritten(function, "with_scan", lambda _: replacing, replacing.why_not_rewritten)


@dataclass(frozen=True)
class Replacing(Rewrite):
    scan: Loop
    while_loop: Loop | Literal["counted"] | None
    refusal: ClassVar[str] = STOPS_ON_A_FLOAT

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if kinds.is_while(eqn) and self.while_loop:
            loop = TracedWhile.of(eqn)
            return not kinds.unrepeatable(loop.cond, loop.body)
        return kinds.is_scan(eqn)

    def loop_for(self, eqn: core.JaxprEqn) -> Loop | None:
        """The function to put in a loop's place, or None for a while loop that is to stay JAX's."""
        if kinds.is_scan(eqn):
            return self.scan
        if callable(self.while_loop):
            return self.while_loop
        return default_while_loop if TracedWhile.of(eqn).is_counted else None

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        instead = self.loop_for(eqn)
        if instead and kinds.is_scan(eqn):
            return self.rebuild_scan(eqn, args, instead)
        if instead and not (loop := TracedWhile.of(eqn)).is_batched:
            return jax.tree.leaves(instead(*loop.as_functions(args, self)))
        # A solver that starts at its answer takes no step, so its steps have a gradient of 0.
        refusal = AROUND_A_VMAP if instead else self.refusal
        return forward_mode_only(
            self.rebuild_while(eqn, args), refusal.format(sources.summary(eqn))
        )

    def why_not_rewritten(self, jaxpr: core.Jaxpr, name: str) -> str | None:
        """What the user should know of the loops that are not replaced."""
        hiding = list(self.hiding_places(jaxpr))
        for eqn in hiding:
            if not (kinds.has_a_custom_rule(eqn) or rewriting.is_left_alone(eqn)):
                return (
                    f"cannot see into the {kinds.name_of(eqn)} at {sources.summary(eqn)}, "
                    "and has left the loops there as they are"
                )
        if self.finds_any(jaxpr):
            return None
        if any(map(kinds.has_a_custom_rule, hiding)):
            return (
                f"replaced nothing in {name}, whose loops all lie behind custom derivative rules. "
                "Those rules decide what the gradient keeps"
            )
        return f"found no scan to replace in {name}"
