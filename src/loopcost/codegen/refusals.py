"""What cannot be compiled for a card that is not there, said in a sentence before XLA is asked."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, sources
from loopcost.codegen.cards import Card

_RAISE_BY_CALLBACK = ("equinox", "diffrax", "lineax", "optimistix")


def require_no_callback(eqns: Sequence[core.JaxprEqn]) -> None:
    eqn = next((eqn for eqn in eqns if kinds.is_callback(eqn)), None)
    if eqn is None:
        return
    packages = {part for frame in sources.callers(eqn) for part in PurePath(frame.file).parts}
    remedy = "leave the call out to have the rest explained"
    if packages.intersection(_RAISE_BY_CALLBACK):
        remedy = (
            "that is how Equinox raises errors at run time, so pass throw=False to the solver, "
            "and for its other checks set EQX_ON_ERROR=nan before Equinox is imported"
        )
    raise NotImplementedError(
        f"the function calls Python ({kinds.name_of(eqn)} at "
        f"{sources.summary(eqn)}), which JAX compiles only for a card that "
        f"is there; {remedy}"
    )


@contextmanager
def of_cudnn() -> Iterator[None]:
    """Turn cuDNN's failure into a refusal.

    JAX asks the installed cuDNN and the card about attention, while it traces and compiles.
    """
    try:
        yield
    except (SystemError, RuntimeError) as error:
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        frames += traceback.extract_tb(error.__traceback__)
        if not any("cudnn" in PurePath(frame.filename).parts for frame in frames):
            raise
        raise NotImplementedError(
            "cuDNN's attention is built by cuDNN, for a card that is there. Explain the step with "
            'implementation="xla", which stores the attention weights and so holds more'
        ) from error


def require_instructions(card: Card, calls: Sequence[core.JaxprEqn], module: str) -> None:
    """Refuse a Mosaic GPU kernel with instructions that the card lacks, on which LLVM ends the
    process."""
    if "mosaic_gpu" not in module:
        return
    is_present = jax.devices()[0].device_kind == card.pallas_name
    if card.capability != (9, 0) and not is_present:
        raise NotImplementedError(
            f"with no {card.name} present, Mosaic GPU generates code only for Hopper; explain "
            "this kernel for the H100, or on the card itself"
        )
    names = {kinds.name_of(eqn) for eqn in jaxprs.equations(calls)}
    if newer := [name for name in sorted(names) if "tcgen05" in name or "tmem" in name]:
        raise NotImplementedError(
            f"the kernel uses {newer[0]}, which the {card.name} does not have"
        )
