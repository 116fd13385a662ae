"""What cannot be compiled for a card that is not there, said in a sentence before XLA is asked."""

from collections.abc import Sequence
from pathlib import PurePath

import jax
from jax.extend import core, source_info_util

from loopcost.codegen.cards import Card
from loopcost.loops._jax import jaxprs, kinds

NAMES_A_MESH = (
    "explain counts for one card, and the function names a mesh of devices; give it what one "
    "device runs, with that device's share of the arguments and no shardings"
)
_RAISE_BY_CALLBACK = ("equinox", "diffrax", "lineax", "optimistix")


def require_no_callback(eqns: Sequence[core.JaxprEqn]) -> None:
    eqn = next((eqn for eqn in eqns if kinds.is_callback(eqn)), None)
    if eqn is None:
        return
    frames = getattr(eqn.source_info.traceback, "frames", [])
    packages = {part for frame in frames for part in PurePath(frame.file_name).parts}
    remedy = "leave the call out to have the rest explained"
    if packages.intersection(_RAISE_BY_CALLBACK):
        remedy = (
            "that is how Equinox raises errors at run time, so pass throw=False to the solver, "
            "and for its other checks set EQX_ON_ERROR=nan before Equinox is imported"
        )
    raise NotImplementedError(
        f"the function calls Python ({eqn.primitive.name} at "
        f"{source_info_util.summarize(eqn.source_info)}), which JAX compiles only for a card that "
        f"is there; {remedy}"
    )


def require_no_mesh(eqns: Sequence[core.JaxprEqn], own: jax.sharding.AbstractMesh) -> None:
    for eqn in eqns:
        for value in jax.tree.leaves(eqn.params):
            mesh = value.mesh if isinstance(value, jax.NamedSharding) else value
            is_mesh = isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)
            if is_mesh and mesh.axis_names not in ((), own.axis_names):
                raise NotImplementedError(NAMES_A_MESH)


def require_instructions(card: Card, calls: Sequence[core.JaxprEqn], module: str) -> None:
    """LLVM ends the process if Mosaic GPU hands it instructions that the card does not have."""
    if "mosaic_gpu" not in module:
        return
    is_present = jax.devices()[0].device_kind == card.pallas_name
    if card.capability != (9, 0) and not is_present:
        raise NotImplementedError(
            f"with no {card.name} present, Mosaic GPU generates code only for Hopper; explain "
            "this kernel for the H100, or on the card itself"
        )
    names = {eqn.primitive.name for eqn in jaxprs.equations(calls)}
    if newer := [name for name in sorted(names) if "tcgen05" in name or "tmem" in name]:
        raise NotImplementedError(
            f"the kernel uses {newer[0]}, which the {card.name} does not have"
        )
