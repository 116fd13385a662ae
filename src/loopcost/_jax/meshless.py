"""A pullback that `vmap` can batch along an axis of an explicit mesh.

A Python float has a type with no mesh. JAX casts its cotangent back to that type, and up to 0.12.2
it cannot batch such a cast: "Resource axis: d of P('d',) is not found in mesh: ()".
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import FinalRewrite

Output = TypeVar("Output")


class _CastingOnTheCurrentMesh(FinalRewrite):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        sharding = eqn.params.get("sharding") if kinds.is_cast(eqn) else None
        return sharding is not None and sharding.mesh.empty

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return jaxprs.bind(eqn.replace(params=eqn.params | {"sharding": None}), args)


def batchable(pullback: Callable[..., Output], primals: object) -> Callable[..., Output]:
    has_no_mesh = any(jax.typeof(leaf).sharding.mesh.empty for leaf in jax.tree.leaves(primals))
    if not (has_no_mesh and jax.sharding.get_abstract_mesh().explicit_axes):
        return pullback

    def rewritten(*cotangents: object) -> Output:
        traced, shape = jax.make_jaxpr(lambda: pullback(*cotangents), return_shape=True)()
        found = jaxprs.evaluate(traced, [], _CastingOnTheCurrentMesh())
        return jax.tree.unflatten(jax.tree.structure(shape), found)

    return rewritten
