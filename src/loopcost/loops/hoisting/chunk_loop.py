"""The loop that is left of a hoisted chunk, and a derivative for it that is batched too.

A step's tangent is a linear function of the carry's tangent, plus a *drive* that comes from the
tangents of the weights and of `xs`. Only the first part is sequential. So the derivative

1. runs the loop, recording each carry and each matrix product;
2. finds the drives of all steps at once, which transposes to one product for each weight;
3. runs a second loop, which passes the carry's tangent on and adds the drives.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff, jaxprs, kinds
from loopcost._jax.leaves import Leaves, Mask, add, fill, keep_only, present, spread
from loopcost._jax.products import from_transposed
from loopcost.loops.body import Body
from loopcost.loops.hoisting.split import Split

Step = Callable[..., Leaves]
"""A step takes (weights, carry, x), and returns the next carry and then `y`. Its keyword `rule`
evaluates each equation."""


class _Trail(NamedTuple):
    """What each step of a chunk started from, read and multiplied, stacked."""

    carries: Leaves
    xs: Leaves
    products: Leaves


@dataclass(frozen=True)
class ChunkLoop:
    chunk: Body
    unroll: int
    varying: Mask
    """Which leaves of the carry have a derivative."""

    def plain(self, step: Step, weights: Leaves, init: Leaves, xs: Leaves) -> Leaves:
        def one(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            out = step(weights, carry, x)
            return self.chunk.after_a_step(out[: len(init)]), out[len(init) :]

        carry, ys = lax.scan(one, init, xs, self.chunk.length, self.chunk.reverse, self.unroll)
        return [*carry, *ys]

    def with_batched_derivative(self, step: Step, *operands: Leaves) -> Leaves:
        loop = jax.custom_jvp(partial(self.plain, step))
        loop.defjvp(partial(self._derivative, step), symbolic_zeros=True)
        return loop(*operands)

    def _derivative(
        self, step: Step, primals: Sequence[Leaves], tangents: Sequence[Leaves]
    ) -> tuple[Leaves, Leaves]:
        (weights, init, xs), (d_weights, d_init, d_xs) = primals, map(autodiff.nonzero, tangents)
        out, trail = self._recorded(step, weights, init, xs)
        drives = self._drives(step, weights, trail, [*d_weights, *d_xs])
        zeros = [jnp.zeros_like(leaf) for leaf in init]
        start = keep_only(self.varying, fill(d_init, zeros))
        d_final, d_ys = self._passed_on(step, weights, trail, start, drives[: len(init)])
        return out, autodiff.or_symbolic_zeros([*d_final, *add(d_ys, drives[len(init) :])], out)

    def _recorded(
        self, step: Step, weights: Leaves, init: Leaves, xs: Leaves
    ) -> tuple[Leaves, _Trail]:
        outputs = 0

        def recording(weights: Leaves, carry: Leaves, x: Leaves) -> Leaves:
            nonlocal outputs
            products: Leaves = []
            out = step(weights, carry, x, rule=partial(_record, products))
            outputs = len(out)
            return [*out, *carry, *products]

        found = self.plain(recording, weights, init, xs)
        out, recorded = found[:outputs], found[outputs:]
        return out, _Trail(recorded[: len(init)], xs, recorded[len(init) :])

    def _drives(self, step: Step, weights: Leaves, trail: _Trail, tangents: Leaves) -> Leaves:
        def every_step(inputs: Leaves) -> Leaves:
            varied_weights, varied_xs = inputs[: len(weights)], inputs[len(weights) :]

            def one(at: _Trail) -> Leaves:
                rule = partial(_replay, iter(at.products), {})
                return step(varied_weights, at.carries, at.xs, rule=rule)

            return jax.vmap(one, axis_size=self.chunk.length)(trail._replace(xs=varied_xs))

        return autodiff.jvp(every_step, [*weights, *trail.xs], tangents)[1]

    def _passed_on(
        self, step: Step, weights: Leaves, trail: _Trail, d_init: Leaves, drives: Leaves
    ) -> tuple[Leaves, Leaves]:
        """The tangents of the final carry, and the part of those of `ys` that the carry brings."""
        start, carry_tree = jax.tree.flatten(d_init)
        rows, row_tree = jax.tree.flatten((trail, drives))
        y_has_tangent: list[bool] = []

        def tangent_step(flat_carry: Leaves, flat_row: Leaves) -> tuple[Leaves, Leaves]:
            d_carry, (at, drive) = (
                jax.tree.unflatten(carry_tree, flat_carry),
                jax.tree.unflatten(row_tree, flat_row),
            )

            def replayed(carry: Leaves) -> Leaves:
                transposed = {id(weight): weight.T for weight in weights if jnp.ndim(weight) == 2}
                rule = partial(_replay, iter(at.products), transposed)
                return step(weights, carry, at.xs, rule=rule)

            _, d_out = autodiff.jvp(replayed, at.carries, d_carry)
            d_next, d_y = add(d_out[: len(drive)], drive), d_out[len(drive) :]
            d_next = fill(d_next, [jnp.zeros_like(leaf) for leaf in at.carries])
            y_has_tangent[:] = present(d_y)
            return jax.tree.leaves(keep_only(self.varying, d_next)), jax.tree.leaves(d_y)

        # This step is split like any other, which batches all that it recomputes from the trail.
        split = Split.of(tangent_step, start, rows)
        d_final, d_ys = split.run(start, rows, self.plain, self.chunk.length)
        return jax.tree.unflatten(carry_tree, d_final), spread(y_has_tangent, d_ys)


def _record(products: Leaves, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
    out = jaxprs.bind(eqn, args)
    if kinds.is_product(eqn):
        products += out
    return out


@jax.custom_jvp
def _known(computed: jax.Array, stored: jax.Array) -> jax.Array:
    """The stored value, with the derivative of the computed one, which is then never computed."""
    return stored


_known.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _replay(
    products: Iterator[jax.Array],
    transposed: dict[int, jax.Array],
    eqn: core.JaxprEqn,
    args: Leaves,
) -> Leaves:
    """A product takes its value from `products`, and a weight from `transposed` if it is there.

    Transposed once more by the gradient, the weight is then read as in the forward pass.
    """
    if not kinds.is_product(eqn):
        return jaxprs.bind(eqn, args)
    return [_known(from_transposed(eqn, args, transposed), next(products))]
