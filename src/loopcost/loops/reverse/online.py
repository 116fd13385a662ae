"""Where to keep checkpoints while a loop's length is unknown, and how to reverse it once it ends.

The forward pass keeps every state whose number is a multiple of a stride. When its slots are full
the stride doubles, which drops every other checkpoint. State i lies in slot i mod P, for an odd P.
A stride is a power of two, so its first P multiples all lie in different slots, and no checkpoint
that survives a doubling ever has to move.

The backward pass reverses the steps after each checkpoint by the binomial rule of `revolve`, in
the slots that it has already finished with.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from loopcost.loops.body import row
from loopcost.loops.reverse.revolve import Move

FEWEST_SLOTS, MOST_SLOTS = 5, 1024
MOST_BY_DEFAULT = 256
WITHOUT_A_BOUND = 96
UNBOUNDED_BYTES = 256 << 20
"""A loop with no `max_steps` gets only the checkpoints that fit in this many bytes, but at least
16."""
_MOST_REPEATS = 32


def default_slots(max_steps: int | None, slot_bytes: int) -> int:
    """How many checkpoints to keep.

    With sqrt(2n) of them no step is computed more than twice again, and the margin is for those
    that doubling the stride wastes.
    """
    if max_steps is None:
        return min(max(UNBOUNDED_BYTES // max(slot_bytes, 1), 16), WITHOUT_A_BOUND)
    return min(max(int(1.3 * math.sqrt(2 * max_steps)), FEWEST_SLOTS), MOST_BY_DEFAULT)


class Progress(NamedTuple):
    """How far the backward pass has come."""

    steps_left: jax.Array
    top: jax.Array
    """The level of the newest checkpoint on the stack."""
    starts: jax.Array
    """For each level of the stack, the number of the step that its checkpoint comes before."""


@dataclass(frozen=True)
class Layout:
    forward: int
    """How many slots the forward pass fills. The module's docstring calls this P."""
    reserve: int
    """How many slots the forward pass leaves empty. Without them, reversing the last stride would
    take quadratic time."""

    @classmethod
    def of(cls, slots: int, max_steps: int | None) -> "Layout":
        if max_steps is not None and (for_every_state := max(max_steps + 1, 3) | 1) <= slots:
            return cls(for_every_state, 0)
        forward = slots - max(slots // 6, 2)
        forward -= 1 - forward % 2
        return cls(forward, slots - forward)

    @property
    def slots(self) -> int:
        return self.forward + self.reserve

    def stride_at(self, step: jax.Array, stride: jax.Array) -> jax.Array:
        is_full = step > (self.forward - 1) * stride
        return jnp.where(is_full, 2 * stride, stride)

    def slot_for_state(self, step: jax.Array, stride: jax.Array) -> jax.Array:
        """The slot to write a step's state to.

        It is that of the next state to be kept, which will overwrite the states that come before
        it.
        """
        next_kept = (step + stride - 1) & -stride
        return lax.rem(next_kept, jnp.full_like(step, self.forward))

    def slot_of_level(self, stride: jax.Array, level: jax.Array) -> jax.Array:
        filled = lax.rem(level.astype(stride.dtype) * stride, jnp.full_like(stride, self.forward))
        return jnp.where(level < self.forward, filled, level)

    def turn(self, steps: jax.Array, stride: jax.Array) -> Progress:
        """The backward pass's progress at its start, after a forward pass of so many steps."""
        starts = jnp.arange(self.slots, dtype=stride.dtype) * stride
        return Progress(steps, jnp.maximum(steps - 1, 0) // stride, starts)

    def next_move(
        self, progress: Progress, stride: jax.Array, long_runs: bool
    ) -> tuple[Move, Progress]:
        """The next move, and the progress after it.

        With `long_runs`, each move reverses as many steps as fit, so that unrolling pays.
        """
        steps_left, top, starts = progress
        levels = jnp.arange(self.slots, dtype=top.dtype)
        all_fit_above = (steps_left - starts <= self.slots - levels) & (levels <= top)
        ends_a_run = row(all_fit_above, top)
        # The lowest such level makes the longest run, but advances again past some checkpoints.
        base = (
            jnp.where(ends_a_run, lax.argmax(all_fit_above, 0, top.dtype), top)
            if long_runs
            else top
        )
        start = row(starts, base)
        steps = steps_left - start

        run = Move(start, base, steps - 1, steps - 1, steps), Progress(start, base - 1, starts)
        ahead = self._first_advance(steps, self.slots - 1 - base)
        marked = jnp.where(levels == base + 1, start + ahead, starts)
        zero, one = jnp.zeros_like(steps), jnp.ones_like(steps)
        push = Move(start, base, ahead, one, zero), Progress(steps_left, base + 1, marked)
        # With a stride of one every state was kept, and nothing has to be advanced.
        whole = Move(steps_left - 1, top, zero, zero, steps_left), Progress(zero, zero, starts)
        return jax.tree.map(
            lambda a, b, c: jnp.where(stride == 1, a, jnp.where(ends_a_run, b, c)), whole, run, push
        )

    def _first_advance(self, steps: jax.Array, free: jax.Array) -> jax.Array:
        """How far to advance before the next checkpoint.

        As in `revolve.py`, it comes from a table of how many steps so many slots and repeats can
        reverse.
        """
        most = np.iinfo(np.int32).max
        table = [
            [min(math.comb(slots + repeats, slots), most) for repeats in range(_MOST_REPEATS + 1)]
            for slots in range(self.slots)
        ]
        reach = jnp.asarray(table, jnp.int32)
        with_these, with_one_fewer = row(reach, free), row(reach, jnp.maximum(free - 1, 0))
        repeats = jnp.clip(jnp.count_nonzero(with_these < steps), 1, _MOST_REPEATS)
        ahead = steps - row(with_one_fewer, repeats - 1)
        is_within_the_table = with_these[-1] >= steps
        ahead = jnp.where(
            is_within_the_table, jnp.minimum(ahead, row(with_these, repeats - 1)), ahead
        )
        return jnp.where(free <= 1, steps - 1, jnp.clip(ahead, 1, steps - 1))
