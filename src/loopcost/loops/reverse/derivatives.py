"""Every derivative of a loop that brings its own backward pass, in any order and to any depth.

The forward and backward passes are fast, but JAX cannot reverse them: they hold while loops. The
loop over the carry and its tangent is one of ours, which can be differentiated in any way. With J
for the Jacobian, that loop computes J v and the backward pass Jᵀ w. Since ⟨v, Jᵀ w⟩ = ⟨J v, w⟩, the
gradient of the backward pass is a gradient of that loop. No symmetry of the Hessian is assumed,
which a custom derivative rule can break.
"""

from functools import partial
from itertools import compress
from typing import Protocol

import jax
from jax.extend import core

from loopcost._jax import autodiff, avals, jaxprs, kinds
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only, present, spread
from loopcost._jax.linear import Map, Operands, linear_map
from loopcost._jax.primitives import batch_first


class Reversible(Protocol):
    """A loop from flat operands to flat outputs. It closes over no array, and None is a zero."""

    def forward(self, operands: Leaves) -> tuple[Leaves, Leaves]:
        """The loop's outputs, and the checkpoints that `backward` needs."""

    def backward(self, operands: Leaves, kept: Leaves, varying: Mask, given: Leaves) -> Leaves:
        """The cotangents of the `varying` operands, given those of the outputs."""

    def as_differentiated(self, varying: Mask) -> "Reversible":
        """The same loop, whose states are computed by `through_its_rules` of its body."""

    def again(self, operands: Leaves) -> Leaves:
        """The outputs computed by one of our public loops, so that they can be differentiated
        further."""

    def with_tangents(self, operands: Leaves, tangents: Leaves) -> Leaves:
        """The tangents of the outputs, by one of our loops over the carry and its tangent."""


def of_a_step(
    body: core.ClosedJaxpr, primals: Leaves, tangents: Leaves, varying: Mask
) -> tuple[Leaves, Leaves]:
    """A step's outputs, and a tangent for each output that is `varying`."""
    has_only_a_backward_rule = kinds.holds(kinds.may_be_a_custom_vjp, body)
    jvp = autodiff.jvp_by_transposing if has_only_a_backward_rule else autodiff.jvp
    out, found = jvp(lambda args: jaxprs.evaluate(body, args), primals, tangents)
    return out, autodiff.or_zeros(found, keep_only(varying, out))


def through_its_rules(body: core.ClosedJaxpr, varying: Mask) -> core.ClosedJaxpr:
    """The body's values, as a first derivative in the `varying` inputs computes them.

    That is what JAX differentiates next. If a custom rule gives `jnp.round(x)` as its value, and
    does not call its own function, the second derivative sees `jnp.round` and not the rule.
    """
    if not kinds.holds(kinds.has_a_custom_rule, body):
        return body

    def values(*args: jax.Array) -> Leaves:
        return autodiff.values_under_vjp(partial(jaxprs.evaluate, body), list(args), varying)

    return jaxprs.pruned_whole(jaxprs.retraced(values, body))


def jvp(
    loop: Reversible, operands: Leaves, tangents: Leaves, varying_outputs: Mask
) -> tuple[Leaves, Leaves]:
    """A loop's outputs and their tangents, as a `custom_jvp` rule returns them.

    The tangents come from a linear map whose transpose is the loop's own backward pass.
    """
    count, varying = len(operands), present(tangents)
    outputs, kept = _forward(loop, operands, varying)
    outputs = batch_first(outputs)

    def pushforward(saved: Leaves, given: Leaves) -> Leaves:
        operands = saved[:count]
        given = autodiff.or_zeros(spread(varying, given), keep_only(varying, operands))
        return list(compress(loop.with_tangents(operands, given), varying_outputs))

    def pullback(saved: Leaves, given: Leaves, loop: Reversible = loop) -> Leaves:
        found = loop.backward(saved[:count], saved[count:], varying, spread(varying_outputs, given))
        return list(compress(found, varying))

    def pullback_from_the_start(saved: Leaves, given: Leaves) -> Leaves:
        """The backward pass with its forward pass run again, so that forward mode sees how the
        checkpoints depend on the operands."""
        operands, other = saved[:count], loop.as_differentiated(varying)
        return pullback([*operands, *other.forward(operands)[1]], given, other)

    linear = Operands(
        [*operands, *kept],
        list(compress(operands, varying)),
        list(compress(outputs, varying_outputs)),
        list(compress(tangents, varying)),
    )
    transpose = _as_the_transpose_of(pushforward, pullback, pullback_from_the_start)
    found = batch_first(linear_map(pushforward, transpose, linear))
    return outputs, autodiff.or_symbolic_zeros(spread(varying_outputs, found), outputs)


def _forward(loop: Reversible, operands: Leaves, varying: Mask) -> tuple[Leaves, Leaves]:
    """`loop.forward`, with no derivative for its checkpoints, since no derivative reads them."""
    forward = jax.custom_jvp(lambda operands: loop.forward(operands))

    def rule(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[tuple, tuple]:
        outputs, kept = forward(*primals)
        again = loop.as_differentiated(varying).again
        _, found = autodiff.jvp(again, primals[0], autodiff.nonzero(tangents[0]))
        zeros = [avals.symbolic_zero(leaf) for leaf in kept]
        return (outputs, kept), (autodiff.or_symbolic_zeros(found, outputs), zeros)

    forward.defjvp(rule, symbolic_zeros=True)
    return forward(operands)


def _as_the_transpose_of(general: Map, fast: Map, for_forward_mode: Map) -> Map:
    """The linear function `fast`, given every derivative.

    It must be the transpose of `general`, which JAX can differentiate in any mode.
    """
    transposed = jax.custom_jvp(lambda saved, vectors: fast(saved, vectors))

    def rule(
        primals: tuple[Leaves, Leaves], tangents: tuple[Leaves, Leaves]
    ) -> tuple[Leaves, Leaves]:
        out, count = transposed(*primals), len(primals[0])
        flat, given = [*primals[0], *primals[1]], autodiff.nonzero([*tangents[0], *tangents[1]])
        is_there, varying, is_output = present(flat), present(given), present(out)

        def pushforward(saved: Leaves, given: Leaves) -> Leaves:
            def function(flat: Leaves) -> Leaves:
                return for_forward_mode(flat[:count], flat[count:])

            values, found = autodiff.jvp(function, spread(is_there, saved), spread(varying, given))
            return list(compress(autodiff.or_zeros(found, values), is_output))

        def pullback(saved: Leaves, given: Leaves) -> Leaves:
            flat = spread(is_there, saved)
            point, vectors = flat[:count], flat[count:]

            def function(some: Leaves) -> Leaves:
                found = general(fill(some, point), spread(is_output, given))
                return autodiff.or_zeros(found, vectors)

            of_vectors, vjp = jax.vjp(function, keep_only(varying[:count], point))
            return list(compress([*vjp(vectors)[0], *of_vectors], varying))

        linear = Operands(
            list(compress(flat, is_there)),
            list(compress(flat, varying)),
            list(compress(out, is_output)),
            list(compress(given, varying)),
        )
        # Now it is the transpose that has every derivative, and the map itself that is fast.
        forward = _as_the_transpose_of(pullback, pushforward, pushforward)
        return out, spread(is_output, linear_map(forward, pullback, linear))

    transposed.defjvp(rule, symbolic_zeros=True)
    return transposed
