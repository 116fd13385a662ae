"""A loop whose gradient follows the table of `revolve`.

The length is static, so the whole schedule is known before compiling. No controller runs between
steps: the backward pass is two plain loops, one that advances and one that reverses, and both
unroll like any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff
from loopcost._jax.leaves import Leaves, Mask, fill, keep_only, present, spread
from loopcost._jax.primitives import batch_first
from loopcost._jax.traced import ScanOperands
from loopcost.loops.body import State, row
from loopcost.loops.reverse import derivatives, reversal, revolve
from loopcost.loops.reverse.reversal import Reversal, Slots
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretch, Stretches, merge_leading_axes


def _slots(parts: Sizes | Stretches, count: int) -> Slots:
    return Slots.of(parts.body.jaxpr, len(parts.body.consts), len(parts.step.varying_carry), count)


@dataclass(frozen=True)
class Binomial(Schedule):
    slots: int

    needs_accumulators = True

    @classmethod
    def filling(cls, sizes: Sizes, room: int) -> "Binomial":
        """The schedule with the most slots that fit in `room`, or else with the fewest that its
        table allows."""
        most = sizes.units.count - 1
        fewest = min(revolve.fewest_slots(sizes.units.count), most)
        more = max(room - cls(fewest).bytes(sizes), 0) // max(_slots(sizes, 1).bytes, 1)
        return cls(min(fewest + more, most))

    def bytes(self, sizes: Sizes) -> int:
        # One slot more holds the state that is being reversed.
        held = _slots(sizes, self.slots + 1).bytes + sizes.open_unit
        return held + sizes.joining(sizes.units.count)

    def build(self, stretches: Stretches) -> Stretch:
        # A derivative rule may close over no traced value, so the inputs are passed in.
        inputs, units = stretches.body.inputs, stretches.units
        bare = stretches.reading([None] * len(inputs))

        def run(state: State) -> tuple[State, Leaves]:
            is_accumulated = tuple(present(state.grad_accumulators))
            passes = _Passes(bare, _slots(stretches, self.slots + 1), is_accumulated)
            loop = jax.custom_jvp(passes.value)
            loop.defjvp(passes.derivative, symbolic_zeros=True)
            out = loop([*state.carry, *fill(state.grad_accumulators, inputs)])
            carry, accumulators, ys = passes.split_outputs(out)
            position = state.position + units.count * units.size * stretches.body.stride
            return State(position, carry, spread(is_accumulated, accumulators)), ys

        return run


class _Gradients(NamedTuple):
    carry: Leaves
    accumulators: Leaves


def _scope(name: str, trips: np.ndarray, unroll: int) -> str:
    """A name for a loop's scope that tells `explain` its mean trips, which the compiler cannot
    see."""
    return f"{name}/mean_trips={trips.mean():.8f}" if unroll == 1 else name


@dataclass(frozen=True)
class _Passes:
    """The scan's two passes, as a `derivatives.Reversible` from [carry, inputs] to [carry,
    accumulated inputs, ys].

    The inputs are handed on so that steps after this loop add to the same gradients.
    """

    stretches: Stretches
    slots: Slots
    is_accumulated: Mask
    advancing_body: core.ClosedJaxpr | None = None
    """The body that computes the states, if that is not the scan's own."""

    @property
    def _carries(self) -> int:
        return len(self.stretches.step.varying_carry)

    @property
    def _plan(self) -> tuple[list[int], list[revolve.Move]]:
        count = self.stretches.units.count
        return revolve.split_at_turn(revolve.moves(count, self.slots.count - 1))

    def split_outputs(self, out: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        before_ys = self._carries + sum(self.is_accumulated)
        return out[: self._carries], out[self._carries : before_ys], out[before_ys:]

    def _outputs(self, operands: Leaves, carry: Leaves, ys: Leaves) -> Leaves:
        return [*carry, *compress(operands[self._carries :], self.is_accumulated), *ys]

    def _start(self, operands: Leaves) -> tuple[Stretches, State]:
        """The stretches that advance the states, and the first state."""
        carry, inputs = operands[: self._carries], operands[self._carries :]
        body = self.stretches.body.reading(inputs)
        body = replace(body, jaxpr=self.advancing_body or body.jaxpr)
        start = State(body.first_position(), carry, [None] * len(inputs))
        return replace(self.stretches, body=body), start

    def as_differentiated(self, varying: Mask) -> "_Passes":
        consts, _, xs = self._grouped(list(varying))
        of_body = [*consts, *self.stretches.step.varying_carry, *xs]
        body = derivatives.through_its_rules(self.stretches.body.jaxpr, of_body)
        return replace(self, advancing_body=body)

    def value(self, operands: Leaves) -> Leaves:
        (stretches, start), units = self._start(operands), self.stretches.units
        final, ys = stretches.repeat(stretches.unit, units.count, units.unroll)(start)
        return batch_first(self._outputs(operands, final.carry, ys))

    def derivative(self, primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Leaves, Leaves]:
        given, step = autodiff.nonzero(tangents[0]), self.stretches.step
        varying = self._outputs(present(given), [*step.varying_carry], [*step.varying_ys])
        return derivatives.jvp(self, primals[0], given, varying)

    def _by_scan(self, step: Callable[..., tuple], init: object, xs: object) -> tuple:
        """Run `loopcost.scan` on this schedule, over the steps of the full units."""
        body, units = self.stretches.body, self.stretches.units
        steps = units.count * units.size
        xs = jax.tree.map(lambda x: x[units.rest :] if body.reverse else x[:steps], xs)
        return self.stretches.scan(
            step,
            init,
            xs,
            steps,
            body.reverse,
            units.unroll_inside or units.unroll,
            checkpoint="binomial",
            slots=self.slots.count - 1,
            block=units.size,
            hoist=units.unroll_inside is not None,
        )

    def _grouped(self, operands: Leaves) -> ScanOperands:
        body = self.stretches.body.reading(operands[self._carries :])
        return ScanOperands(body.consts, operands[: self._carries], body.xs)

    def again(self, operands: Leaves) -> Leaves:
        body, init = self._start(operands)[0].body, operands[: self._carries]
        return self._outputs(operands, *self._by_scan(body.__call__, init, body.xs))

    def with_tangents(self, operands: Leaves, tangents: Leaves) -> Leaves:
        (consts, init, xs), (d_consts, d_init, d_xs) = map(self._grouped, (operands, tangents))
        varying = self.stretches.step.varying

        def step(held: tuple[Leaves, Leaves], row: tuple[Leaves, Leaves]) -> tuple[tuple, Leaves]:
            primals, given = [*consts, *held[0], *row[0]], [*d_consts, *held[1], *row[1]]
            out, found = derivatives.of_a_step(self.stretches.body.jaxpr, primals, given, varying)
            return (out[: len(init)], found[: len(init)]), found[len(init) :]

        d_init = autodiff.or_zeros(d_init, keep_only(varying[: len(init)], init))
        (_, d_final), d_ys = self._by_scan(step, (init, d_init), (xs, d_xs))
        return self._outputs(tangents, d_final, d_ys)

    def forward(self, operands: Leaves) -> tuple[Leaves, Leaves]:
        (stretches, state), units = self._start(operands), self.stretches.units
        steps_to_keep = jnp.asarray(self._plan[0], jnp.int32)
        Held = tuple[State, Leaves, jax.Array, jax.Array]

        # Every state is written to the next slot to be filled; the one that belongs there is last.
        def advance(held: Held, _: None) -> tuple[Held, Leaves]:
            now, stack, slot, done = held
            stack = self.slots.write(stack, slot, now.carry)
            is_kept = done == row(steps_to_keep, slot)
            now, ys = stretches.unit(now)
            return (now, stack, jnp.where(is_kept, slot + 1, slot), done + 1), ys

        start = state, self.slots.filled(state.carry), jnp.int32(0), jnp.int32(0)
        (final, stack, _, _), ys = lax.scan(
            advance,
            start,
            None,
            units.count,
            stretches.body.reverse,
            min(units.unroll, units.count),
        )
        return self._outputs(operands, final.carry, merge_leading_axes(ys)), stack

    def backward(self, operands: Leaves, stack: Leaves, varying: Mask, given: Leaves) -> Leaves:
        (advancing, start), units = self._start(operands), self.stretches.units
        stretches = self.stretches.reading(advancing.body.inputs)
        body, (ct_carry, ct_inputs, ct_ys) = stretches.body, self.split_outputs(given)
        accumulators = keep_only(varying[self._carries :], body.inputs)

        def position(index: reversal.Index) -> jax.Array:
            return start.position + index * units.size * body.stride

        def what_the_loss_reads(
            index: reversal.Index, live: Mask, carry: Leaves, accumulators: Leaves
        ) -> tuple[_Gradients, Leaves]:
            state, ys = stretches.unit(State(position(index), carry, accumulators))
            after = _Gradients(keep_only(live, state.carry), state.grad_accumulators)
            return after, keep_only(present(ct_ys), ys)

        live = reversal.reaching_the_loss(
            partial(what_the_loss_reads, 0, accumulators=accumulators),
            start.carry,
            stretches.step.varying_carry,
            present(ct_carry),
        )

        def advance(index: jax.Array, carry: Leaves) -> Leaves:
            return advancing.unit(State(position(index), carry, start.grad_accumulators))[0].carry

        def pull_back(index: jax.Array, carry: Leaves, after: _Gradients) -> _Gradients:
            def varied(some: Leaves, accumulators: Leaves) -> tuple[_Gradients, Leaves]:
                return what_the_loss_reads(index, live, fill(some, carry), accumulators)

            step: Callable[[Leaves, Leaves], tuple[_Gradients, Leaves]] = varied
            if stretches.policy:
                step = autodiff.checkpoint(varied, prevent_cse=True, policy=stretches.policy)
            place = units.count - 1 - index if body.reverse else index
            rows = partial(lax.dynamic_slice_in_dim, start_index=place * units.size)
            ct_y = jax.tree.map(partial(rows, slice_size=units.size), ct_ys)
            vjp = reversal.pullback(step, keep_only(live, carry), accumulators)
            return _Gradients(*vjp((after, ct_y)))

        table = revolve.Move(*np.array(self._plan[1], np.int32).T)
        unroll = min(units.unroll, int(max(table.advance.max(), table.reverse.max())))
        scopes = (
            _scope("advancing", table.advance, unroll),
            _scope("reversing", table.reverse, unroll),
        )
        reversing = Reversal(
            self.slots, advance, pull_back, unroll, stretches.step.is_heavy, scopes=scopes
        )
        gradients = _Gradients(
            reversal.or_zeros(ct_carry, keep_only(live, start.carry)),
            reversal.or_zeros(spread(self.is_accumulated, ct_inputs), accumulators),
        )
        (_, gradients), _ = lax.scan(
            lambda held, move: (reversing.perform(move, *held), None), (stack, gradients), table
        )
        return [*gradients.carry, *gradients.accumulators]
