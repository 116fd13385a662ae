"""The two lines of stock JAX: `lax.scan` of the body, and of `jax.checkpoint` of it.

The default falls back on these very programs, which is how it is never worse than they are.
"""

from dataclasses import dataclass

from loopcost._jax import autodiff
from loopcost._jax.leaves import Leaves, fill
from loopcost.loops.body import State
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stretches import Stretch, Stretches


@dataclass(frozen=True)
class Stock(Schedule):
    checkpointed: bool

    def bytes(self, sizes: Sizes) -> int:
        count, step = sizes.units.count, sizes.step
        if self.checkpointed:
            return count * step.carry_bytes_to_recompute + step.residual_bytes
        return count * step.residual_bytes

    def build(self, stretches: Stretches) -> Stretch:
        def run(state: State) -> tuple[State, Leaves]:
            body = stretches.body.reading(fill(state.grad_accumulators, stretches.body.inputs))
            step = autodiff.checkpoint(body.__call__) if self.checkpointed else None
            out = body.plain(state.carry, stretches.units.unroll, step)
            return state._replace(carry=out[: len(state.carry)]), out[len(state.carry) :]

        return run
