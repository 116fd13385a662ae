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


def _fused(jaxpr: core.Jaxpr) -> set[core.Var]:
    readers = Counter(var for eqn in jaxpr.eqns for var in jaxprs.variables(eqn.invars))
    readers.update(jaxprs.variables(jaxpr.outvars))
    elementwise = list(filter(_is_elementwise, jaxpr.eqns))
    made = {var for eqn in elementwise for var in eqn.outvars}
    read = {var for eqn in elementwise for var in jaxprs.variables(eqn.invars)}
    return {var for var in made & read if readers[var] == 1}


def peak(jaxpr: core.Jaxpr, left_out: Collection[core.Var] = ()) -> int:
    """With its outputs, and without its inputs, which are the caller's."""
    fused = _fused(jaxpr)
    last_read = dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(jaxpr.eqns))
    for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
        # A fused equation reads its operands only when its own reader runs.
        runs_at = max([i, *(last_read[var] for var in eqn.outvars if var in fused)])
        for var in jaxprs.variables(eqn.invars):
            last_read[var] = max(last_read.get(var, 0), runs_at)

    ending: dict[int, list[core.Var]] = defaultdict(list)
    held = most = 0
    for i, eqn in enumerate(jaxpr.eqns):
        made = [var for var in eqn.outvars if var not in left_out and var not in fused]
        most = max(most, held + _while_it_runs(eqn, _buffers(made), ending[i]))
        for var in made:
            ending[last_read.get(var, i)].append(var)
        held += _buffers(made) - _buffers(ending.pop(i))
    return most


def _while_it_runs(eqn: core.JaxprEqn, outputs: int, dying: list[core.Var]) -> int:
    inside = max((peak(inner) for inner in core.jaxprs_in_params(eqn.params)), default=0)
    if eqn.primitive.name == "scan":
        consts, carries = compat.scan_arity(eqn)
        first_carry = jaxprs.variables(eqn.invars[consts : consts + carries])
        slices_of_xs = compat.opened(eqn.params["jaxpr"])[0].invars[consts + carries :]
        inside += _buffers(slices_of_xs)
    elif eqn.primitive.name == "while":
        first_carry = jaxprs.variables(eqn.invars[len(eqn.invars) - len(eqn.outvars) :])
    elif eqn.primitive.name in ("random_bits", "random_split", "random_fold_in"):
        return 4 * outputs + 16 * ALIGNMENT  # On a CPU, each is a loop with a state of its own.
    else:
        return max(outputs, inside)  # A call's outputs are among the values inside it.
    # A loop works in the buffers of its first carry, if nothing else needs them.
    return outputs + inside - _buffers(set(first_carry).intersection(dying))
