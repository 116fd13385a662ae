"""A step's memory and time, from the shapes in its jaxpr. These only choose what to compile."""

import math
import re
from typing import NamedTuple

from jax.extend import core

from loopcost._jax import costs, jaxprs, kinds, sources, traced
from loopcost._jax.traced import TracedScan
from loopcost.codegen import constants
from loopcost.codegen.cards import Card
from loopcost.loops.memory import liveness

UNKNOWN_TRIPS = 16
"""The trips assumed of a while loop. Any count will do, since it is the same under every
setting."""
FUSED_SHARE = 0.25
"""Of the values that work on elements makes, about the share that XLA writes to memory."""


class Rates(NamedTuple):
    flops_per_s: float
    bytes_per_s: float
    trip_s: float
    held_bytes_per_s: float
    """How fast new memory is touched. A CPU is given its temporary memory anew for each call."""

    @classmethod
    def of(cls, card: Card) -> "Rates":
        known = constants.for_card(card)
        flops_per_s = known.arithmetic_share * card.tensor_tflops * 1e12 / 2
        bytes_per_s = known.bandwidth_share * card.bandwidth_gb_s * 1e9
        return cls(flops_per_s, bytes_per_s, known.launch_s, math.inf)


CPU = Rates(flops_per_s=100e9, bytes_per_s=10e9, trip_s=50e-9, held_bytes_per_s=3e9)
"""Round figures for a few cores. Only their ratios matter."""


class Estimate(NamedTuple):
    bytes: int
    bytes_outside_loops: int
    seconds: float

    @classmethod
    def of(cls, closed: core.ClosedJaxpr, rates: Rates) -> "Estimate":
        jaxpr = jaxprs.pruned(jaxprs.opened(closed)[0])
        results = set(jaxprs.variables(jaxpr.outvars))
        loops = list(filter(kinds.is_loop, jaxprs.equations(jaxpr.eqns)))
        of_loops = {var for eqn in jaxprs.equations(loops) for var in eqn.outvars}
        held = max(liveness.peak(jaxpr, results), 1)
        seconds = _seconds(jaxpr, rates) + held / rates.held_bytes_per_s
        return cls(held, liveness.peak(jaxpr, results | of_loops), seconds)


def _seconds(jaxpr: core.Jaxpr, rates: Rates) -> float:
    return sum(_of_equation(eqn, rates) for eqn in jaxpr.eqns)


def _of_equation(eqn: core.JaxprEqn, rates: Rates) -> float:
    inside = [_seconds(inner, rates) for inner in jaxprs.inner_jaxprs(eqn)]
    if kinds.is_scan(eqn):
        loop = TracedScan.of(eqn)
        stacks = [*loop.split(eqn.invars).xs, *eqn.outvars[loop.carries :]]
        each_s = sum(inside) + rates.trip_s / max(traced.unroll_of(eqn), 1)
        return loop.length * each_s + liveness.size_of(stacks) / rates.bytes_per_s
    if kinds.is_while(eqn):
        # The binomial schedule says how many trips its loops take, in their names.
        stated = re.search(r"mean_trips=([\d.]+)", sources.scopes(eqn))
        return (float(stated[1]) if stated else UNKNOWN_TRIPS) * (sum(inside) + rates.trip_s)
    if inside:
        return max(inside) if kinds.is_cond(eqn) else sum(inside)
    written = liveness.size_of(eqn.outvars)
    if flops := costs.flops(eqn):
        return flops / rates.flops_per_s + written / rates.bytes_per_s
    if kinds.updates_in_place(eqn):
        written = liveness.size_of(eqn.invars[1:])
    return FUSED_SHARE * written / rates.bytes_per_s
