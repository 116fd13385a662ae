"""A scan's body, traced once, as a step that fetches its own slice of `xs`.

A step that fetches its slice can be grouped in any way without reshaping or cutting `xs`, which
would copy it. `lax.scan` does the tracing, so a carry that is only read has become a constant here,
and an output that merely forwards an input is gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves
from loopcost._jax.traced import TracedScan

LARGE_WEIGHT_BYTES = 16 << 10
"""Below this size, one slow kernel for all the weights' gradients beats many quick ones."""


class State(NamedTuple):
    """What passes from one step to the next."""

    position: jax.Array
    carry: Leaves
    grad_accumulators: Leaves
    """The inputs of the body that are differentiated. Steps use their derivatives and never their
    values, so no checkpoint stores them. In the backward pass they are the gradients so far."""


def row(array: jax.Array, index: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def barrier(leaves: Leaves, least_rank: int = 1) -> Leaves:
    """A barrier on each array of floats, so that XLA fuses nothing across it."""

    def behind_one(leaf: jax.Array) -> jax.Array:
        is_worth_it = avals.differentiable(jax.typeof(leaf)) and jnp.ndim(leaf) >= least_rank
        return lax.optimization_barrier(leaf) if is_worth_it else leaf

    return jax.tree.map(behind_one, leaves)


def has_a_large_weight(consts: Leaves) -> bool:
    """Whether the sums into a weight's gradient need barriers between steps.

    The CPU back end of JAX 0.12.1 would else merge the outer products of several written-out
    steps, and fail to vectorize that kernel.
    """
    return any(avals.device_bytes(jax.typeof(weight)) >= LARGE_WEIGHT_BYTES for weight in consts)


def _gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Some rows of an array.

    It is a gather and not a slice, because XLA then adds to the array's gradient in place, by one
    scatter.
    """
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _accumulating(
    has_barrier: bool, whole: jax.Array, value: jax.Array, first_row: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Give `value` the derivative of `whole`, or of as many rows of it from `first_row` on.

    A value differentiated through a closure costs a gradient of its full size in each level of
    loop. Threaded through the steps it has one, which is updated in place.
    """
    return whole, value


@_accumulating.defjvp
def _(has_barrier: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    whole, value, first_row = primals
    d_value = d_whole = tangents[0]
    if first_row is not None:
        d_value = _gather(d_whole, first_row + jnp.arange(len(value), dtype=first_row.dtype))
    elif has_barrier and jnp.ndim(whole) > 1:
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
    has_barriers: bool = False
    """Whether an `optimization_barrier` follows each step. Without it, XLA fuses a written-out step
    into each place where the next reads its carry, and so computes it again for each."""

    @classmethod
    def of(cls, scan: TracedScan, operands: Leaves) -> tuple["Body", Leaves]:
        """The body that reads these operands, and its first carry."""
        consts, init, xs = scan.split(operands)
        return cls(scan.body, consts, xs, scan.length, scan.reverse), init

    @property
    def stride(self) -> int:
        return -1 if self.reverse else 1

    @property
    def inputs(self) -> Leaves:
        return [*self.consts, *self.xs]

    def reading(self, inputs: Leaves) -> "Body":
        """The same body, with other values for its `inputs`."""
        return replace(self, consts=inputs[: len(self.consts)], xs=inputs[len(self.consts) :])

    def first_position(self) -> jax.Array:
        # Unlike a constant, a sum belongs to the current mesh, which JAX 0.10 needs to unroll.
        return jnp.int32(0) + (self.length - 1 if self.reverse else 0)

    @cached_property
    def has_barriers_on_gradients(self) -> bool:
        return self.has_barriers and has_a_large_weight(self.consts)

    def after_a_step(self, carry: Leaves) -> Leaves:
        return barrier(carry) if self.has_barriers else carry

    def __call__(self, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        """Take one step, as the function that `lax.scan` is given does."""
        out = jaxprs.evaluate(self.jaxpr, [*self.consts, *carry, *x])
        return self.after_a_step(out[: len(carry)]), out[len(carry) :]

    def plain(
        self, init: Leaves, unroll: int = 1, step: Callable[..., tuple] | None = None
    ) -> Leaves:
        """The final carry and the outputs, by `lax.scan` of the body or of `step`."""
        step = step or self.__call__
        length = None if self.xs else self.length  # It may be symbolic, which only `xs` can say.
        carry, ys = lax.scan(step, init, self.xs, length, self.reverse, unroll)
        return [*carry, *ys]

    def fetch(self, state: State, count: int) -> tuple[State, "Body"]:
        """The state with its position moved on by `count` steps, and a body that holds only the
        `xs` of those steps."""
        start = state.position - (count - 1) if self.reverse else state.position
        accumulators, values = [], []
        for i, (whole, value) in enumerate(zip(state.grad_accumulators, self.inputs, strict=True)):
            first_row = None if i < len(self.consts) else start
            if first_row is not None:
                value = lax.dynamic_slice_in_dim(value, start, count, allow_negative_indices=False)
            if whole is not None:
                whole, value = _accumulating(
                    self.has_barriers_on_gradients, whole, value, first_row
                )
            accumulators.append(whole)
            values.append(value)
        after = State(state.position + count * self.stride, state.carry, accumulators)
        return after, replace(self.reading(values), length=count)

    def step(self, state: State) -> tuple[State, Leaves]:
        """Take one step. Its outputs get a leading axis of length one."""
        after, one = self.fetch(state, 1)
        carry, ys = one(state.carry, [lax.squeeze(x, [0]) for x in one.xs])
        return after._replace(carry=carry), [jnp.expand_dims(y, 0) for y in ys]

    def without_slices_of_xs(self, policy: Callable[..., bool]) -> Callable[..., bool]:
        """`policy`, changed never to save a slice of `xs`.

        Saving one at every step would copy `xs`.
        """
        shapes = {leaf.shape for leaf in self.xs}

        def spare(primitive: core.Primitive, *types: jax.Array, **params: object) -> bool:
            if types and kinds.fetches_a_row(primitive, types[0].shape in shapes):
                return False
            return policy(primitive, *types, **params)

        return spare
