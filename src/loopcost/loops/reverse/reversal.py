"""Reversing a loop from a stack of checkpoints, one `revolve.Move` at a time.

The binomial scan reads its moves from a table, and `while_loop` works each out as it goes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff, avals, jaxprs, meshless
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only, present
from loopcost.loops.body import barrier, row
from loopcost.loops.fori_loop import fori_loop
from loopcost.loops.reverse import revolve

Gradients = TypeVar("Gradients")
Index = jax.Array | int


@dataclass(frozen=True)
class Slots:
    """The shape of a stack of carries. A leaf that no step reads is not stacked."""

    count: int
    is_read: tuple[bool, ...]
    bytes: int

    @classmethod
    def of(cls, body: core.ClosedJaxpr, consts: int, carries: int, count: int) -> "Slots":
        read = jaxprs.inputs_read(body.jaxpr, [True] * len(body.out_avals))
        is_read = tuple(read[consts : consts + carries])
        each = sum(map(avals.device_bytes, compress(body.out_avals, is_read)))
        return cls(count, is_read, count * each)

    def filled(self, carry: Leaves) -> Leaves:
        return [
            jnp.broadcast_to(leaf, (self.count, *jnp.shape(leaf))) if read else leaf
            for leaf, read in zip(carry, self.is_read, strict=True)
        ]

    def read(self, stack: Leaves, slot: Index) -> Leaves:
        pairs = zip(stack, self.is_read, strict=True)
        return [row(rows, slot) if read else rows for rows, read in pairs]

    def write(self, stack: Leaves, slot: Index, carry: Leaves) -> Leaves:
        return [
            lax.dynamic_update_index_in_dim(rows, leaf, slot, 0, allow_negative_indices=False)
            if read
            else rows
            for rows, leaf, read in zip(stack, carry, self.is_read, strict=True)
        ]


def reaching_the_loss(
    step: Callable[[Mask, Leaves], object], carry: Leaves, varying: Mask, at_the_end: Mask
) -> list[bool]:
    """The leaves of the carry that get a cotangent at any step.

    The others must get none, not even zeros, since zero times an infinite derivative is NaN.
    `step(live, carry)` returns the next carry's `live` leaves, and any outputs that the loss reads.
    """
    live = list(at_the_end)
    while live != list(varying):
        reached = autodiff.reached(
            lambda some, live=live: step(live, fill(some, carry)),  # type: ignore[misc]
            keep_only(varying, carry),
        )
        more = [before or now for before, now in zip(live, reached, strict=True)]
        if more == live:
            break
        live = more
    return live


def pullback(step: Callable[..., object], *primals: Leaves) -> Callable[..., tuple[Leaves, ...]]:
    """The pullback of `jax.vjp(step, *primals)`, with a barrier on what it saved.

    Inside one trip, XLA would otherwise compute a saved value again in each kernel that reads it.
    """
    _, vjp = jax.vjp(step, *primals)
    vjp = jax.tree.map(lambda x: barrier([x])[0] if isinstance(x, jax.Array) else x, vjp)
    return meshless.batchable(vjp, primals)


def or_zeros(given: Leaves, wanted: Leaves) -> Leaves:
    """A cotangent for each of `wanted` that is there: the one given, or else zeros."""
    zeros = jax.tree.map(avals.zero_cotangent, wanted)
    return keep_only(present(wanted), fill(given, zeros))


@dataclass(frozen=True)
class Reversal(Generic[Gradients]):
    slots: Slots
    advance: Callable[[jax.Array, Leaves], Leaves]
    """Takes a step's number and the carry before it, and returns the carry after it."""
    pull_back: Callable[[jax.Array, Leaves, Gradients], Gradients]
    """Takes a step's number, the carry before it and the gradients after it, and returns the
    gradients before it."""
    unroll: int
    one_at_a_time: bool
    """Whether to put a barrier between the reversals in one trip. Without it XLA may recompute all
    of a trip's steps before it reverses one, which holds more but makes unrolling light steps
    pay."""
    slot_of: Callable[[jax.Array], jax.Array] = lambda level: level
    """Maps a level of the stack to its row in the arrays."""
    scopes: tuple[str, str] = ("advancing", "reversing")
    has_spare_slot: bool = False
    """Whether a slot lies above all that the moves fill."""

    def _advances(self, move: revolve.Move) -> jax.Array:
        """How many steps to advance for a move.

        Reversing 8 steps needs 7 advances, and with `unroll=8` those would run one by one, each
        waiting for the host. So it advances 8, into the spare slot.
        """
        if not self.has_spare_slot:
            return move.advance
        is_one_short = (move.reverse > 0) & ((move.advance + 1) % self.unroll == 0)
        return jnp.where(is_one_short, move.advance + 1, move.advance)

    def perform(
        self, move: revolve.Move, stack: Leaves, gradients: Gradients
    ) -> tuple[Leaves, Gradients]:
        def advance(i: jax.Array, held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            carry = self.advance(move.start + i, held[0])
            # A state that is not to be kept is overwritten by the next, which spares a branch.
            passed_over = move.advance - move.keep
            level = move.slot + 1 + jnp.maximum(i - passed_over, 0)
            return carry, self.slots.write(held[1], self.slot_of(level), carry)

        def reverse(i: jax.Array, gradients: Gradients) -> Gradients:
            carry = self.slots.read(stack, self.slot_of(move.slot + move.keep - i))
            if self.one_at_a_time and self.unroll > 1:
                carry, gradients = lax.optimization_barrier((carry, gradients))
            return self.pull_back(move.start + move.advance - i, carry, gradients)

        loaded = self.slots.read(stack, self.slot_of(move.slot))
        zero, advances = jnp.zeros_like(move.advance), self._advances(move)
        with jax.named_scope(self.scopes[0]):
            _, stack = fori_loop(zero, advances, advance, (loaded, stack), unroll=self.unroll)
        with jax.named_scope(self.scopes[1]):
            return stack, fori_loop(zero, move.reverse, reverse, gradients, unroll=self.unroll)
