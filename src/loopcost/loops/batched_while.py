"""A while loop that `vmap` has batched, as one loop that goes on while any element does.

An element that has stopped is still stepped, and its result thrown away. A step from its final
state may have an infinite derivative, as `sqrt(x - 1)` has at 1. Even a zero cotangent turns that
into NaN (https://github.com/jax-ml/jax/issues/20601), which reaches the gradient of a shared
weight. So the derivative is taken at a stand-in: a state from which a step really was taken. No
result of a stand-in is ever kept.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves
from loopcost._jax.traced import TracedWhile
from loopcost._jax.vmap import Axes

WhileLoop = Callable[..., object]


def _where(going: jax.Array, new: jax.Array, old: jax.Array | float, axis: int = 0) -> jax.Array:
    """`new` for the elements that are going, and `old` for the others.

    The axes of the batch, which are all that `going` has, begin at `axis`.
    """
    after = jnp.ndim(new) - axis - going.ndim
    return jnp.where(lax.expand_dims(going, [*range(axis), *range(-after, 0)]), new, old)


def _borrowing(going: jax.Array, value: jax.Array, axis: int = 0) -> jax.Array:
    """`value`, with each stopped element's part replaced by that of an element that is going."""
    if going.size == 0:
        return value
    lent = lax.stop_gradient(value)
    for i, place in enumerate(jnp.unravel_index(jnp.argmax(going), going.shape)):
        lent = lax.dynamic_index_in_dim(lent, place, axis + i)
    return _where(going, value, lent, axis)


@jax.custom_jvp
def _unless_differentiated(value: jax.Array, otherwise: jax.Array) -> jax.Array:
    """`value` in a plain run, and `otherwise` under a derivative.

    XLA computes only the one in use.
    """
    return value


_unless_differentiated.defjvp(lambda primals, tangents: (primals[1], tangents[1]))


def masked_step(
    loop: TracedWhile, consts: Leaves, carry: Leaves, going: jax.Array, stand_in: Leaves
) -> Leaves:
    """A step that only the going elements keep. `stand_in` has the body's constants and carry."""
    values = jaxprs.evaluate(loop.body, lax.stop_gradient([*consts, *carry]))
    after = [
        _unless_differentiated(value, other) if avals.differentiable(value) else value
        for other, value in zip(jaxprs.evaluate(loop.body, stand_in), values, strict=True)
    ]
    return list(map(partial(_where, going), after, carry))


def _going(loop: TracedWhile, of_cond: Leaves, carry: Leaves) -> jax.Array:
    return jaxprs.evaluate(loop.cond, [*of_cond, *carry])[0]


def can_use_stand_ins(unbatched: TracedWhile) -> bool:
    """Whether a stopped element may be stepped from a stand-in unnoticed.

    A collective or an `rbg` key would let the stand-in reach the other elements, and an effect
    would show it. A `custom_vjp` need not take a zero cotangent to zero.
    """
    obstacles = kinds.uses_rbg, kinds.may_be_a_custom_vjp
    body = unbatched.body
    return not body.effects and not any(kinds.holds(kind, body) for kind in obstacles)


def with_stand_ins(
    while_loop: WhileLoop, loop: TracedWhile, operands: Leaves, axes: Axes
) -> Leaves:
    """Run a loop that `vmap` has just batched, along `axes`.

    A stopped element borrows the carry and the constants of one that is going. That needs to know
    which constants are batched, which nothing tells once `vmap` has run.
    """
    (of_cond, consts, init), const_axes = loop.split(operands), loop.split(axes).of_body

    def step(carry: Leaves) -> Leaves:
        going = _going(loop, of_cond, carry)
        pairs = zip([*consts, *carry], [*const_axes, *[0] * len(carry)], strict=True)
        stand_in = [x if axis is None else _borrowing(going, x, axis) for x, axis in pairs]
        return masked_step(loop, consts, carry, going, stand_in)

    return jax.tree.leaves(while_loop(lambda c: _going(loop, of_cond, c).any(), step, init))
