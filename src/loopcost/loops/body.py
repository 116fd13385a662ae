"""A scan's body, traced once, as a step that fetches its own slice of `xs`.

A step that fetches its slice can be grouped in any way without reshaping or cutting `xs`, which
would copy it. `lax.scan` does the tracing, so a carry that is only read has become a constant here,
and an output that merely forwards an input is gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost.loops import compat
from loopcost.loops.jaxprs import Leaves, differentiable, evaluate

LARGE_WEIGHT_BYTES = 16 << 10


class State(NamedTuple):
    """What passes from one step to the next."""

    position: jax.Array
    carry: Leaves
    tapped: Leaves
    """Those of `Body.inputs` that are differentiated. Each step taps their derivatives, and never
    reads their values, so no checkpoint stores them."""


def row(array: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def fence(leaves: Leaves, least_rank: int = 1) -> Leaves:
    """A barrier on each array of floats, so that XLA fuses nothing across it."""

    def fenced(leaf: jax.Array) -> jax.Array:
        is_worth_it = differentiable(jax.typeof(leaf)) and jnp.ndim(leaf) >= least_rank
        return lax.optimization_barrier(leaf) if is_worth_it else leaf

    return jax.tree.map(fenced, leaves)


def _gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Not a slice, because XLA folds a sum with its transpose into one scatter, in place."""
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tap(
    fenced: bool, whole: jax.Array, value: jax.Array, first_row: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Give `value` the derivative of `whole`, or of as many rows of it from `first_row` on.

    A value differentiated through a closure costs a gradient of its full size in each level of
    loop. Threaded through the steps it has one, which is updated in place.
    """
    return whole, value


@_tap.defjvp
def _tap_jvp(fenced: bool, primals: Any, tangents: Any) -> Any:
    whole, value, first_row = primals
    d_value = d_whole = tangents[0]
    if first_row is not None:
        d_value = _gather(d_whole, first_row + jnp.arange(len(value), dtype=first_row.dtype))
    elif fenced and jnp.ndim(whole) > 1:
        # Without it, XLA's CPU back end merges the outer products that several steps add to a
        # weight's gradient into one kernel, which it then fails to vectorize.
        d_whole = lax.optimization_barrier(d_whole)
    return (whole, value), (d_whole, d_value)


@dataclass(frozen=True)
class Body:
    """The user's function as a jaxpr from (consts, carry, x) to (carry, y), and what it reads."""

    jaxpr: core.ClosedJaxpr
    consts: Leaves
    xs: Leaves
    length: int
    reverse: bool
    fenced: bool = False
    """Whether a barrier follows each step. Without one, XLA fuses a written-out step into each
    place where the next reads its carry, and so computes it again for each."""

    @property
    def stride(self) -> int:
        return -1 if self.reverse else 1

    @property
    def inputs(self) -> Leaves:
        return [*self.consts, *self.xs]

    def reading(self, inputs: Leaves) -> "Body":
        """The same body, with other values for its `inputs`."""
        return replace(self, consts=inputs[: len(self.consts)], xs=inputs[len(self.consts) :])

    @cached_property
    def fences_gradients(self) -> bool:
        """With only small weights, one slow kernel is still faster than many quick ones."""
        sizes = (compat.device_bytes(jax.typeof(weight)) for weight in self.consts)
        return self.fenced and max(sizes, default=0) >= LARGE_WEIGHT_BYTES

    def fence(self, carry: Leaves) -> Leaves:
        return fence(carry) if self.fenced else carry

    def __call__(self, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        """As the function that `lax.scan` takes."""
        out = evaluate(self.jaxpr, [*self.consts, *carry, *x])
        return self.fence(out[: len(carry)]), out[len(carry) :]

    def plain(
        self, init: Leaves, unroll: int = 1, step: Callable[..., Any] | None = None
    ) -> Leaves:
        """The final carry and the outputs, by `lax.scan` of the body or of `step`."""
        step = step or self.__call__
        length = None if self.xs else self.length  # It may be symbolic, which only `xs` can say.
        carry, ys = lax.scan(step, init, self.xs, length, self.reverse, unroll)
        return [*carry, *ys]

    def fetch(self, state: State, count: int) -> tuple[State, "Body"]:
        """The state `count` steps on, its carry aside, and the body of those steps alone."""
        start = state.position - (count - 1) if self.reverse else state.position
        tapped, values = [], []
        for i, (whole, value) in enumerate(zip(state.tapped, self.inputs, strict=True)):
            first_row = None if i < len(self.consts) else start
            if first_row is not None:
                value = lax.dynamic_slice_in_dim(value, start, count, allow_negative_indices=False)
            if whole is not None:
                whole, value = _tap(self.fences_gradients, whole, value, first_row)
            tapped.append(whole)
            values.append(value)
        after = State(state.position + count * self.stride, state.carry, tapped)
        return after, replace(self.reading(values), length=count)

    def step(self, state: State) -> tuple[State, Leaves]:
        """Take one step. Its outputs get a leading axis of length one."""
        after, one = self.fetch(state, 1)
        carry, ys = one(state.carry, [lax.squeeze(x, [0]) for x in one.xs])
        return after._replace(carry=carry), [jnp.expand_dims(y, 0) for y in ys]

    def sparing_xs(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """`policy`, less the slices of `xs`: saving those at every step would copy it."""
        shapes = {leaf.shape for leaf in self.xs}

        def spare(primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
            fetches = primitive.name == "dynamic_slice" and avals[0].shape in shapes
            if fetches or primitive.name == "squeeze":
                return False
            return policy(primitive, *avals, **params)

        return spare


class Signature(NamedTuple):
    """All of a traced scan but its operands. Two calls of one function have equal signatures."""

    jaxpr: core.ClosedJaxpr
    consts: int
    carries: int
    length: int
    reverse: bool

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "Signature":
        params = eqn.params
        return cls(
            params["jaxpr"], *compat.scan_arity(eqn), params["length"], bool(params["reverse"])
        )

    def split(self, operands: Leaves) -> tuple[Body, Leaves]:
        """The body that reads these operands, and its first carry."""
        end = self.consts + self.carries
        consts, init, xs = operands[: self.consts], operands[self.consts : end], operands[end:]
        return Body(self.jaxpr, list(consts), list(xs), self.length, self.reverse), list(init)
