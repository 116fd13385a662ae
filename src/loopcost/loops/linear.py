"""A linear map whose transpose is a program of its own, and not one that JAX derives.

`custom_vjp` does this too, but what it leaves in a derivative can be neither batched nor run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from loopcost.loops import jaxprs
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.primitives import forward_mode_only

Map = Callable[[Leaves, Leaves], Leaves]
"""From what was saved, and the values to map. It must close over no array."""

_linear = core.Primitive("linear_map")
_linear.multiple_results = True


class Operands(NamedTuple):
    saved: Leaves
    inputs: Leaves
    outputs: Leaves
    """These two are never read. They tell which tangents `vmap` should batch."""
    tangents: Leaves
    """One for each of `inputs`."""


class _Rules(NamedTuple):
    forward: Map
    transpose: Map
    counts: tuple[int, ...]
    refusal: str

    def group(self, flat: Sequence[Any]) -> Operands:
        rest = iter(flat)
        return Operands(*([next(rest) for _ in range(count)] for count in self.counts))


def linear_map(forward: Map, transpose: Map, operands: Operands, refusal: str) -> Leaves:
    """The tangents of `operands.outputs`.

    `transpose` takes and gives None for a zero. `refusal` is the error for a gradient of the map
    itself, which would be a second derivative.
    """
    rules = _Rules(forward, transpose, tuple(map(len, operands)), refusal)
    return _linear.bind(*(leaf for group in operands for leaf in group), rules=rules)


def _apply(*flat: jax.Array, rules: _Rules) -> Leaves:
    operands = rules.group(flat)
    return rules.forward(operands.saved, operands.tangents)


def _jvp(primals: Leaves, tangents: Leaves, rules: _Rules) -> tuple[Leaves, Leaves]:
    def apply(flat: Leaves) -> Leaves:
        return forward_mode_only(_apply(*flat, rules=rules), rules.refusal)

    given = jaxprs.nonzero([None if isinstance(t, ad.Zero) else t for t in tangents])
    out, found = jaxprs.jvp(apply, list(primals), given)
    return out, jaxprs.fill(found, [jnp.zeros_like(leaf) for leaf in out])


def _transpose(cotangents: Leaves, *flat: Any, rules: _Rules) -> Leaves:
    operands = rules.group(flat)
    given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
    found = rules.transpose(operands.saved, given)
    wanted = [ad.is_undefined_primal(tangent) for tangent in operands.tangents]
    return [None] * (len(flat) - len(wanted)) + jaxprs.keep_only(wanted, found)


def _batch(
    flat: Leaves, flat_axes: Sequence[int | None], rules: _Rules
) -> tuple[Leaves, Sequence[int | None]]:
    size = next(x.shape[axis] for x, axis in zip(flat, flat_axes, strict=True) if axis is not None)
    operands, axes = rules.group(flat), rules.group(flat_axes)
    # As under `jacfwd`, where one input has many tangents. Then so has every output.
    pairs = zip(axes.inputs, axes.tangents, strict=True)
    if any(of_input is None and of_tangent is not None for of_input, of_tangent in pairs):
        spread = jax.vmap(lambda outputs, _: outputs, (axes.outputs, 0), axis_size=size)
        operands = operands._replace(outputs=spread(operands.outputs, jnp.arange(size)))
        axes = axes._replace(outputs=[0] * len(axes.outputs))

    forward = jax.vmap(rules.forward, (axes.saved, axes.tangents), axes.outputs, axis_size=size)

    def transpose(saved: Leaves, cotangents: Leaves) -> Leaves:
        # What the batch shares is pulled back by each member, so each gets a share.
        pairs = zip(cotangents, axes.outputs, strict=True)
        shares = [ct / size if ct is not None and axis is None else ct for ct, axis in pairs]
        found = jax.vmap(rules.transpose, (axes.saved, axes.outputs), axis_size=size)(saved, shares)
        return [
            None if ct is None else ct.sum(0) if axis is None else jnp.moveaxis(ct, 0, axis)
            for ct, axis in zip(found, axes.tangents, strict=True)
        ]

    return linear_map(forward, transpose, operands, rules.refusal), axes.outputs


_linear.def_abstract_eval(
    lambda *avals, rules: [aval.to_tangent_aval() for aval in rules.group(avals).outputs]
)
_linear.def_impl(_apply)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
