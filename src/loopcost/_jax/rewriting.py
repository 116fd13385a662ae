"""Evaluating a jaxpr with some of its equations replaced, at any depth.

Whatever has a custom derivative rule is left alone, since rebuilding it would lose the rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import jax
from jax import lax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, loop_call, marks, traced
from loopcost._jax.jaxprs import Rule
from loopcost._jax.leaves import Leaves
from loopcost._jax.traced import TracedCheckpoint, TracedScan, TracedWhile

Loop = Callable[..., object]


class Rewrite(ABC):
    """A rule for `jaxprs.evaluate`, which rebuilds whatever holds a wanted equation."""

    drops_custom_jvps: ClassVar[bool] = False
    """Whether to inline `custom_jvp` calls, as one may in a program that is never
    differentiated."""

    reaches_backward_passes: ClassVar[bool] = False
    """Whether it also rebuilds a checkpoint's recomputation, and a `lax.platform_dependent`."""

    @abstractmethod
    def wants(self, eqn: core.JaxprEqn) -> bool: ...

    @abstractmethod
    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves: ...

    def __call__(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        rebuild = self.replace if self.wants(eqn) else self.rebuilder(eqn)
        if rebuild is None or not self._reaches_any(eqn):
            return jaxprs.bind(eqn, args)
        with jaxprs.place_of(eqn), jaxprs.in_its_precision(eqn):
            return list(rebuild(eqn, args))

    def function(self, jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Callable[..., Leaves]:
        return lambda *args: jaxprs.evaluate(jaxpr, args, self)

    def inside(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        """The same loop or call, with what is wanted inside it replaced."""
        rebuild = self.rebuilder(eqn)
        if rebuild is None or not any(map(self.finds_any, jaxprs.inner_jaxprs(eqn))):
            return jaxprs.bind(eqn, args)
        return list(rebuild(eqn, args))

    def finds_any(self, jaxpr: core.Jaxpr) -> bool:
        return any(map(self._reaches_any, jaxpr.eqns))

    def _reaches_any(self, eqn: core.JaxprEqn) -> bool:
        inside = jaxprs.inner_jaxprs(eqn) if self.rebuilder(eqn) else []
        return self.wants(eqn) or any(map(self.finds_any, inside))

    def hiding_places(self, jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
        """The equations that it cannot rebuild, and that hide a wanted one."""
        for eqn in jaxpr.eqns:
            inside = jaxprs.inner_jaxprs(eqn)
            if self.rebuilder(eqn):
                yield from (found for inner in inside for found in self.hiding_places(inner))
            elif kinds.holds(self.wants, *inside):
                yield eqn

    def rebuilder(self, eqn: core.JaxprEqn) -> Rule | None:
        if kinds.is_scan(eqn):
            return self.rebuild_scan
        if kinds.is_while(eqn):
            return self.rebuild_while
        if kinds.is_jit(eqn):
            return self._inline_jit
        if kinds.is_plain_call(eqn) or (self.drops_custom_jvps and kinds.is_custom_jvp(eqn)):
            return self._inline_call
        if kinds.is_cond(eqn) and not kinds.is_choice_of_platform(eqn):
            return self._rebuild_cond
        if kinds.is_shard_map(eqn):
            return self._rebuild_shard_map
        if marks.is_mark(eqn):
            return self._rebuild_mark
        if self.reaches_backward_passes and kinds.is_recomputation(eqn):
            return self._rebuild_recomputation
        if self.reaches_backward_passes and kinds.is_choice_of_platform(eqn):
            return self._rebuild_choice_of_platform
        return self._rebuild_checkpoint if TracedCheckpoint.of(eqn) else None

    def rebuild_scan(self, eqn: core.JaxprEqn, args: Leaves, scan: Loop = lax.scan) -> Leaves:
        loop = TracedScan.of(eqn)
        consts, init, xs = loop.split(args)

        def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            out = self.function(loop.body)(*consts, *carry, *x)
            return out[: len(init)], out[len(init) :]

        # A scan of the user's need not take an option that is not used.
        options: dict[str, object] = {"length": None if xs else loop.length}
        if loop.reverse:
            options["reverse"] = True
        if traced.unroll_of(eqn) != 1:
            options["unroll"] = traced.unroll_of(eqn)
        return jax.tree.leaves(scan(step, init, xs, **options))

    def rewritten(self, loop: TracedWhile) -> TracedWhile:
        """The same loop, with what is wanted inside it replaced."""
        cond, body = (
            jaxprs.retraced(self.function(part), part) if self.finds_any(part.jaxpr) else part
            for part in (loop.cond, loop.body)
        )
        return TracedWhile(cond, body, loop.cond_consts, loop.body_consts)

    def rebuild_while(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if (loop := TracedWhile.of(eqn)).is_batched:  # `lax.while_loop` takes only one flag.
            return self.rewritten(loop).bind(args)
        return lax.while_loop(*loop.as_functions(args, self))

    def _inline_jit(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        """Put a jitted function's equations in its place, as XLA would, and keep its shardings."""

        def constrained(values: Leaves, side: str) -> Leaves:
            wanted = traced.shardings(eqn).get(side, [None] * len(values))
            return [
                v if s is None else jax.device_put(v, s)
                for v, s in zip(values, wanted, strict=True)
            ]

        out = self.function(eqn.params["jaxpr"])(*constrained(args, "in_shardings"))
        return constrained(out, "out_shardings")

    def _inline_call(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return self.function(eqn.params["call_jaxpr"])(*args)

    def _rebuild_mark(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return marks.marked(lambda: self._inline_call(eqn, args), marks.marker_of(eqn))

    def _rebuild_cond(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return lax.switch(args[0], [self.function(b) for b in eqn.params["branches"]], *args[1:])

    def _rebuild_checkpoint(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        old = TracedCheckpoint.of(eqn)
        assert old
        function = self.function(old.jaxpr)
        return jax.checkpoint(function, policy=old.policy, prevent_cse=old.prevent_cse)(*args)

    def _rebuild_recomputation(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        """Rebuild a checkpoint in a backward pass, which must keep the barrier that stops XLA
        merging it."""
        options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
        function = jax.checkpoint(self.function(eqn.params["jaxpr"]), **options)

        def as_differentiated(new: core.JaxprEqn, args: Leaves) -> Leaves:
            changed = {"differentiated": True} if kinds.is_checkpoint(new) else {}
            return jaxprs.bind(new.replace(params=new.params | changed), args)

        return jaxprs.evaluate(jax.make_jaxpr(function)(*args), args, as_differentiated)

    def _rebuild_choice_of_platform(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        branches = tuple(jaxprs.retraced(self.function(b), b) for b in eqn.params["branches"])
        return jaxprs.bind(eqn.replace(params=eqn.params | {"branches": branches}), args)

    def _rebuild_shard_map(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        options = {
            name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")
        }
        body = self.function(eqn.params["jaxpr"])
        axes = eqn.params["newly_manual_axes"]
        mapped = jax.shard_map(lambda *local: tuple(body(*local)), axis_names=axes, **options)
        return list(mapped(*args))


class FinalRewrite(Rewrite):
    """A rewrite of a program that is about to be lowered, and so may hold backward passes."""

    reaches_backward_passes = True

    def _inline_jit(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        """It stays a call, since the equations of `jnp.linalg.solve` do not know who called it."""
        inlined = super()._inline_jit
        return list(jax.jit(lambda *args: inlined(eqn, list(args)))(*args))


def is_left_alone(eqn: core.JaxprEqn) -> bool:
    """Whether it is not rewritten on purpose: one of our loops, a kernel, a choice of platform, or
    part of a backward pass."""
    is_ours_or_a_kernel = loop_call.callee(eqn) is not None or eqn.primitive.name == "pallas_call"
    return is_ours_or_a_kernel or kinds.is_recomputation(eqn) or kinds.is_choice_of_platform(eqn)
