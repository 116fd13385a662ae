"""Calls of Pallas kernels, and how many trips their loops take in one program of the grid.

A causal loop's bound depends on the program, so its integer arithmetic is followed here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from loopcost._jax import jaxprs

MOST_TRIPS = 20_000
Value = np.ndarray | None
"""An integer's value, or None if that depends on data."""


class Trips(NamedTuple):
    longest: int | None
    """The trips of the kernel's longest loop, or None if a bound depends on data."""
    program: tuple[int, ...] = ()
    """The program that was counted, which is the grid's last. It is empty if all take the same
    trips."""


def is_kernel(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("pallas_call", "mpmd_map", "core_map")


def is_interpreted(eqn: core.JaxprEqn) -> bool:
    return bool(eqn.params.get("interpret"))


def name_of(call: core.JaxprEqn) -> str:
    return next(core.jaxprs_in_params(call.params)).debug_info.func_name


def trips_of(call: core.JaxprEqn) -> Trips:
    eqns = list(jaxprs.equations([call]))
    fixed = [eqn.params["length"] for eqn in eqns if eqn.primitive.name == "scan"]
    if not any(eqn.primitive.name == "while" for eqn in eqns):
        return Trips(max([*fixed, 1]))
    grid = getattr(call.params.get("grid_mapping"), "grid", ())
    if not grid or not all(isinstance(size, int) for size in grid):
        return Trips(None)
    follower, kernel = (
        _Follower(grid, call.params["grid_mapping"].vmapped_dims),
        call.params["jaxpr"],
    )
    follower.run(kernel, [None] * len(kernel.invars))
    if None in follower.trips or not follower.trips:
        return Trips(None)
    return Trips(max([*fixed, *filter(None, follower.trips), 1]), tuple(n - 1 for n in grid))


class _Follower:
    def __init__(self, grid: Sequence[int], batch_axes: Sequence[int]) -> None:
        self.grid = [size for axis, size in enumerate(grid) if axis not in batch_axes]
        self.trips: list[int | None] = []

    def run(self, closed: core.Jaxpr | core.ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        jaxpr, _ = jaxprs.opened(closed)
        known: dict[core.Var, Value] = dict(zip(jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[core.Var | core.Literal]) -> list[Value]:
            return [a.val if isinstance(a, core.Literal) else known.get(a) for a in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in ("program_id", "num_programs"):
            size = self.grid[eqn.params["axis"]]
            return [np.array(size - 1 if name == "program_id" else size, np.int32)]
        if name == "while":
            return self._while(eqn, args)
        if name == "jit":
            return self.run(eqn.params["jaxpr"], args)
        is_scalar = all(getattr(var.aval, "shape", None) == () for var in eqn.outvars)
        if is_scalar and args and not eqn.effects and all(arg is not None for arg in args):
            return [np.asarray(out) for out in jaxprs.bind(eqn, list(map(jnp.asarray, args)))]
        return [None] * len(eqn.outvars)

    def _while(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]
        carry = args[fixed:]
        for done in range(MOST_TRIPS):
            (going,) = self.run(eqn.params["cond_jaxpr"], [*args[:tested], *carry])
            if going is None:
                break
            if not going:
                self.trips.append(done)
                return carry
            carry = self.run(eqn.params["body_jaxpr"], [*args[tested:fixed], *carry])
        self.trips.append(None)
        return [None] * len(carry)
