"""Evaluating a jaxpr with some of its equations replaced, at any depth.

Whatever has a custom derivative rule is left alone, since rebuilding it would lose the rule.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import lax
from jax.extend import core

from loopcost.loops import compat, jaxprs
from loopcost.loops.body import Signature
from loopcost.loops.jaxprs import Leaves

Loop = Callable[..., object]
_ENTERED = ("scan", "while", "jit", "closed_call", "cond", "remat2", "shard_map")


@dataclass(frozen=True)
class Rewrite:
    """Rebuilds what holds a wanted equation. A subclass says which those are, and replaces them."""

    def wants(self, eqn: core.JaxprEqn) -> bool:
        raise NotImplementedError

    def finds_any(self, jaxpr: core.Jaxpr) -> bool:
        return any(map(self._reaches_any, jaxpr.eqns))

    def _reaches_any(self, eqn: core.JaxprEqn) -> bool:
        is_part_of_a_backward_pass = eqn.params.get("differentiated")  # Its barrier must stay.
        is_chosen_by_platform = "branches_platforms" in eqn.params
        if (
            eqn.primitive.name not in _ENTERED
            or is_part_of_a_backward_pass
            or is_chosen_by_platform
        ):
            return False
        return self.wants(eqn) or any(map(self.finds_any, core.jaxprs_in_params(eqn.params)))

    def __call__(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if not self._reaches_any(eqn):
            return compat.bind(eqn, args)
        with compat.place_of(eqn):
            return list(getattr(self, f"rebuild_{eqn.primitive.name}")(eqn, args))

    def function(self, jaxpr: core.Jaxpr, *first: object) -> Callable[..., Leaves]:
        return lambda *args: jaxprs.evaluate(jaxpr, [*first, *args], self)

    def rebuild_scan(self, eqn: core.JaxprEqn, args: Leaves, scan: Loop = lax.scan) -> Leaves:
        body, init = Signature.of(eqn).split(args)

        def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            out = self.function(body.jaxpr, *body.consts)(*carry, *x)
            return out[: len(init)], out[len(init) :]

        # A scan of the user's need not take an option that is not used.
        options: dict[str, object] = {"length": None if body.xs else body.length}
        if body.reverse:
            options["reverse"] = True
        if eqn.params["unroll"] != 1:
            options["unroll"] = eqn.params["unroll"]
        return jax.tree.leaves(scan(step, init, body.xs, **options))

    def rebuild_while(
        self, eqn: core.JaxprEqn, args: Leaves, while_loop: Loop = lax.while_loop
    ) -> Leaves:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]
        test = self.function(eqn.params["cond_jaxpr"], *args[:tested])
        body = self.function(eqn.params["body_jaxpr"], *args[tested:fixed])
        init = list(args[fixed:])
        if eqn.params["cond_jaxpr"].out_avals[0].shape:
            return _in_lanes(while_loop, test, body, init)
        return jax.tree.leaves(while_loop(lambda c: test(*c)[0], lambda c: body(*c), init))

    def rebuild_jit(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        """Inlined, as XLA would do."""

        def constrained(values: Leaves, side: str) -> Leaves:
            wanted = compat.shardings(eqn).get(side, [None] * len(values))
            return [
                v if s is None else jax.device_put(v, s)
                for v, s in zip(values, wanted, strict=True)
            ]

        out = self.function(eqn.params["jaxpr"])(*constrained(args, "in_shardings"))
        return constrained(out, "out_shardings")

    def rebuild_closed_call(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        (jaxpr,) = core.jaxprs_in_params(eqn.params)
        return self.function(jaxpr)(*args)

    def rebuild_cond(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return lax.switch(args[0], [self.function(b) for b in eqn.params["branches"]], *args[1:])

    def rebuild_remat2(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        options = {name: eqn.params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(self.function(eqn.params["jaxpr"]), **options)(*args)

    def rebuild_shard_map(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        options = {
            name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")
        }
        body = self.function(eqn.params["jaxpr"])
        axes = eqn.params["newly_manual_axes"]
        mapped = jax.shard_map(lambda *local: tuple(body(*local)), axis_names=axes, **options)
        return list(mapped(*args))


def _in_lanes(
    while_loop: Loop, test: Callable[..., Leaves], body: Callable[..., Leaves], init: Leaves
) -> Leaves:
    """A loop that `vmap` has already batched, so that its test gives a flag for each lane."""

    def by_lane(going: jax.Array, new: Leaves, old: Leaves) -> Leaves:
        return [
            lax.select(lax.broadcast_in_dim(going, a.shape, range(going.ndim)), a, b)
            for a, b in zip(new, old, strict=True)
        ]

    # A step from a lane's final state may have an infinite derivative, which even a zero cotangent
    # turns into NaN. So a lane that has stopped repeats the last step that it did take.
    def step(held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        carry, last_start = held
        (going,) = test(*carry)
        start = by_lane(going, carry, last_start)
        return by_lane(going, body(*start), carry), lax.stop_gradient(start)

    final = while_loop(lambda held: test(*held[0])[0].any(), step, (init, lax.stop_gradient(init)))
    return jax.tree.leaves(final)[: len(init)]
