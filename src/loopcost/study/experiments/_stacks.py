"""What the layered transformer's HLO does with stacks of stacks.

The gradient of the inner scan saves an array of shape (layers, batch, ...) for each residual. The
outer scan saves those in turn, as (n, layers, batch, ...).
"""

import math
import re

from loopcost.codegen import graphs
from loopcost.codegen.hlo import Module, Operation
from loopcost.codegen.work import Work
from loopcost.workloads.shapes import Shape

_STEPS_SHOWN = ("dynamic-update-slice", "dynamic-slice", "concatenate", "slice")
_LAYOUT = re.compile(r"\{.*?\}")


def _is_a_stack_of_stacks(op: Operation, shape: Shape) -> bool:
    """Whether an array stacks a residual over both loops.

    Unrolled, its first axis is split into trips and the steps of a trip.
    """
    inner = [shape.layers, shape.batch]
    return any(inner in (dims[1:3], dims[2:4]) and dims[0] <= shape.n for _, dims in op.arrays)


def _bytes_restacked(module: Module, name: str, shape: Shape) -> int:
    """The bytes moved by the kernels that fill, write, join or read such a stack, over all their
    trips."""
    around, total = module.computations[name], 0
    for op in (op for _, run in graphs.runs(module, name) for op in run):
        if op.opcode == "while":
            trips = op.known_trips or 0
            total += trips * _bytes_restacked(module, op.calls("body")[0], shape)
        elif op.opcode != "conditional":
            touched = (op, *(around[operand] for operand in op.operands))
            if any(_is_a_stack_of_stacks(array, shape) for array in touched):
                total += Work.of(op, around, module).bytes_moved
    return total


def _excerpt(module: Module, shape: Shape) -> str:
    """What is done to the stack of the largest residual, with each operand shown as its type."""
    residual_bytes = {}
    for around in module.computations.values():
        for op in around.values():
            if op.opcode in _STEPS_SHOWN and _is_a_stack_of_stacks(op, shape):
                arrays = [around[name] for name in op.operands if around[name].arrays[0][1]]
                line = f"{op.shape} {op.opcode}({', '.join(array.shape for array in arrays)})"
                dims = op.arrays[0][1]
                steps = math.prod(dims[: dims.index(shape.layers)])
                residual_bytes[_LAYOUT.sub("", line)] = op.size // steps
    largest = max(residual_bytes.values(), default=0)
    return "\n".join(line for line, size in residual_bytes.items() if size == largest)


def facts(hlo: str, shape: Shape) -> dict[str, object]:
    module = Module(hlo)
    restacked = _bytes_restacked(module, module.entry, shape)
    return {"bytes_restacked": restacked, "excerpt": _excerpt(module, shape)}
