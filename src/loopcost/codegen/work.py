"""The bytes and the arithmetic of one kernel.

A kernel reads each input once and writes each output once, except that a slice, a gather or an
update in place costs only its own size. Caches are ignored.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from loopcost.codegen import instructions, libraries
from loopcost.codegen.hlo import COLLECTIVES, Computation, Module, Operation, numbers
from loopcost.fusing.kernel import launch

_ARITHMETIC = frozenset({
    "add", "subtract", "multiply", "divide", "negate", "maximum", "minimum", "power", "sqrt",
    "rsqrt", "exponential", "exponential-minus-one", "log", "log-plus-one", "tanh", "logistic",
    "sine", "cosine", "tan", "erf", "atan2", "abs", "exp2", "fma",
})  # fmt: skip
_OPAQUE = ("custom-call", "cholesky", "triangular-solve")
_READS_PART = ("dynamic-slice", "slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
"""The operations that write in place, and which operand is the update."""


@dataclass
class Work:
    bytes_moved: int
    products: Counter[str] = field(default_factory=Counter)
    """The operations of matrix products and of factorisations, by their element type."""
    other_flops: int = 0
    """The other arithmetic, counted as FLOPs usually are: one for each operation, even for a
    logarithm."""
    instructions: Counter[str] = field(default_factory=Counter)
    """What all but the products really execute, by unit, as `instructions.py` counts it."""
    uncounted: set[str] = field(default_factory=set)
    is_a_copy: bool = False
    is_a_solver: bool = False
    """Whether it is a factorisation or a solve, which its library launches as several kernels."""

    @property
    def flops(self) -> int:
        return self.products.total() + self.other_flops

    @classmethod
    def of(cls, op: Operation, around: Computation, module: Module) -> "Work":
        work = cls(_bytes(op, around, module))
        parts = list(_unfused(op, around, module))
        opcodes = {inner.opcode for inner, *_ in parts}
        work.is_a_copy = opcodes - {"parameter", "tuple", "bitcast"} == {"copy"}
        joined = instructions.joined_to_their_users({inner.name: inner for inner, *_ in parts})
        for inner, its_around, share in parts:
            if product := _product(inner, its_around) or libraries.flops(inner, its_around):
                work.products[product[0]] += product[1]
                work.is_a_solver = inner.target.startswith(libraries.SOLVERS)
            elif libraries.is_a_sort(inner):
                passes, issued = libraries.sorting(inner, its_around)
                work.bytes_moved *= passes
                work.instructions["issued"] += issued
            elif inner.opcode.startswith(COLLECTIVES):  # What crosses between cards has no price.
                work.uncounted.add(inner.opcode.removesuffix("-start"))
            elif inner.opcode in _OPAQUE and not launch.timing_in(inner.attributes):
                work.uncounted.add(inner.target or inner.opcode)
            else:
                for step, steps_around, times in _on_elements(inner, its_around, module):
                    work.other_flops += round(share * times) * _is_a_flop(step)
                    if step.name not in joined:
                        work.instructions += instructions.of_operation(
                            step, steps_around, share * times
                        )
        return work


def _unfused(
    op: Operation, around: Computation, module: Module, share: float = 1
) -> Iterator[tuple[Operation, Computation, float]]:
    if op.opcode != "fusion":
        yield op, around, share
        return
    inner = module.computations[op.calls("calls")[0]]
    for name, needed in _shares(inner).items():
        yield from _unfused(inner[name], inner, module, share * needed)


def _shares(ops: Computation) -> dict[str, float]:
    """How much of each value a fusion needs: under a slice, only what the slice takes."""
    shares = dict.fromkeys(ops, 0.0) | {next(reversed(ops)): 1.0}
    for op in reversed(ops.values()):
        for place, operand in enumerate(ops[name] for name in op.operands):
            needed = 1.0
            if place == 0 and op.opcode in _UPDATES:
                needed = operand.opcode not in ("parameter", "bitcast")
            elif place == 0 and op.opcode in _READS_PART:
                needed = shares[op.name] * op.elements / max(operand.elements, 1)
            elif operand.elements == op.elements and op.opcode not in ("dot", *_UPDATES):
                needed = shares[op.name]
            shares[operand.name] = min(shares[operand.name] + needed, 1)
    return shares


def _bytes(op: Operation, around: Computation, module: Module) -> int:
    if op.opcode == "fusion":
        ops = module.computations[op.calls("calls")[0]]
        inputs = {name: s for name, s in _shares(ops).items() if ops[name].opcode == "parameter"}
        read = sum(ops[name].size * share for name, share in inputs.items())
        return round(read) + _written(ops[next(reversed(ops))], ops)
    if op.opcode.endswith("-start"):  # Its shape has its operands in it.
        return op.size
    workspace = sum(op.sizes[1:]) if _product(op, around) else 0
    return op.size - workspace + sum(around[name].size for name in op.operands)


def _written(op: Operation, ops: Computation) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(ops[name], ops) for name in op.operands)
    return ops[op.operands[_UPDATES[op.opcode]]].size if op.opcode in _UPDATES else op.size


def _product(op: Operation, around: Computation) -> tuple[str, int] | None:
    """The kind and the operations of a matrix product or a convolution, XLA's or a library's."""
    if op.opcode not in ("dot", "convolution", "custom-call"):
        return None
    operands = [around[name] for name in op.operands]
    summed = op.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[\]}]')
    if labels := op.find(r"dim_labels=\w+_(\w+)->"):
        # A backward convolution does the work of its forward one, whose arrays it has.
        output, weights = op, operands[1]
        if "BackwardInput" in op.attributes:
            output = operands[0]
        elif "BackwardFilter" in op.attributes:
            output, weights = operands[1], op
        terms = output.elements * weights.elements // weights.arrays[0][1][labels.index("o")]
    elif op.opcode == "dot" or "lhs_contracting_dimensions" in op.attributes:
        terms = op.elements * math.prod(operands[0].arrays[0][1][i] for i in numbers(summed))
    else:
        return None
    kind = operands[0].arrays[0][0]
    exact = kind == "f32" and op.find(r'(?i)operand_precision(?:=\{|":\[")(highest)')
    operations = terms * (8 if kind.startswith("c") else 2)
    return "exact f32" if exact else kind.replace("c128", "f64"), operations


def _on_elements(
    op: Operation, around: Computation, module: Module
) -> list[tuple[Operation, Computation, int]]:
    """The operations on elements that `op` stands for, and how many times each is done.

    A reduction stands for the operations of the function that it combines its elements with.
    """
    if op.opcode == "reduce":
        times = around[op.operands[0]].elements
    elif op.opcode == "reduce-window":
        times = op.elements * math.prod(numbers(op.find(r"size=([\dx]+)")))
    elif op.opcode == "scatter":
        times = around[op.operands[-1]].elements
    else:
        return [(op, around, op.elements)]
    combining = module.computations[op.calls("to_apply")[0]]
    return [(step, combining, times) for step in combining.values()]


def _is_a_flop(op: Operation) -> bool:
    return op.opcode in _ARITHMETIC and op.arrays[0][0][0] in "fbc"
