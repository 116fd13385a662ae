"""The most bytes that a jaxpr's values take at once.

A value lives from the equation that makes it to the last that reads it. Of XLA's fusions, only the
surest is assumed: between two operations that work element by element, a result that has one
reader is never stored.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from jax.extend import core

from loopcost.loops import compat, jaxprs

ALIGNMENT = 64
_ELEMENTWISE = frozenset({
    "add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n", "integer_pow", "square",
    "tanh", "exp", "log", "logistic", "sin", "cos", "sqrt", "rsqrt", "convert_element_type",
    "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "slice", "split", "pad", "concatenate",
    "reshape", "squeeze", "broadcast_in_dim",
})  # fmt: skip


def size_of(values: Iterable[core.Var | core.Literal]) -> int:
    return sum(compat.device_bytes(value.aval) for value in values)


def _buffers(values: Iterable[core.Var]) -> int:
    return sum(math.ceil(size_of([value]) / ALIGNMENT) * ALIGNMENT for value in values)


def _is_elementwise(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "jit":  # As `jnp.where` and `jnp.roll` are.
        inner, _ = compat.opened(eqn.params["jaxpr"])
        return (
            len(inner.outvars) == 1
            and len(inner.eqns) < 8
            and all(map(_is_elementwise, inner.eqns))
        )
    return eqn.primitive.name in _ELEMENTWISE


def _readers(jaxpr: core.Jaxpr) -> Counter[core.Var]:
    readers = Counter(var for eqn in jaxpr.eqns for var in jaxprs.variables(eqn.invars))
    readers.update(jaxprs.variables(jaxpr.outvars))
    return readers


def _fused(jaxpr: core.Jaxpr) -> set[core.Var]:
    readers = _readers(jaxpr)
    elementwise = list(filter(_is_elementwise, jaxpr.eqns))
    made = {var for eqn in elementwise for var in eqn.outvars}
    read = {var for eqn in elementwise for var in jaxprs.variables(eqn.invars)}
    return {var for var in made & read if readers[var] == 1}


def running_sums(scan: core.JaxprEqn) -> list[core.JaxprEqn]:
    """The equations of its body that add to a gradient in the carry, which XLA does in place."""
    body, _ = compat.opened(scan.params["jaxpr"])
    consts, carries = compat.scan_arity(scan)
    pairs = zip(body.outvars[:carries], body.invars[consts:], strict=False)
    before = {new: old for new, old in pairs if isinstance(new, core.Var)}
    readers = _readers(body)
    sums = (eqn for eqn in body.eqns if eqn.primitive.name == "add_any")
    return [
        eqn
        for eqn in sums
        if (old := before.get(eqn.outvars[0])) in jaxprs.variables(eqn.invars) and readers[old] == 1
    ]


def peak(
    jaxpr: core.Jaxpr, left_out: Collection[core.Var] = (), owned: Collection[core.Var] = ()
) -> int:
    """With its outputs. Its inputs are the caller's, and do not count unless they are `owned`."""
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
    if eqn.primitive.name == "scan":
        consts, carries = compat.scan_arity(eqn)
        body, _ = compat.opened(eqn.params["jaxpr"])
        in_place = {total.outvars[0] for total in running_sums(eqn)}
        inside = peak(body, {*left_out, *in_place}, owned=body.invars[consts + carries :])
        return outputs + inside - _reused(eqn.invars[consts : consts + carries], dying)
    inside = max((peak(inner, left_out) for inner in core.jaxprs_in_params(eqn.params)), default=0)
    if eqn.primitive.name == "while":
        return outputs + inside - _reused(eqn.invars[len(eqn.invars) - len(eqn.outvars) :], dying)
    if eqn.primitive.name in ("random_bits", "random_split", "random_fold_in"):
        return 4 * outputs + 16 * ALIGNMENT  # On a CPU, each is a loop with a state of its own.
    return max(outputs, inside)  # A call's outputs are among the values inside it.


def _reused(first_carry: Iterable[core.Var | core.Literal], dying: list[core.Var]) -> int:
    """A loop works in the buffers of its first carry, if nothing else needs them."""
    return _buffers(set(jaxprs.variables(first_carry)).intersection(dying))
