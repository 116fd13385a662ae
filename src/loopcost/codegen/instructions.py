"""The machine instructions that one operation of HLO takes for each element.

A logarithm is no single instruction, but a polynomial. The table gives what a thread executes on
its usual path, read from kernels of one operation that were compiled for the H100 with JAX 0.12.1.
`tests/codegen/test_instructions.py` reads them again.
"""

from collections import Counter
from typing import NamedTuple

from loopcost.codegen.hlo import Computation, Operation


class Routine(NamedTuple):
    in_32_bits: int
    in_64_bits: int
    doubles: int
    """How many of the instructions for 64 bits are float64 arithmetic, which has a slower unit."""


ROUTINES = {
    "divide": Routine(8, 18, 8),
    "remainder": Routine(37, 13, 3),
    "sqrt": Routine(4, 18, 8),
    "rsqrt": Routine(4, 14, 5),
    "cbrt": Routine(16, 42, 11),
    "exponential": Routine(10, 58, 18),
    "exp2": Routine(10, 58, 18),
    "exponential-minus-one": Routine(24, 63, 19),
    "log": Routine(26, 76, 29),
    "log-plus-one": Routine(29, 52, 22),
    "logistic": Routine(21, 83, 29),
    "tanh": Routine(24, 63, 21),
    "erf": Routine(27, 123, 42),
    "sine": Routine(22, 50, 17),
    "cosine": Routine(22, 50, 17),
    "tan": Routine(20, 82, 32),
    "atan2": Routine(40, 109, 38),
    "power": Routine(29, 244, 97),
}
INTEGER_DIVISION = 31

_OF_THE_FLOAT_UNIT = frozenset({
    "add", "subtract", "multiply", "fma", "maximum", "minimum", "compare", "clamp", "floor", "ceil",
    "round-nearest-afz", "round-nearest-even",
})  # fmt: skip
_OF_ANY_UNIT = frozenset({
    "select", "convert", "and", "or", "xor", "not", "shift-left", "shift-right-logical",
    "shift-right-arithmetic", "is-finite", "sign", "popcnt", "count-leading-zeros",
})  # fmt: skip
"""Operations that any unit can do. Negating and `abs` only mark an operand of the next
instruction."""
_JOINS = {"multiply": ("add", "subtract"), "shift-left": ("or",), "shift-right-logical": ("or",)}


def joined_to_their_users(ops: Computation) -> set[str]:
    """The operations of a fusion that the assembler joins to the one that uses them.

    A product and a sum become one multiply-add. Two shifts and an `or`, which is how a generator of
    random bits rotates a word, become one funnel shift.
    """
    uses = Counter(name for op in ops.values() for name in op.operands)
    joined = set()
    for op in ops.values():
        used_once = (ops[name] for name in op.operands if name in ops and uses[name] == 1)
        fitting = [other.name for other in used_once if op.opcode in _JOINS.get(other.opcode, ())]
        joined |= set(fitting if op.opcode == "or" else fitting[:1])
    return joined


def for_each_element(opcode: str, element_type: str) -> Counter[str]:
    """The instructions that are "issued", and how many of those are "float" or "double"."""
    is_float, is_double = element_type[0] in "fbc", element_type in ("f64", "c128")
    if opcode in _OF_ANY_UNIT or (opcode in _OF_THE_FLOAT_UNIT and not is_float):
        return Counter(issued=2 if element_type.endswith("64") else 1)
    if opcode in ROUTINES and not is_float:
        return Counter(issued=INTEGER_DIVISION)
    if opcode not in ROUTINES and opcode not in _OF_THE_FLOAT_UNIT:
        return Counter()
    routine = ROUTINES.get(opcode, Routine(1, 1, 1))
    # A complex product is four real ones, and anything else is taken to be done to both parts.
    parts = (4 if opcode == "multiply" else 2) if element_type[0] == "c" else 1
    if is_double:
        return Counter(issued=parts * routine.in_64_bits, double=parts * routine.doubles)
    return Counter(issued=parts * routine.in_32_bits, float=parts * routine.in_32_bits)


def of_operation(op: Operation, around: Computation, elements: float) -> Counter[str]:
    """What an operation on elements executes for so many of them. Moving data counts nothing."""
    # A comparison works in its operands' type, and not in its result's.
    typed = around[op.operands[0]] if op.opcode == "compare" else op
    each = for_each_element(op.opcode, typed.arrays[0][0]) if typed.arrays else Counter()
    return Counter({unit: round(count * elements) for unit, count in each.items()})
