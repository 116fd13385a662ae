"""A linear map whose transpose is a program of its own, and not one that JAX derives.

`custom_vjp` does this too, but what it leaves in a derivative can be neither batched nor run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, mlir

from loopcost._jax import autodiff
from loopcost._jax.leaves import Leaves, fill, keep_only
from loopcost._jax.vmap import Axes, Vmap, define_batching

Map = Callable[[Leaves, Leaves], Leaves]
"""A map takes what was saved, and the values to map. It must close over no array."""

_linear = core.Primitive("linear_map")
_linear.multiple_results = True


class Operands(NamedTuple):
    saved: Leaves
    inputs: Leaves
    outputs: Leaves
    """The loop's own inputs and outputs are never read. They tell which tangents `vmap` should
    batch."""
    tangents: Leaves
    """There is a tangent for each of `inputs`."""


class _Rules(NamedTuple):
    forward: Map
    transpose: Map
    counts: tuple[int, ...]

    def group(self, flat: Sequence[Any]) -> Operands:
        rest = iter(flat)
        return Operands(*([next(rest) for _ in range(count)] for count in self.counts))


def linear_map(forward: Map, transpose: Map, operands: Operands) -> Leaves:
    """The tangents of `operands.outputs`. Its own derivative is that of `forward`.

    `transpose` takes and gives None for a zero.
    """
    rules = _Rules(forward, transpose, tuple(map(len, operands)))
    return _linear.bind(*(leaf for group in operands for leaf in group), rules=rules)


def _apply(*flat: jax.Array, rules: _Rules) -> Leaves:
    operands = rules.group(flat)
    return rules.forward(operands.saved, operands.tangents)


def _jvp(primals: Leaves, tangents: Leaves, rules: _Rules) -> tuple[Leaves, Leaves]:
    given = autodiff.nonzero(tangents)
    out, found = autodiff.jvp(lambda flat: _apply(*flat, rules=rules), list(primals), given)
    return out, fill(found, (ad.Zero(jax.typeof(leaf).to_tangent_aval()) for leaf in out))


def _transpose(cotangents: Leaves, *flat: Any, rules: _Rules) -> Leaves:
    operands = rules.group(flat)
    found = rules.transpose(operands.saved, autodiff.nonzero(cotangents))
    wanted = [ad.is_undefined_primal(tangent) for tangent in operands.tangents]
    return [None] * (len(flat) - len(wanted)) + keep_only(wanted, found)


def _batch(vmap: Vmap, flat: Leaves, flat_axes: Axes, rules: _Rules) -> tuple[Leaves, Axes]:
    operands, axes = rules.group(flat), rules.group(flat_axes)
    # As under `jacfwd`, where one input has many tangents. Then so has every output.
    pairs = zip(axes.inputs, axes.tangents, strict=True)
    if any(of_input is None and of_tangent is not None for of_input, of_tangent in pairs):
        spread = vmap(lambda outputs, _: outputs, (axes.outputs, list(flat_axes)))
        operands = operands._replace(outputs=spread(operands.outputs, list(flat)))
        axes = axes._replace(outputs=[0] * len(axes.outputs))

    def transpose(saved: Leaves, cotangents: Leaves) -> Leaves:
        # What the batch shares is pulled back by each element, so each gets a share.
        pairs = zip(cotangents, axes.outputs, strict=True)
        shares = [ct / vmap.size if ct is not None and axis is None else ct for ct, axis in pairs]
        found = vmap(rules.transpose, (axes.saved, axes.outputs))(saved, shares)
        return [
            None if ct is None else ct.sum(0) if axis is None else jnp.moveaxis(ct, 0, axis)
            for ct, axis in zip(found, axes.tangents, strict=True)
        ]

    forward = vmap(rules.forward, (axes.saved, axes.tangents), axes.outputs)
    return linear_map(forward, transpose, operands), axes.outputs


_linear.def_abstract_eval(
    lambda *avals, rules: [aval.to_tangent_aval() for aval in rules.group(avals).outputs]
)
_linear.def_impl(_apply)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
define_batching(_linear, _batch)
