"""What a function becomes when JAX lowers it: StableHLO's operations, with CHLO's written out.

Those have a specification, and change little, where each version of JAX brings new primitives.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from enum import Enum

import jax
from jax.extend import core
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from loopcost._jax import avals, jaxprs
from loopcost._jax.leaves import Leaves
from loopcost._jax.on_bits import traced_on_bits

_TO_PLAIN_ARITHMETIC = (
    "builtin.module(func.func(chlo-legalize-to-stablehlo, stablehlo-complex-math-expander))"
)
_OPERATIONS: dict[Hashable, frozenset[str] | None] = {}


def module_of(
    function: Callable[..., Leaves], types: Sequence[jax.core.AbstractValue], platform: str
) -> ir.Module:
    module = traced_on_bits(function, types).lower(lowering_platforms=(platform,)).compiler_ir()
    assert isinstance(module, ir.Module)
    stablehlo.register_stablehlo_passes()
    passmanager.PassManager.parse(_TO_PLAIN_ARITHMETIC, module.context).run(module.operation)
    return module


def operations_on_a_cpu(eqn: core.JaxprEqn) -> frozenset[str] | None:
    """The names of the operations that an equation becomes. None if it cannot be lowered alone.

    Lowering takes milliseconds. So one answer serves all equations that differ only in their sizes.
    """
    choices = [value for value in eqn.params.values() if isinstance(value, str | bool | Enum)]
    dtypes = [avals.dtype_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars)]
    key = eqn.primitive, tuple(choices), frozenset(dtypes)
    is_empty = any(0 in avals.shape_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    if is_empty or jaxprs.inner_jaxprs(eqn):  # What these become says nothing of the next one.
        return _operations(eqn)
    if key not in _OPERATIONS and (found := _operations(eqn)) is not None:
        _OPERATIONS[key] = found
    return _OPERATIONS.get(key)


def _operations(eqn: core.JaxprEqn) -> frozenset[str] | None:
    types = [atom.aval for atom in eqn.invars]
    try:
        with jaxprs.in_its_precision(eqn):
            module = module_of(lambda *args: jaxprs.bind(eqn, args), types, "cpu")
    except Exception:  # Whatever needs the program around it, as a ref or a symbolic size does.
        return None
    text = module.operation.get_asm(print_generic_op_form=True)
    return frozenset(re.findall(r'"\w+\.(\w+)"\(', str(text)))
