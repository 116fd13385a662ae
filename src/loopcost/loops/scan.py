"""`loopcost.scan`: let `lax.scan` trace the body, then decide who runs it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core

from loopcost._jax import autodiff, avals, checks, jaxprs, kinds, traced
from loopcost._jax.leaves import Leaves
from loopcost._jax.primitives import warning_of_a_derivative
from loopcost._jax.traced import TracedScan
from loopcost.loops import front
from loopcost.loops.body import Body
from loopcost.loops.memory.limits import Limit
from loopcost.loops.options import Policy, ScanOptions, require_compilable, unroll_factor
from loopcost.loops.schedules import choose
from loopcost.loops.schedules.scheduled import ScheduledScan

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
            dwarf its carry. `"binomial"` keeps about sqrt(2n), for at most two. By default, it
            is whatever holds least for one pass, or for two with `block` or a `policy`.
        slots: For `"nested"` and `"binomial"`, the most checkpoints held at once. Fewer cost more
            passes.
        block: This many steps are written out and checkpointed as one. With `hoist`, a chunk.
        policy: A `jax.checkpoint` policy, which lets each step (or block) save more.
        memory: The most that this scan's gradient may hold on each device, as bytes or as text
            like "2 GiB". The schedule that recomputes least within it is chosen while tracing. It
            is for one element of an outer `vmap`, and cannot see the rest of the step.
        hoist: Batch, a chunk of steps at a time, the work that need not be sequential.
    """
    unroll_factor(unroll, 1)  # Refuses a bad value even where the loop turns out to be empty.
    options, limit = ScanOptions(checkpoint, 1, block, slots, policy, hoist), front.limit_of(memory)
    if limit and options.say_what_to_save:
        raise ValueError("memory chooses what is saved, so it cannot go with slots or policy")
    if jax.config.jax_disable_jit or front.being_tuned.value:
        return lax.scan(f, init, xs, length, reverse, unroll)
    stock = partial(lax.scan, f, init, xs, length, reverse)
    return traced.intercepted(stock, partial(_instead, options, unroll, limit))


def _instead(
    options: ScanOptions, unroll: int, limit: Limit | None, eqn: core.JaxprEqn, operands: Leaves
) -> Leaves:
    loop = TracedScan.of(eqn)
    if loop.length == 0:
        return jaxprs.bind(eqn, operands)
    obstacle = "it reads an array on the host" if any(map(avals.on_host, operands)) else ""
    if jax.export.is_symbolic_dim(loop.length):
        options, obstacle = (
            replace(options, unroll=unroll_factor(unroll, None)),
            "its length is symbolic",
        )
    else:
        factor, block = unroll_factor(unroll, loop.length), min(options.block, loop.length)
        options = replace(options, unroll=factor, block=block)
        require_compilable(
            "loopcost.scan", min(factor * (1 if options.hoist else block), loop.length)
        )
        choose.require_enough_slots(options, loop.length)

    if effect := kinds.unrepeatable(loop.body):
        if options.checkpoint != "none":
            cause = f"its body uses {effect}, which must not be replayed"
            operands = _keeping("all that lax.scan does", cause, operands)
        return jaxprs.bind(traced.with_unroll(eqn, options.unroll), operands)
    if obstacle:
        return _each_step(loop, options, obstacle, operands)
    if kinds.has_checks(eqn):
        jaxprs.bind(eqn, jax.tree.map(lax.stop_gradient, operands))
        loop = replace(loop, body=checks.without(loop.body))
    return ScheduledScan(limit, loop, options, scan)(operands)


def _each_step(loop: TracedScan, options: ScanOptions, obstacle: str, operands: Leaves) -> Leaves:
    """`lax.scan` with a checkpoint for each step, for operands that only `lax.scan` can slice."""
    if options.checkpoint not in ("none", "step"):
        operands = _keeping("a carry for every step", obstacle, operands)
    body, init = Body.of(loop, operands)
    if options.checkpoint == "none":
        return body.plain(init, options.unroll)
    step = autodiff.checkpoint(body.__call__, prevent_cse=options.unroll > 1, policy=options.policy)
    return body.plain(init, options.unroll, step)


def _keeping(what: str, cause: str, operands: Leaves) -> Leaves:
    text = f"loopcost.scan's gradient keeps {what}, because {cause}"
    return warning_of_a_derivative(operands, text)
