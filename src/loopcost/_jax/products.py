"""A matrix product that reads a weight from its transpose."""

from collections.abc import Mapping

import jax
from jax.extend import core

from loopcost._jax import jaxprs
from loopcost._jax.leaves import Leaves


def from_transposed(eqn: core.JaxprEqn, args: Leaves, known: Mapping[int, jax.Array]) -> jax.Array:
    """A product, computed from the transposes of those operands that `known` has, by their `id`."""
    (left, right), batch = eqn.params["dimension_numbers"]
    args, summed = list(args), [left, right]
    is_plain_product = len(left) == 1 and not batch[0]
    for side, arg in enumerate(args):
        if is_plain_product and id(arg) in known:
            args[side], summed[side] = known[id(arg)], (1 - summed[side][0],)
    eqn = eqn.replace(params=eqn.params | {"dimension_numbers": (tuple(summed), batch)})
    return jaxprs.bind(eqn, args)[0]
