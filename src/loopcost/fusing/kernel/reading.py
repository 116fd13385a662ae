"""Reading a step from the StableHLO that JAX lowers it to for a GPU.

Whatever is not known here, be it a type or one attribute, declines the loop.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.typing import DTypeLike

from loopcost._jax import lowered, sources
from loopcost._jax.leaves import Leaves
from loopcost.fusing.kernel.program import DeclinedError, Op, Region, Shape, Var

ANY_INSTANCE = "any_instance"
"""A call of our own in a batched while loop: whether any instance of this thread's goes on."""

_DTYPES: dict[str, DTypeLike] = {
    "i1": jnp.bool, "bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32,
    "f64": jnp.float64, "complex<f32>": jnp.complex64, "complex<f64>": jnp.complex128,
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_CHANGE_NO_VALUE = ("optimization_barrier", "sharding_constraint", "reshard", "Sharding")
_HINTS = frozenset({
    "indices_are_sorted", "unique_indices", "precision_config", "mhlo.frontend_attributes",
    "sdy.sharding", "mhlo.sharding", "result_accuracy",
})  # fmt: skip
"""Attributes that say how exact XLA need be, or where a value lies. A kernel is always exact."""
_INTEGERS = frozenset({
    "broadcast_dimensions", "permutation", "dimensions", "dimension", "iota_dimension",
    "start_indices", "limit_indices", "strides", "slice_sizes", "edge_padding_low",
    "edge_padding_high", "interior_padding", "window_dimensions", "window_strides",
    "base_dilations", "window_dilations", "exponent_bits", "mantissa_bits",
})  # fmt: skip
_WORDS = ("comparison_direction", "compare_type")
_DIMENSION_NUMBERS = {
    "dot_dimension_numbers": stablehlo.DotDimensionNumbers,
    "dimension_numbers": stablehlo.GatherDimensionNumbers,
    "scatter_dimension_numbers": stablehlo.ScatterDimensionNumbers,
}


def read(step: Callable[..., Leaves], types: Sequence[jax.core.AbstractValue]) -> Region:
    module = lowered.module_of(step, types, "cuda")
    functions = ir.SymbolTable(module.operation)
    region = _Reader(functions, ()).region(functions["main"].regions[0])
    if len(region.arguments) != len(types):
        raise DeclinedError("JAX passes its step's constants as arguments")
    return region


class _Reader:
    """Reads one call of one function. The functions that it calls are read in their place."""

    def __init__(self, functions: ir.SymbolTable, callers: tuple[ir.Location, ...]) -> None:
        self.functions, self.callers = functions, callers
        self.vars: dict[ir.Value, Var] = {}

    def region(self, region: ir.Region, given: Sequence[Var | None] | None = None) -> Region:
        """Where `given` has a value, that stands for the argument, which the region then lacks."""
        (block,) = region.blocks
        arguments = []
        for value, var in zip(block.arguments, given or [None] * len(block.arguments), strict=True):
            self.vars[value] = var or _var(value)
            arguments += [] if var else [self.vars[value]]
        *operations, end = (view.operation for view in block.operations)
        ops: list[Op] = []
        for operation in operations:
            line = partial(_line, operation.location, *self.callers)
            try:
                results = self._results(operation, ops, line)
            except DeclinedError as declined:
                raise DeclinedError(declined.reason, declined.line or line()) from None
            self.vars.update(zip(operation.results, results, strict=True))
        return Region(arguments, ops, self._operands(end))

    def _operands(self, operation: ir.Operation) -> list[Var]:
        """Each use of a constant is a value of its own, so that it links no two users' axes."""
        found = (self.vars[value] for value in operation.operands)
        return [v if v.constant is None else Var(v.shape, v.dtype, v.constant) for v in found]

    def _results(
        self, operation: ir.Operation, ops: list[Op], line: Callable[[], str]
    ) -> Sequence[Var]:
        """The values that an operation gives. What computes them is added to `ops`."""
        name, operands = _name(operation), self._operands(operation)
        if name in _CHANGE_NO_VALUE:
            return operands
        if name == "call":
            function = self.functions[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
            reader = _Reader(self.functions, (operation.location, *self.callers))
            called = reader.region(function.regions[0], operands)
            ops += called.ops
            return called.results
        results = [_var(value) for value in operation.results]
        if name == "constant":
            return [Var(results[0].shape, results[0].dtype, _elements(operation, results[0]))]
        if name == "get_dimension_size":
            size = operands[0].shape[ir.IntegerAttr(operation.attributes["dimension"]).value]
            return [Var((), results[0].dtype, np.array(size, results[0].dtype))]
        if name == "while":
            return self._while(operation, operands, results, ops, line)
        is_a_custom_call = operation.name == "stablehlo.custom_call"
        if is_a_custom_call and name != ANY_INSTANCE:
            raise DeclinedError(f"it calls a library, {name}")
        numbers, words = ({}, {}) if is_a_custom_call else _attributes(operation)
        regions = [self.region(region) for region in operation.regions]
        ops.append(Op(name, operands, results, numbers, words, regions, line))
        return results

    def _while(
        self,
        operation: ir.Operation,
        operands: list[Var],
        results: list[Var],
        ops: list[Op],
        line: Callable[[], str],
    ) -> list[Var]:
        """JAX passes a loop's constants as carries that never change. Here they are no carries."""
        block = operation.regions[1].blocks[0]
        returned = block.operations[len(block.operations) - 1].operands
        triples = zip(operands, block.arguments, returned, strict=True)
        fixed = [operand if old == new else None for operand, old, new in triples]

        def changing(values: Sequence[Var]) -> list[Var]:
            return [value for value, same in zip(values, fixed, strict=True) if not same]

        cond, body = (self.region(region, fixed) for region in operation.regions)
        regions = cond, body._replace(results=changing(body.results))
        ops.append(Op("while", changing(operands), changing(results), regions=regions, line=line))
        return [same or result for same, result in zip(fixed, results, strict=True)]


def _name(operation: ir.Operation) -> str:
    if operation.name == "stablehlo.custom_call":
        return str(ir.StringAttr(operation.attributes["call_target_name"]).value)
    return str(operation.name.partition(".")[2])


def _var(value: ir.Value) -> Var:
    tensor = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", str(value.type))
    if not tensor or tensor[2] not in _DTYPES:
        raise DeclinedError(f"it has a value of type {tensor[2] if tensor else value.type}")
    return Var(tuple(map(int, tensor[1].split("x")[:-1])), np.dtype(_DTYPES[tensor[2]]))


def _attributes(operation: ir.Operation) -> tuple[dict[str, Shape], dict[str, str]]:
    numbers: dict[str, Shape] = {}
    words: dict[str, str] = {}
    for name in set(operation.attributes) - _HINTS:
        attribute = operation.attributes[name]
        if name in _INTEGERS and isinstance(attribute, ir.IntegerAttr):
            numbers[name] = (attribute.value,)
        elif name in _INTEGERS:
            numbers[name] = tuple(ir.DenseI64ArrayAttr(attribute))
        elif name == "padding":
            numbers[name] = tuple(np.array(attribute)[:, 0].tolist())  # What is added in front.
        elif name in _WORDS:
            words[name] = re.findall(r"[A-Z]+", str(attribute))[-1]
        elif kind := _DIMENSION_NUMBERS.get(name):
            fields = (field for field, value in vars(kind).items() if isinstance(value, property))
            found = {field: getattr(kind(attribute), field) for field in fields}
            numbers |= {field: tuple(np.ravel(axes).tolist()) for field, axes in found.items()}
        else:
            raise DeclinedError(f"its {_name(operation)} has the attribute {name}")
    return numbers, words


def _elements(constant: ir.Operation, like: Var) -> np.ndarray:
    """They are read from the text, since MLIR's Python side gives no bfloat16 and no complex."""
    printed = constant.get_asm(use_local_scope=True, assume_verified=True)
    text = re.search(r"dense<(.*?)> :", str(printed))
    if not text:
        raise DeclinedError("it has a constant whose elements cannot be read")
    if text[1].startswith('"0x'):
        elements = np.frombuffer(bytes.fromhex(text[1][3:-1]), like.dtype)
    else:
        part = np.zeros((), like.dtype).real.dtype
        numbers = [_number(word, part) for word in re.findall(r"[^\s,()\[\]]+", text[1])]
        elements = np.array(numbers, part).view(like.dtype)
    return elements.reshape(() if elements.size == 1 else like.shape)


def _number(word: str, dtype: np.dtype) -> np.ndarray:
    if word.startswith("0x"):  # The bits of a float that has no short decimal, such as infinity.
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "b":
        return np.array(word == "true")
    return np.array(int(word) if dtype.kind in "iu" else float(word), dtype)


def _line(*locations: ir.Location) -> str:
    """The innermost line that is not JAX's or ours."""
    frames = re.findall(r'"([^"]*)"\("([^"]*)":(\d+)', " ".join(map(str, locations)))
    found = (sources.Frame(function, file, int(line)) for function, file, line in frames)
    return str(next((frame for frame in found if not sources.is_jaxs_or_ours(frame.file)), ""))
