"""The most bytes that a jaxpr's values take at once.

A value lives from the equation that makes it to the last that reads it. Of XLA's fusions, only the
surest is assumed: between two operations that work element by element, a result that has one
reader is never stored.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.traced import TracedScan

ALIGNMENT = 64
"""XLA starts each buffer at a multiple of this many bytes."""
GENERATOR_COPIES, GENERATOR_COUNTERS = 6, 16
"""On a CPU, drawing random bits is a loop. Its state has this many arrays as large as its result,
and this many counters."""


def size_of(values: Iterable[core.Var | core.Literal]) -> int:
    return sum(avals.device_bytes(value.aval) for value in values)


def _buffers(values: Iterable[core.Var]) -> int:
    return sum(math.ceil(size_of([value]) / ALIGNMENT) * ALIGNMENT for value in values)


def _readers(jaxpr: core.Jaxpr) -> Counter[core.Var]:
    readers = Counter(var for eqn in jaxpr.eqns for var in jaxprs.variables(eqn.invars))
    readers.update(jaxprs.variables(jaxpr.outvars))
    return readers


def _fused(jaxpr: core.Jaxpr) -> set[core.Var]:
    readers = _readers(jaxpr)
    elementwise = list(filter(kinds.is_fusible, jaxpr.eqns))
    made = {var for eqn in elementwise for var in eqn.outvars}
    read = {var for eqn in elementwise for var in jaxprs.variables(eqn.invars)}
    return {var for var in made & read if readers[var] == 1}


def running_sums(scan: core.JaxprEqn) -> list[core.JaxprEqn]:
    """The equations of a scan's body that add to a gradient in the carry, which XLA does in
    place."""
    loop = TracedScan.of(scan)
    body, _ = jaxprs.opened(loop.body)
    pairs = zip(body.outvars, loop.split(body.invars).carry, strict=False)
    before = {new: old for new, old in pairs if isinstance(new, core.Var)}
    readers = _readers(body)
    sums = filter(kinds.is_sum_of_cotangents, body.eqns)
    return [
        eqn
        for eqn in sums
        if (old := before.get(eqn.outvars[0])) in jaxprs.variables(eqn.invars) and readers[old] == 1
    ]


def peak(
    jaxpr: core.Jaxpr, left_out: Collection[core.Var] = (), owned: Collection[core.Var] = ()
) -> int:
    """The most bytes that are live at once in a jaxpr, with its outputs.

    Its inputs are the caller's, and count only if they are `owned`.
    """
    fused = _fused(jaxpr)
    last_read = dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(jaxpr.eqns))
    for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
        # A fused equation reads its operands only when its own reader runs.
        runs_at = max([i, *(last_read[var] for var in eqn.outvars if var in fused)])
        for var in jaxprs.variables(eqn.invars):
            last_read[var] = max(last_read.get(var, 0), runs_at)

    ending: dict[int, list[core.Var]] = defaultdict(list)
    for var in owned:
        ending[last_read.get(var, 0)].append(var)
    held = most = _buffers(owned)
    for i, eqn in enumerate(jaxpr.eqns):
        made = [var for var in eqn.outvars if var not in left_out and var not in fused]
        most = max(most, held + _while_it_runs(eqn, _buffers(made), ending[i], left_out))
        for var in made:
            ending[last_read.get(var, i)].append(var)
        held += _buffers(made) - _buffers(ending.pop(i))
    return most


def _while_it_runs(
    eqn: core.JaxprEqn, outputs: int, dying: list[core.Var], left_out: Collection[core.Var]
) -> int:
    if kinds.is_scan(eqn):
        loop = TracedScan.of(eqn)
        body, _ = jaxprs.opened(loop.body)
        in_place = {total.outvars[0] for total in running_sums(eqn)}
        inside = peak(body, {*left_out, *in_place}, owned=loop.split(body.invars).xs)
        return outputs + inside - _reused(loop.split(eqn.invars).carry, dying)
    inside = max((peak(inner, left_out) for inner in jaxprs.inner_jaxprs(eqn)), default=0)
    if kinds.is_while(eqn):
        return outputs + inside - _reused(eqn.invars[len(eqn.invars) - len(eqn.outvars) :], dying)
    if kinds.draws_random_bits(eqn):
        return GENERATOR_COPIES * outputs + GENERATOR_COUNTERS * ALIGNMENT
    return max(outputs, inside)  # A call's outputs are among the values inside it.


def _reused(first_carry: Iterable[core.Var | core.Literal], dying: list[core.Var]) -> int:
    """The bytes of a loop's first carry that the loop can work in, since nothing else needs
    them."""
    return _buffers(set(jaxprs.variables(first_carry)).intersection(dying))
