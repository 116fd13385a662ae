"""A while loop under `shard_map` whose devices each stop at their own step.

A device must never wait for one that has left the loop. But JAX casts a shared weight to a varying
value where the body first uses it, and the transpose of that cast is a sum over the devices. So the
casts are moved out of the loop, and the gradient is summed once, after it. Where a cast cannot be
moved, the devices take their steps together.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only
from loopcost._jax.traced import TracedWhile, with_jits_inlined
from loopcost.loops import batched_while

Carry = TypeVar("Carry")


def with_a_varying_carry(
    cond: Callable[[Carry], jax.Array | bool], body: Callable[[Carry], Carry], init: Carry
) -> tuple[Callable[[Carry], Carry], Carry]:
    """The body and the first carry, cast to vary over the axes that the loop's test varies over.

    A counter that starts at 0 everywhere ends up different on devices that stop apart.

    JAX leaves its type as one that the devices share.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return body, init
    flags = jax.make_jaxpr(cond)(init).out_avals
    axes = frozenset().union(*map(avals.varying_axes, flags))
    cast = partial(jax.tree.map, partial(avals.varying_over, axes))
    return (lambda carry: cast(body(carry))), cast(init)


def _casts_of_weights(body: core.Jaxpr, weights: list[core.Var]) -> list[core.JaxprEqn]:
    """The equations that cast a weight to a varying value, and those that they need, in order."""
    fixed, same_at_every_step = set(weights), []
    for eqn in body.eqns:
        if set(jaxprs.variables(eqn.invars)) <= fixed and not eqn.effects:
            same_at_every_step.append(eqn)
            fixed.update(eqn.outvars)
    needed: set[core.Var] = set()
    chosen = []
    for eqn in reversed(same_at_every_step):
        is_a_cast = kinds.is_cast_to_varying(eqn) and avals.differentiable(eqn.outvars[0].aval)
        if is_a_cast or needed.intersection(eqn.outvars):
            chosen.append(eqn)
            needed.update(jaxprs.variables(eqn.invars))
    return chosen[::-1]


def with_casts_outside(loop: TracedWhile, consts: Leaves) -> Callable[[Leaves], Leaves]:
    """The body as a function of its carry, with its weights cast once, here and not in each
    step."""
    flat = with_jits_inlined(loop.body)
    body, own_consts = jaxprs.opened(flat)
    weights, carry = [*body.constvars, *body.invars[: len(consts)]], body.invars[len(consts) :]
    before = _casts_of_weights(body, weights)
    env = jaxprs.run(before, dict(zip(weights, [*own_consts, *consts], strict=True)))
    inside = [eqn for eqn in body.eqns if not any(eqn is moved for moved in before)]

    def step(values: Leaves) -> Leaves:
        given = env | dict(zip(carry, values, strict=True))
        return jaxprs.read(jaxprs.run(inside, given), body.outvars)

    return step


def axes_that_would_wait(loop: TracedWhile, operands: Leaves, varying: Mask) -> tuple[str, ...]:
    """The diverging axes over which a step's gradient sums, because of a cast that could not move.

    Such a cast lies inside an inner loop or a custom rule.
    """

    def gradient() -> object:
        def step(some: Leaves) -> Leaves:
            out = jaxprs.evaluate(loop.body, fill(some, operands))
            return list(filter(avals.differentiable, out))

        out, pull_back = jax.vjp(step, keep_only(varying, operands))
        return pull_back(out)

    summed = kinds.axes_summed_over(jax.make_jaxpr(gradient)().jaxpr)
    return tuple(sorted(summed & loop.diverging_axes))


def _from_device(is_chosen: jax.Array, value: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """On every device along `axes`, the chosen one's `value`."""
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = _from_device(is_chosen, jax.random.key_data(value), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    only_the_chosen = jnp.where(is_chosen, lax.stop_gradient(value), jnp.zeros_like(value))
    return lax.psum(only_the_chosen, axes).astype(value.dtype)


def in_lockstep(while_loop: Callable[..., object], loop: TracedWhile, operands: Leaves) -> Leaves:
    """The loop as one that goes on while any device does, so that all can sum in every step.

    A device that has stopped is treated as `batched_while.py` treats an element of a batch: its
    derivative is taken at the state of one that is going, and thrown away.
    """
    axes = tuple(sorted(loop.diverging_axes))
    # A value that differs along only some of the axes cannot take another device's place.
    differs_along = {avals.varying_axes(jax.typeof(x)) & loop.diverging_axes for x in operands}
    can_borrow = differs_along <= {frozenset(), loop.diverging_axes}
    # Only some devices might enter a branch, but all are on one platform.
    has_a_branch = kinds.holds(
        lambda eqn: kinds.is_cond(eqn) and not kinds.is_choice_of_platform(eqn), loop.body
    )
    if has_a_branch or not (can_borrow and batched_while.can_use_stand_ins(loop)):
        raise ValueError(
            f"the devices along {axes} stop at different steps of this loopcost.while_loop, "
            "and would wait for one another in its gradient, to sum that of a value which they "
            f"share. Before the loop, cast such values with lax.pcast(value, {axes}, to='varying')"
        )
    of_cond, consts, init = loop.split(operands)

    def is_going(carry: Leaves) -> jax.Array:
        return jaxprs.evaluate(loop.cond, [*of_cond, *carry])[0]

    def step(carry: Leaves) -> Leaves:
        going, device = is_going(carry), lax.axis_index(axes)
        lends = device == lax.pmax(jnp.where(going, device, -1), axes)

        def stand_in(value: jax.Array) -> jax.Array:
            is_shared = not loop.diverging_axes & avals.varying_axes(jax.typeof(value))
            return value if is_shared else jnp.where(going, value, _from_device(lends, value, axes))

        return batched_while.masked_step(
            loop, consts, carry, going, list(map(stand_in, [*consts, *carry]))
        )

    return jax.tree.leaves(while_loop(lambda c: lax.psum(is_going(c), axes) > 0, step, init))
