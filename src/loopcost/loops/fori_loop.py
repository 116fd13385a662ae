"""A `fori_loop` that unrolls while tracing, so that no back end has to know how."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost.loops.options import unroll_factor

Carry = TypeVar("Carry")


class _TracedBody(Generic[Carry]):
    """The body as `lax.fori_loop` traces it, with the types that lax gives the index and the carry.

    Calling the Python function for each step would differ from lax. A body that edits a dict in
    its carry would edit `init`, and a carry of 0 would stay a Python int.
    """

    def __init__(
        self, lower: object, upper: object, body: Callable[[Any, Carry], Carry], init: Carry
    ) -> None:
        # lax calls this twice if it must promote a weakly typed carry. The last call counts.
        def noting(index: jax.Array, carry: Carry) -> Carry:
            self.jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(index, carry)
            self.structure = jax.tree.structure(shapes)
            return self(index, carry)

        final = jax.eval_shape(lambda: lax.fori_loop(lower, upper, noting, init))
        self.index_dtype = self.jaxpr.in_avals[0].dtype
        self.init = jax.tree.map(_as_type, init, final)

    def __call__(self, index: int | jax.Array, carry: Carry) -> Carry:
        leaves = core.jaxpr_as_fun(self.jaxpr)(jnp.asarray(index), *jax.tree.leaves(carry))
        return jax.tree.unflatten(self.structure, leaves)


def _as_type(value: jax.typing.ArrayLike, like: jax.ShapeDtypeStruct) -> jax.Array:
    array = jnp.asarray(value)
    is_right = array.dtype == like.dtype and jax.typeof(array).weak_type == like.weak_type
    return array if is_right else array.astype(like.dtype)


def fori_loop(
    lower: int | jax.Array,
    upper: int | jax.Array,
    body: Callable[[Any, Carry], Carry],
    init: Carry,
    *,
    unroll: int | bool = 1,
) -> Carry:
    """As `lax.fori_loop`, but any `unroll` works in a Pallas kernel, on Triton and Mosaic GPU.

    `unroll` need not divide the length, and the bounds may be traced. The steps left over are
    written out when the bounds are static, and run in a second loop when they are not.
    """
    for bound in (lower, upper):
        if jnp.ndim(bound) or not jnp.issubdtype(jnp.result_type(bound), jnp.integer):
            raise TypeError(f"fori_loop's bounds must be integer scalars, not {bound!r}")
    traced = isinstance(lower, jax.core.Tracer) or isinstance(upper, jax.core.Tracer)
    length = None if traced else max(int(upper) - int(lower), 0)
    factor = unroll_factor(unroll, length)

    if jax.config.jax_disable_jit or (traced and factor == 1):
        return lax.fori_loop(lower, upper, body, init)
    step = _TracedBody(lower, upper, body, init)
    if length is None:
        return _with_traced_bounds(jnp.asarray(lower), jnp.asarray(upper), step, factor)

    def write_out(first: int | jax.Array, count: int, carry: Carry) -> Carry:
        for offset in range(count):
            carry = step(first + offset, carry)
        return carry

    start, trips = int(lower), length // factor
    if trips <= 1:
        return write_out(start, length, step.init)
    carry = lax.fori_loop(
        0, trips, lambda t, c: write_out(start + t * factor, factor, c), step.init
    )
    return write_out(start + trips * factor, length % factor, carry)


def _with_traced_bounds(
    lower: jax.Array, upper: jax.Array, step: _TracedBody[Carry], factor: int
) -> Carry:
    # From -100 to 100 is more steps than an int8 can count.
    counter = jnp.int32 if step.index_dtype.itemsize < 4 else step.index_dtype
    lower, upper = (bound.astype(step.index_dtype).astype(counter) for bound in (lower, upper))
    span = jnp.maximum(upper, lower) - lower
    trips = lax.div(span, jnp.full_like(span, factor))

    def one_step(index: jax.Array, carry: Carry) -> Carry:
        return step(index.astype(step.index_dtype), carry)

    def trip(t: jax.Array, carry: Carry) -> Carry:
        first = lower + t * factor
        for offset in range(factor):
            carry = one_step(first + offset, carry)
        return carry

    # lax takes a Python 0 beside a signed bound alone.
    zero = 0 if jnp.issubdtype(counter, jnp.signedinteger) else jnp.zeros_like(trips)
    left_over = lower + trips * factor
    return lax.fori_loop(left_over, upper, one_step, lax.fori_loop(zero, trips, trip, step.init))
