"""No checkpoints: every step keeps what it makes."""

from dataclasses import dataclass

from loopcost._jax import versions
from loopcost.loops.body import has_a_large_weight
from loopcost.loops.schedules.base import Schedule
from loopcost.loops.schedules.sizes import Sizes
from loopcost.loops.schedules.stock import Stock
from loopcost.loops.schedules.stretches import Stretch, Stretches


def _is_plain_scan(parts: Sizes | Stretches) -> bool:
    """Whether `lax.scan` itself will do.

    Unrolled, it would copy `xs` to cut off a remainder, and put no barrier between steps.
    """
    units = parts.units
    has_barriers = units.written_out > 1 and versions.BARRIERS_HOLD
    needs_our_loop = units.count % units.unroll > 0 or (
        has_barriers and has_a_large_weight(parts.body.consts)
    )
    return units.size == 1 and not (any(parts.step.varying) and needs_our_loop)


@dataclass(frozen=True)
class Everything(Schedule):
    def bytes(self, sizes: Sizes) -> int:
        if _is_plain_scan(sizes):
            return Stock(checkpointed=False).bytes(sizes) + sizes.step.residual_bytes
        return (sizes.units.count + 1) * sizes.open_unit + sizes.joining(sizes.units.count)

    def build(self, stretches: Stretches) -> Stretch:
        if _is_plain_scan(stretches):
            return Stock(checkpointed=False).build(stretches)
        return stretches.open_loop(stretches.units.count)

    def build_rest(self, stretches: Stretches) -> Stretch:
        return stretches.saving_all(stretches.of_steps(stretches.units.rest))
