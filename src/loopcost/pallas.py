"""Loops for Pallas kernels."""

from loopcost.loops.fori_loop import fori_loop

__all__ = ["fori_loop"]
