"""A loop whose gradient follows the table of `revolve`.

The length is static, so the whole schedule is known before compiling. No controller runs between
steps: the backward pass is two plain loops, one that advances and one that reverses, and both
unroll like any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from loopcost.loops import compat, jaxprs, reversal, revolve
from loopcost.loops.body import State, row
from loopcost.loops.jaxprs import Leaves, Mask, fill, keep_only, present
from loopcost.loops.linear import Operands, linear_map
from loopcost.loops.primitives import batch_first, forward_mode_only
from loopcost.loops.reversal import Reversal, Slots
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.chunks import Chunks
from loopcost.loops.step import carry_read
from loopcost.loops.stretches import Stretch, merge_leading_axes
from loopcost.loops.units import Units

REFUSAL = (
    "loopcost.scan with checkpoint='binomial' (which a tight memory= also chooses) does not "
    "support {}; use checkpoint='nested'"
)
NO_SECOND_GRADIENT = REFUSAL.format("reverse mode over reverse mode")


def _slots(units: Units, count: int) -> Slots:
    body = units.body
    carries = len(units.step.varying_carry)
    return Slots(count, carry_read(body.jaxpr, len(body.consts), carries))


def _slot_bytes(units: Units) -> int:
    carry = units.body.jaxpr.out_avals[: len(units.step.varying_carry)]
    return _slots(units, 1).bytes(carry)


@dataclass(frozen=True)
class Binomial(Schedule):
    slots: int

    names = ("binomial",)
    extra_passes = 3
    needs_taps = True

    @classmethod
    def offers(cls, units: Units, room: int | None) -> list[Schedule]:
        count = units.count
        if count == 1:
            return [Chunks(1, 1)]
        if room is None:
            return [cls(min(units.setting.slots or revolve.default_slots(count), count - 1))]
        fewest = min(revolve.fewest_slots(count), count - 1)
        more = max(room - cls(fewest).bytes(units), 0) // max(_slot_bytes(units), 1)
        # More slots make a shorter table, so what fits beside the longest fits.
        return [cls(min(fewest + more, count - 1))]

    def bytes(self, units: Units) -> int:
        # One slot more holds the state that is being reversed.
        held = (self.slots + 1) * _slot_bytes(units) + units.open_bytes
        return held + units.joining_bytes(units.count)

    def build(self, units: Units) -> Stretch:
        # A derivative rule may close over no traced value, so the inputs are passed in.
        inputs = units.body.inputs
        bare = replace(units, unfenced=units.unfenced.reading([None] * len(inputs)))
        passes = _Passes(bare, _slots(units, self.slots + 1))
        loop = jax.custom_jvp(passes.value)
        loop.defjvp(passes.derivative, symbolic_zeros=True)
        return lambda state: loop(state, inputs)


class _Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    stack: Leaves
    first_position: jax.Array
    inputs: Leaves
    tapped: Leaves


class _Gradients(NamedTuple):
    carry: Leaves
    tapped: Leaves


def _no_forward_mode(*_: object) -> NoReturn:
    raise TypeError(REFUSAL.format("forward mode (jvp, jacfwd)"))


def _scope(name: str, trips: np.ndarray, unroll: int) -> str:
    """The compiler cannot see the table, so the name tells `explain` a rolled loop's trips."""
    return f"{name}/mean_trips={trips.mean():.8f}" if unroll == 1 else name


