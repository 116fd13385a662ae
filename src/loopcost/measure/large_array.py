"""An argument that is made only when it is run with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax

from loopcost.measure import machine


@dataclass
class LargeArray:
    """An array that is made only when a program is run with it.

    A GPU's point can then be traced on a laptop, and built while another point has the card.
    """

    draw: Callable[[], jax.Array]
    copies: int = 1
    """How many arrays of its size must fit at once, such as two for an input and its output."""

    @cached_property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.draw)

    @cached_property
    def array(self) -> jax.Array:
        size = self.abstract.size * self.abstract.dtype.itemsize
        machine.require_room(self.copies * size, f"an argument of shape {self.abstract.shape}")
        return self.draw()


def abstract(args: Sequence[object]) -> tuple[object, ...]:
    return tuple(arg.abstract if isinstance(arg, LargeArray) else arg for arg in args)


def drawn(args: Sequence[object]) -> tuple[object, ...]:
    return tuple(arg.array if isinstance(arg, LargeArray) else arg for arg in args)
