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


def with_known_axes(
    while_loop: WhileLoop, loop: TracedWhile, operands: Leaves, axes: Axes
) -> Leaves:
    """Run a batched loop whose batch axes are known, because `vmap` met one of our loops.

    A stopped element borrows the carry and the constants of one that is going.
    """
    (of_cond, consts, init), const_axes = loop.split(operands), loop.split(axes).of_body

    def step(carry: Leaves) -> Leaves:
        going = _going(loop, of_cond, carry)
        pairs = zip([*consts, *carry], [*const_axes, *[0] * len(carry)], strict=True)
        stand_in = [x if axis is None else _borrowing(going, x, axis) for x, axis in pairs]
        return masked_step(loop, consts, carry, going, stand_in)

    return jax.tree.leaves(while_loop(lambda c: _going(loop, of_cond, c).any(), step, init))


def _equal_where(going: jax.Array, some: Leaves, others: Leaves) -> jax.Array:
    """Whether two lists of arrays are equal in the going elements. A NaN equals a NaN."""
    pairs = zip(some, others, strict=True)
    is_same = [_where(going, (a == b) | ((a != a) & (b != b)), True) for a, b in pairs]
    return jnp.stack([flags.all() for flags in is_same]).all()


def _change_only_the_stopped(
    loop: TracedWhile, going: jax.Array, operands: Leaves, *changed: Leaves
) -> list[jax.Array]:
    """For each change to the body's operands, whether the going elements' step stays the same."""
    # One compiled body takes every step, so that equal inputs give the very same bits.
    varying = [i for i, x in enumerate(operands) if any(other[i] is not x for other in changed)]
    fixed, tries = lax.stop_gradient((operands, [operands, *changed]))

    def step(values: Leaves) -> Leaves:
        given = dict(zip(varying, values, strict=True))
        return jaxprs.evaluate(loop.body, [given.get(i, x) for i, x in enumerate(fixed)])

    results = lax.map(step, [jnp.stack([one[i] for one in tries]) for i in varying])
    own, *others = ([leaf[place] for leaf in results] for place in range(len(tries)))
    return [_equal_where(going, own, other) for other in others]


def _axes_like_the_batchs(batch: tuple[int, ...], consts: Leaves) -> list[tuple[int, int]]:
    """Each float constant's place, paired with each of its axes that may be the batch's."""
    return [
        (i, axis)
        for i, const in enumerate(consts)
        for axis in range(jnp.ndim(const))
        if avals.differentiable(const) and const.shape[axis : axis + len(batch)] == batch
    ]


def why_no_stand_in(loop: TracedWhile, operands: Leaves) -> str | None:
    """In words, anything that stops `with_unknown_axes` from keeping NaN out of a gradient."""
    (going,) = loop.cond.out_avals
    if avals.is_sharded(going):
        return "its batch is sharded"
    if loop.body.effects:
        return "its body has an effect"
    # An inner loop that waits to converge might never end on the NaN that is tried.
    needs_a_trial = _axes_like_the_batchs(avals.shape_of(going), loop.split(operands).of_body)
    if needs_a_trial and kinds.holds(kinds.is_while, loop.body):
        return "its body holds another while loop"
    return None


def _for_elements_that_take_no_step(
    loop: TracedWhile, going: jax.Array, consts: Leaves, init: Leaves
) -> tuple[Leaves, Leaves] | None:
    """Two versions of the body's constants, for elements that stop before their first step.

    In one such elements borrow from a going element, and in the other they hold NaN.

    A padded row's own constants may make the step's derivative infinite, as x = 0 does that of
    `sqrt(w * x)`. An axis is taken for the batch's if what is put in those elements' places along
    it reaches no other element. Both NaN and the borrowed values are tried. In a shared weight of
    ones, borrowed values change no result, and would yet lose a part of its gradient. In a shared
    mask that is read as `mask > 0`, NaN passes for 0.
    """
    candidates = _axes_like_the_batchs(going.shape, consts)
    if not candidates:
        return None

    def are_batched() -> list[jax.Array]:
        tries = [
            [*consts[:i], new, *consts[i + 1 :], *init]
            for i, axis in candidates
            for new in (_where(going, consts[i], jnp.nan, axis), _borrowing(going, consts[i], axis))
        ]
        passed = _change_only_the_stopped(loop, going, [*consts, *init], *tries)
        return list(map(jnp.logical_and, passed[::2], passed[1::2]))

    found = lax.cond(going.all(), lambda: [jnp.array(False)] * len(candidates), are_batched)
    borrowed, marked = list(consts), list(consts)
    for (i, axis), is_batched in zip(candidates, found, strict=True):
        borrowed[i] = jnp.where(is_batched, _borrowing(going, borrowed[i], axis), borrowed[i])
        marked[i] = _where(going | ~is_batched, marked[i], jnp.nan, axis)
    return borrowed, marked


def with_unknown_axes(while_loop: WhileLoop, loop: TracedWhile, operands: Leaves) -> Leaves:
    """Run a loop that `vmap` batched before we saw it, so that nothing tells which constants it
    batched.

    So an element stands in for itself, with the carry that its last step started from. One that
    takes no step borrows a first carry, and those constants that prove to be batched.
    Nor does anything tell whether elements read one another, as through `pmean`. So it tries.
    """
    of_cond, consts, init = loop.split(operands)
    going = _going(loop, of_cond, init)
    first = lax.stop_gradient([_borrowing(going, leaf) for leaf in init])
    lent = _for_elements_that_take_no_step(loop, going, consts, init)

    def stand_in(going: jax.Array, carry: Leaves, start: Leaves) -> Leaves:
        tries = [[*consts, *start], *([*others, *carry] for others in lent or ())]
        may_restart, *passed = _change_only_the_stopped(loop, going, [*consts, *carry], *tries)
        pairs = zip(lent[0] if lent else consts, consts, strict=True)
        chosen = [
            own if new is own else jnp.where(jnp.logical_and(*passed), new, own)
            for new, own in pairs
        ]
        return [*chosen, *map(partial(jnp.where, may_restart), start, carry)]

    def step(held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        carry, last_start = held
        going = _going(loop, of_cond, carry)
        start = list(map(partial(_where, going), carry, last_start))
        after = masked_step(loop, consts, carry, going, stand_in(going, carry, start))
        return after, lax.stop_gradient(start)

    final = while_loop(lambda held: _going(loop, of_cond, held[0]).any(), step, (init, first))
    return jax.tree.leaves(final)[: len(init)]
