"""The shape that every scan workload takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

Scan = Callable[..., tuple[Any, Any]]


class Loop(NamedTuple):
    """A whole step, built on whichever scan it is given, and its arguments."""

    make_step: Callable[..., Callable[..., Any]]
    args: tuple[Any, ...]


def gradient_of(loss: Callable[..., Any], *args: Any, has_aux: bool = False) -> Loop:
    """The value of `loss(scan, *args)`, and its gradient in the first of `args`."""
    return Loop(lambda scan: jax.value_and_grad(partial(loss, scan), has_aux=has_aux), args)