@dataclass(frozen=True)
class _Passes:
    units: Units
    slots: Slots

    @property
    def _plan(self) -> tuple[list[int], list[revolve.Move]]:
        return revolve.split_at_turn(revolve.moves(self.units.count, self.slots.count - 1))

    def _unit(self, inputs: Leaves) -> Stretch:
        return self.units.of_steps(self.units.size, self.units.body.reading(inputs))

    def value(self, state: State, inputs: Leaves) -> tuple[State, Leaves]:
        units = self.units
        return batch_first(
            units.stretches.repeat(self._unit(inputs), units.count, units.unroll)(state)
        )

    def derivative(
        self, primals: tuple[State, Leaves], tangents: tuple[State, Leaves]
    ) -> tuple[tuple[State, Leaves], tuple[State, Leaves]]:
        state, inputs = primals
        d_carry, d_tapped = jaxprs.nonzero(tangents[0].carry), jaxprs.nonzero(tangents[0].tapped)
        final, ys, stack = self._forward(state, inputs)
        final, ys = batch_first((final, ys))

        given = present([*d_carry, *d_tapped])
        outputs = [*final.carry, *final.tapped, *ys]
        vary = [*self.units.step.varying_carry, *present(d_tapped), *self.units.step.varying_ys]
        tapped = keep_only(present(d_tapped), state.tapped)
        saved, structure = jax.tree.flatten(_Saved(stack, state.position, inputs, tapped))
        carries, before_ys = len(d_carry), len(given)

        def transpose(saved: Leaves, cotangents: Leaves) -> Leaves:
            cotangents = jaxprs.spread(vary, cotangents)
            at_the_end = _Gradients(cotangents[:carries], cotangents[carries:before_ys])
            found = self._backward(
                jax.tree.unflatten(structure, saved), at_the_end, cotangents[before_ys:]
            )
            return list(compress([*found.carry, *found.tapped], given))

        operands = Operands(
            saved,
            list(compress([*state.carry, *state.tapped], given)),
            list(compress(outputs, vary)),
            list(compress([*d_carry, *d_tapped], given)),
        )
        found = linear_map(_no_forward_mode, transpose, operands, NO_SECOND_GRADIENT)
        zeros = jax.tree.map(compat.zero_tangent, outputs)
        found = fill(jaxprs.spread(vary, found), zeros)
        d_position = compat.zero_tangent(final.position)
        d_final = State(d_position, found[:carries], found[carries:before_ys])
        return (final, ys), (d_final, found[before_ys:])

    def _forward(self, state: State, inputs: Leaves) -> tuple[State, Leaves, Leaves]:
        units, unit = self.units, self._unit(inputs)
        steps_to_keep = jnp.asarray(self._plan[0], jnp.int32)
        Held = tuple[State, Leaves, jax.Array, jax.Array]

        # Every state is written to the next slot to be filled; the one that belongs there is last.
        def advance(held: Held, _: None) -> tuple[Held, Leaves]:
            now, stack, slot, done = held
            stack = self.slots.write(stack, slot, now.carry)
            is_kept = done == row(steps_to_keep, slot)
            now, ys = unit(now)
            return (now, stack, jnp.where(is_kept, slot + 1, slot), done + 1), ys

        start = state, self.slots.filled(state.carry), jnp.int32(0), jnp.int32(0)
        (final, stack, _, _), ys = lax.scan(
            advance, start, None, units.count, units.body.reverse, min(units.unroll, units.count)
        )
        return final, merge_leading_axes(ys), stack

    def _backward(self, saved: _Saved, at_the_end: _Gradients, ct_ys: Leaves) -> _Gradients:
        units, unit = self.units, self._unit(saved.inputs)

        def run(index: reversal.Index, carry: Leaves, tapped: Leaves) -> tuple[State, Leaves]:
            position = saved.first_position + index * units.size * units.body.stride
            return unit(State(position, carry, tapped))

        def what_the_loss_reads(
            index: reversal.Index, live: Mask, carry: Leaves, tapped: Leaves
        ) -> tuple[_Gradients, Leaves]:
            state, ys = run(index, carry, tapped)
            return _Gradients(keep_only(live, state.carry), state.tapped), keep_only(
                present(ct_ys), ys
            )

        first_carry = self.slots.read(saved.stack, 0)
        live = reversal.reaching_the_loss(
            partial(what_the_loss_reads, 0, tapped=saved.tapped),
            first_carry,
            units.step.varying_carry,
            present(at_the_end.carry),
        )

        def advance(index: jax.Array, carry: Leaves) -> Leaves:
            return run(index, carry, [None] * len(saved.inputs))[0].carry

        def pull_back(index: jax.Array, carry: Leaves, after: _Gradients) -> _Gradients:
            def varied(some: Leaves, tapped: Leaves) -> tuple[_Gradients, Leaves]:
                return what_the_loss_reads(index, live, fill(some, carry), tapped)

            step: Callable[[Leaves, Leaves], tuple[_Gradients, Leaves]] = varied
            if policy := units.setting.saves:
                step = compat.checkpoint(varied, prevent_cse=True, policy=policy)
            place = units.count - 1 - index if units.body.reverse else index
            rows = partial(lax.dynamic_slice_in_dim, start_index=place * units.size)
            ct_y = jax.tree.map(partial(rows, slice_size=units.size), ct_ys)
            vjp = reversal.pullback(step, keep_only(live, carry), saved.tapped)
            return _Gradients(*vjp((after, ct_y)))

        table = revolve.Move(*np.array(self._plan[1], np.int32).T)
        unroll = min(units.unroll, int(max(table.advance.max(), table.reverse.max())))
        scopes = (
            _scope("advancing", table.advance, unroll),
            _scope("reversing", table.reverse, unroll),
        )
        reversing = Reversal(
            self.slots, advance, pull_back, unroll, units.step.heavy, scopes=scopes
        )
        gradients = _Gradients(
            reversal.or_zeros(at_the_end.carry, keep_only(live, first_carry)),
            reversal.or_zeros(at_the_end.tapped, saved.tapped),
        )
        (_, gradients), _ = lax.scan(
            lambda held, move: (reversing.perform(move, *held), None),
            (saved.stack, gradients),
            table,
        )
        return forward_mode_only(gradients, NO_SECOND_GRADIENT)
