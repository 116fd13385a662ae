"""A while loop under `shard_map` whose devices each stop at their own step.

They must never wait for one another inside it. But JAX casts a shared weight to a varying value
where the body first uses it, and the transpose of that cast is a sum over the devices. So the casts
are moved out of the loop, and the gradient is summed once, after it.
"""

from collections.abc import Callable

import jax
from jax.extend import core

from loopcost.loops._jax import avals, jaxprs, kinds
from loopcost.loops._jax.traced import TracedWhile, inlining_jits
from loopcost.loops.leaves import Leaves, Mask, fill, keep_only


def _casts_of_weights(body: core.Jaxpr, weights: list[core.Var]) -> list[core.JaxprEqn]:
    """Those casts, after the equations that they need, all of which read only `weights`."""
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
    """The body, as a function of its carry."""
    flat = jaxprs.retraced(lambda *args: jaxprs.evaluate(loop.body, args, inlining_jits), loop.body)
    body, own_consts = jaxprs.opened(flat)
    weights, carry = [*body.constvars, *body.invars[: len(consts)]], body.invars[len(consts) :]
    before = _casts_of_weights(body, weights)
    env = jaxprs.run(before, dict(zip(weights, [*own_consts, *consts], strict=True)))
    inside = [eqn for eqn in body.eqns if not any(eqn is moved for moved in before)]

    def step(values: Leaves) -> Leaves:
        given = env | dict(zip(carry, values, strict=True))
        return jaxprs.read(jaxprs.run(inside, given), body.outvars)

    return step


def require_no_waiting(loop: TracedWhile, operands: Leaves, varying: Mask) -> None:
    """A cast inside an inner loop or a custom rule cannot be moved, and would hang the gradient."""

    def gradient() -> object:
        def step(some: Leaves) -> Leaves:
            return list(
                filter(avals.differentiable, jaxprs.evaluate(loop.body, fill(some, operands)))
            )

        out, pull_back = jax.vjp(step, keep_only(varying, operands))
        return pull_back(out)

    summed = kinds.axes_summed_over(jax.make_jaxpr(gradient)().jaxpr) & loop.diverging_axes
    if summed:
        axes = tuple(sorted(summed))
        raise ValueError(
            f"the devices along {axes} stop at different steps of this loopcost.while_loop, "
            "and would wait for one another in its gradient, to sum that of a value which they "
            f"share. Before the loop, cast such values with lax.pcast(value, {axes}, to='varying')"
        )
