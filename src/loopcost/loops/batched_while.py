"""A while loop that `vmap` has batched, as one loop that goes on while any element does.

An element that has stopped is still stepped, and its result thrown away. A step from its final
state may have an infinite derivative, as `sqrt(x - 1)` has at 1. Even a zero cotangent turns that
into NaN, which reaches the gradient of a shared weight. So the derivative is taken at a stand-in: a
state from which a step really was taken. No result of a stand-in is ever kept.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.loops._jax import avals, jaxprs, kinds
from loopcost.loops._jax.traced import TracedWhile
from loopcost.loops._jax.vmap import Axes
from loopcost.loops.leaves import Leaves

WhileLoop = Callable[..., object]


def _where(going: jax.Array, new: jax.Array, old: jax.Array | bool, axis: int = 0) -> jax.Array:
    """`going` has the axes of the batch, which in the others begin at `axis`."""
    after = jnp.ndim(new) - axis - going.ndim
    return jnp.where(lax.expand_dims(going, [*range(axis), *range(-after, 0)]), new, old)


def _borrowing(going: jax.Array, value: jax.Array, axis: int = 0) -> jax.Array:
    """`value`, in which each element that has stopped has that of one that is going."""
    if going.size == 0:
        return value
    lent = lax.stop_gradient(value)
    for i, place in enumerate(jnp.unravel_index(jnp.argmax(going), going.shape)):
        lent = lax.dynamic_index_in_dim(lent, place, axis + i)
    return _where(going, value, lent, axis)


@jax.custom_jvp
def _unless_differentiated(value: jax.Array, otherwise: jax.Array) -> jax.Array:
    """They agree for the elements that are going. XLA computes only the one that is used."""
    return value


_unless_differentiated.defjvp(lambda primals, tangents: (primals[1], tangents[1]))


def _step(
    loop: TracedWhile, consts: Leaves, carry: Leaves, going: jax.Array, stand_in: Leaves | None
) -> Leaves:
    """`stand_in` has the body's constants and then its carry."""
    if stand_in is None:
        after = jaxprs.evaluate(loop.body, [*consts, *carry])
    else:
        values = jaxprs.evaluate(loop.body, lax.stop_gradient([*consts, *carry]))
        after = [
            _unless_differentiated(value, other) if avals.differentiable(value) else value
            for other, value in zip(jaxprs.evaluate(loop.body, stand_in), values, strict=True)
        ]
    return list(map(partial(_where, going), after, carry))


def _going(loop: TracedWhile, of_cond: Leaves, carry: Leaves) -> jax.Array:
    return jaxprs.evaluate(loop.cond, [*of_cond, *carry])[0]


def can_use_stand_ins(unbatched: TracedWhile) -> bool:
    """A collective or an `rbg` key would let one reach the other elements, and an effect show it.
    A backward rule need not take a zero cotangent to zero."""
    obstacles = kinds.uses_rbg, kinds.may_be_a_custom_vjp
    body = unbatched.body
    return not body.effects and not any(kinds.holds(kind, body) for kind in obstacles)


def with_known_axes(
    while_loop: WhileLoop, loop: TracedWhile, operands: Leaves, axes: Axes
) -> Leaves:
    """For a loop of ours. A stopped element borrows the carry and the constants of one going."""
    (of_cond, consts, init), const_axes = loop.split(operands), loop.split(axes).of_body

    def step(carry: Leaves) -> Leaves:
        going = _going(loop, of_cond, carry)
        pairs = zip([*consts, *carry], [*const_axes, *[0] * len(carry)], strict=True)
        stand_in = [x if axis is None else _borrowing(going, x, axis) for x, axis in pairs]
        return _step(loop, consts, carry, going, stand_in)

    return jax.tree.leaves(while_loop(lambda c: _going(loop, of_cond, c).any(), step, init))


def with_unknown_axes(while_loop: WhileLoop, loop: TracedWhile, operands: Leaves) -> Leaves:
    """For a loop that was batched before we saw it. Nothing tells which of its constants are.

    So an element stands in for itself, with the carry that its last step started from. One that
    takes no step borrows a first carry.
    """
    of_cond, consts, init = loop.split(operands)

    def changes_only_the_stopped(going: jax.Array, carry: Leaves, other: Leaves) -> jax.Array:
        """Nor does anything tell whether elements read one another, as through `pmean`. So try."""
        # One compiled body takes both steps, so that equal inputs give the very same bits.
        both = lax.stop_gradient([jnp.stack(pair) for pair in zip(carry, other, strict=True)])
        fixed = lax.stop_gradient(consts)
        results = lax.map(lambda one: jaxprs.evaluate(loop.body, [*fixed, *one]), both)
        is_same = [_where(going, (a == b) | ((a != a) & (b != b)), True) for a, b in results]
        return jnp.stack([flags.all() for flags in is_same]).all()

    def step(held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        carry, last_start = held
        going = _going(loop, of_cond, carry)
        start = list(map(partial(_where, going), carry, last_start))
        if loop.body.effects:
            return _step(loop, consts, carry, going, None), last_start
        is_harmless = changes_only_the_stopped(going, carry, start)
        stand_in = [*consts, *map(partial(jnp.where, is_harmless), start, carry)]
        return _step(loop, consts, carry, going, stand_in), lax.stop_gradient(start)

    going = _going(loop, of_cond, init)
    can_borrow = not avals.is_sharded(jax.typeof(going))
    first = lax.stop_gradient([_borrowing(going, leaf) if can_borrow else leaf for leaf in init])
    final = while_loop(lambda held: _going(loop, of_cond, held[0]).any(), step, (init, first))
    return jax.tree.leaves(final)[: len(init)]
