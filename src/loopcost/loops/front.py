"""What both loops do around their own work: the `jit`, the derivative rule, `vmap` and limits.

A loop is JAX's own until it is differentiated. Only a derivative rule knows which values vary, so
that is where it is analysed and its checkpoints are chosen.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import jax

from loopcost._jax import autodiff, avals, loop_call, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.primitives import warning_of_a_derivative
from loopcost._jax.vmap import Axes, Vmap
from loopcost.loops.memory.limits import Limit
from loopcost.loops.options import parse_bytes

SECOND_DERIVATIVE = (
    "memory= limits a first derivative. This loop is differentiated again, which holds more"
)


being_tuned = jax.make_user_context(False)
"""While `tune` traces a loss, `scan` is `lax.scan`, and a while loop is one equation that knows its
source line. JAX's caches keep such traces apart from others."""


def limit_of(memory: int | str | None) -> Limit | None:
    return None if memory is None else Limit(parse_bytes(memory))


@dataclass(frozen=True)
class ConfiguredLoop(ABC):
    """A traced loop and its options: all but its operands. It is a key of JAX's caches."""

    limit: Limit | None

    @abstractmethod
    def value(self, operands: Leaves) -> Leaves:
        """The flat outputs of JAX's own loop."""

    @abstractmethod
    def jvp(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """The outputs and their tangents, as a `custom_jvp` rule returns them.

        A None tangent is zero.
        """

    @abstractmethod
    def batched(self, vmap: Vmap, operands: Leaves, axes: Axes) -> tuple[Leaves, Axes]: ...

    @property
    def stays_an_equation(self) -> bool:
        """Whether the loop stays one equation of ours, which `vmap` or an outer loop can then
        find."""
        return True

    def __call__(self, operands: Leaves) -> Leaves:
        """Run the loop under `jit`, so that a second eager call compiles nothing."""
        return (loopcost_loop if being_tuned.value else _jitted)(self, *operands)

    def differentiable(self, operands: Leaves) -> Leaves:
        def rule(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
            (operands,) = primals
            if self.limit:  # Only a derivative of this rule differentiates its primals.
                operands = warning_of_a_derivative(operands, SECOND_DERIVATIVE)
            return self.jvp(operands, autodiff.nonzero(tangents[0]))

        loop = jax.custom_jvp(self.value)
        loop.defjvp(rule, symbolic_zeros=True)
        return loop(operands)

    def under(self, limit: Limit, operands: Leaves) -> Leaves:
        return replace(self, limit=limit)(operands)

    def for_a_batch(self, vmap: Vmap) -> Self:
        """The same loop with its limit multiplied by the batch, since a limit is for one
        element."""
        if self.limit is None:
            return self
        batch = self.limit.batch * max(avals.counted_as(vmap.size), 1)
        return replace(self, limit=replace(self.limit, batch=batch))


def loopcost_loop(loop: ConfiguredLoop, *operands: jax.Array) -> Leaves:
    if loop.stays_an_equation:
        return loop_call.call(loop, list(operands))
    return loop.differentiable(list(operands))


# Inlined, because JAX 0.12.1 stores a constant cotangent of `ys` whole if it has to cross a call.
_jitted = jax.jit(loopcost_loop, static_argnums=0, inline=versions.INLINES_ONLY_WHEN_STAGING)
