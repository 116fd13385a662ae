"""Pallas's two GPU back ends, which come and go with the version of JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from jax.pallas import CompilerParams

HAS_TRITON = jax.__version_info__ <= (0, 12, 1)


def triton_params(interpret: bool, **options: int) -> "CompilerParams | None":
    """The compiler's parameters for Triton.

    The interpreter needs none, and so outlives that back end.
    """
    if interpret:
        return None
    if not HAS_TRITON:
        raise NotImplementedError("Pallas's Triton back end needs JAX 0.12.1 or older")
    return importlib.import_module("jax.experimental.pallas.triton").CompilerParams(**options)


def mosaic_gpu() -> ModuleType:
    if jax.__version_info__ < (0, 11):
        raise NotImplementedError("the Mosaic GPU kernel needs JAX 0.11 or newer")
    home = "jax.pallas" if jax.__version_info__ >= (0, 12) else "jax.experimental.pallas"
    return importlib.import_module(f"{home}.mosaic_gpu")
