"""A step that is sharded over the user's devices, moved to as many cards that are not there."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import jax
from jax import export
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from loopcost._jax import avals, jaxprs
from loopcost.codegen import refusals


def _mesh_in(value: object) -> AbstractMesh | None:
    mesh = value.mesh if isinstance(value, jax.NamedSharding) else value
    if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
        return None
    return mesh.abstract_mesh


def of_arguments(args: Sequence[object]) -> AbstractMesh | None:
    """The mesh that they are sharded over, or else the one that `jax.set_mesh` has set."""
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    meshes = {(m.axis_names, m.axis_sizes): m for m in filter(None, map(_mesh_in, shardings))}
    if len(meshes) > 1:
        raise ValueError(f"the arguments are sharded over {len(meshes)} meshes; use one")
    return next(iter(meshes.values()), None) or _mesh_in(jax.sharding.get_abstract_mesh())


def named_in(jaxpr: core.Jaxpr, own: AbstractMesh | None = None) -> AbstractMesh | None:
    """A mesh that a sharding constraint or a `shard_map` names, other than `own`."""
    meshes = filter(None, map(_mesh_in, jaxprs.parameter_leaves(jaxpr)))
    return next((m for m in meshes if own is None or m.axis_names != own.axis_names), None)


def typed_on(mesh: Mesh | AbstractMesh, args: Sequence[object]) -> list[jax.ShapeDtypeStruct]:
    """The types of `args`, each sharded over `mesh` as it is over its own, or else replicated."""

    def moved(leaf: object) -> jax.ShapeDtypeStruct:
        aval = jax.eval_shape(lambda x: x, leaf)
        spec = getattr(getattr(leaf, "sharding", None), "spec", jax.P())
        sharding = jax.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    return jax.tree.map(moved, list(args))


def portable(
    function: Callable[..., object], args: Sequence[object], mesh: AbstractMesh
) -> tuple[Callable[..., object], core.ClosedJaxpr]:
    """`function` as one that any devices of the mesh's shape can run, and its own jaxpr.

    A function may name the user's devices, as in a `shard_map`. `jax.export` takes those out.
    """
    has_a_context = not jax.sharding.get_abstract_mesh().empty
    context = nullcontext() if has_a_context else jax.sharding.use_abstract_mesh(mesh)
    shapes, jitted = typed_on(mesh, args), jax.jit(function, keep_unused=True)
    with context, avals.for_a_card(True):
        traced = jitted.trace(*shapes)
        refusals.require_no_callback(list(jaxprs.equations(traced.jaxpr.eqns)))
        # It is compiled at once, so no call needs to be one that later versions of JAX will keep.
        module = traced.lower(lowering_platforms=("cuda",)).as_text()
        calls = set(re.findall(r"custom_call @([\w$.]+)", module))
        unchecked = [export.DisabledSafetyCheck.custom_call(name) for name in calls]
        exported = export.export(jitted, platforms=["cuda"], disabled_checks=unchecked)(*shapes)
    return exported.call, traced.jaxpr
