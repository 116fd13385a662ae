"""`loopcost.scan`: let `lax.scan` trace the body, then decide who runs it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core

from loopcost.loops import checks, compat, jaxprs, revolve, schedules
from loopcost.loops.body import Signature
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.primitives import warning_of_a_derivative
from loopcost.loops.scheduled import scheduled
from loopcost.loops.schedules import nested
from loopcost.loops.setting import MOST_WRITTEN_OUT, Policy, Setting
from loopcost.loops.sizes import parse_bytes
from loopcost.loops.units import unit_size

Carry = TypeVar("Carry")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    checkpoint: str | None = None,
    slots: int | None = None,
    block: int = 1,
    policy: Policy = None,
    memory: int | str | None = None,
    hoist: bool = False,
) -> tuple[Carry, Any]:
    """As `lax.scan`, but its gradient recomputes steps instead of saving all that they make.

    Args:
        unroll: Steps (or blocks) per trip of the loops, forward and backward.
        checkpoint: What the gradient of n steps keeps, and the extra forward passes that it costs.
            `"none"` keeps all, as `lax.scan` does. `"step"` keeps n carries, for one pass.
            `"nested"` keeps about 2 sqrt(n), for one pass, or two when a step's intermediates
            dwarf its carry. `"binomial"` keeps about sqrt(2n), for at most two; it has no forward
            mode, and no reverse mode over reverse mode. By default, it is whatever holds least
            for one pass at most.
        slots: For `"nested"` and `"binomial"`, the most checkpoints held at once. Fewer cost more
            passes.
        block: This many steps are written out and checkpointed as one. With `hoist`, a chunk.
        policy: A `jax.checkpoint` policy, which lets each step (or block) save more.
        memory: The most that this scan's gradient may hold on each device, as bytes or as text
            like "2 GiB". The schedule that recomputes least within it is chosen while tracing. It
            cannot see an outer `vmap`, or the rest of the step.
        hoist: Batch, a chunk of steps at a time, the work that need not be sequential.
    """
    if not isinstance(unroll, Integral):
        raise TypeError(f"unroll must be an int or a bool, not {unroll!r}")
    if unroll < 0:
        raise ValueError(
            f"unroll must be at least 1, or 0 or True for the whole loop, not {unroll}"
        )
    if checkpoint not in (None, *schedules.names()):
        raise ValueError(f"checkpoint must be one of {schedules.names()}, not {checkpoint!r}")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be one of jax.checkpoint_policies, not {policy!r}")
    limit = None if memory is None else parse_bytes(memory)
    setting = Setting("loopcost.scan", checkpoint, 1, block, slots, policy, limit, hoist)
    if jax.config.jax_disable_jit:
        return lax.scan(f, init, xs, length, reverse, unroll)
    traced = partial(lax.scan, f, init, xs, length, reverse)
    return jaxprs.intercepted(traced, partial(_rule, setting, unroll))


def _rule(setting: Setting, unroll: int, eqn: core.JaxprEqn, operands: Leaves) -> Leaves:
    if eqn.primitive.name != "scan" or eqn.params["length"] == 0:
        return compat.bind(eqn, operands)
    length = eqn.params["length"]
    whole = unroll is True or (unroll == 0 and unroll is not False)
    obstacle = "it reads an array on the host" if any(map(compat.on_host, operands)) else ""
    if jax.export.is_symbolic_dim(length):
        if whole:
            raise ValueError("a scan of symbolic length cannot be unrolled whole")
        setting, obstacle = replace(setting, unroll=max(int(unroll), 1)), "its length is symbolic"
    else:
        factor = length if whole else min(max(int(unroll), 1), length)
        setting = replace(setting, unroll=factor, block=min(setting.block, length))
        _require_buildable(setting, length)

    if effect := compat.unrepeatable(eqn.params["jaxpr"]):
        if setting.checkpoint != "none":
            cause = f"its body uses {effect}, which must not be replayed"
            operands = _keeping("all that lax.scan does", cause, operands)
        return compat.bind(eqn.replace(params=eqn.params | {"unroll": setting.unroll}), operands)
    if obstacle:
        return _each_step(Signature.of(eqn), setting, obstacle, operands)
    signature = Signature.of(eqn)
    if compat.has_checks(eqn):
        compat.bind(eqn, jax.tree.map(lax.stop_gradient, operands))
        signature = signature._replace(jaxpr=checks.without(signature.jaxpr))
    return scheduled(signature, setting, operands)


def _each_step(signature: Signature, setting: Setting, obstacle: str, operands: Leaves) -> Leaves:
    """For a scan that only `lax.scan` can slice."""
    if setting.checkpoint not in ("none", "step"):
        operands = _keeping("a carry for every step", obstacle, operands)
    body, init = signature.split(operands)
    if setting.checkpoint == "none":
        return body.plain(init, setting.unroll)
    step = compat.checkpoint(body.__call__, prevent_cse=setting.unroll > 1, policy=setting.saves)
    return body.plain(init, setting.unroll, step)


def _keeping(what: str, cause: str, operands: Leaves) -> Leaves:
    text = f"loopcost.scan's gradient keeps {what}, because {cause}"
    return warning_of_a_derivative(operands, text)


def _require_buildable(setting: Setting, length: int) -> None:
    """Refuse at once what cannot be built, whether or not a gradient is ever taken."""
    written_out = min(setting.unroll if setting.hoist else setting.unroll * setting.block, length)
    if written_out > MOST_WRITTEN_OUT:
        raise ValueError(
            f"unroll and block would write out {written_out:,} steps, which "
            f"takes too long to compile; loopcost.scan allows {MOST_WRITTEN_OUT:,}"
        )
    count = length // unit_size(setting, length, setting.hoist)
    if setting.slots and setting.checkpoint in (None, "nested"):
        nested.levels(count, setting.slots, checkpoint_units=True)
    elif setting.slots and setting.slots < (fewest := revolve.fewest_slots(count)):
        raise ValueError(
            f"loopcost.scan with checkpoint='binomial' needs at least {fewest} slots for {count:,} "
            f"steps, not {setting.slots}, to keep its table within {revolve.MOST_MOVES:,} moves; "
            "give more, or use checkpoint='nested'"
        )
