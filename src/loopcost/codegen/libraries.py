"""The arithmetic of the calls that XLA leaves to a library, from their shapes.

The counts for the factorisations are the usual leading terms, as in LAPACK Working Note 41.
"""

import math

from loopcost.codegen.hlo import Computation, Operation, numbers

SOLVERS = ("cusolver_", "__cublas$triangularSolve")
KERNELS_OF_A_SOLVER = 2
"""A solver launches at least two kernels: one prepares its workspace, and another does the work."""
ONLY_MOVE_DATA = ("cu_lu_pivots_to_permutation",)
LONGEST_SORT_IN_A_BLOCK = 1 << 14
"""Longer rows are left to CUB's radix sort, which makes a pass for each byte of a key."""
INSTRUCTIONS_AN_EXCHANGE = 6
"""One exchange of a sort takes two loads, a comparison, a choice and two stores."""


def _real_flops(op: Operation, around: Computation) -> float | None:
    _, shape = next(iter(around[op.operands[0]].arrays), ("", []))
    if op.opcode == "fft":
        length = math.prod(numbers(op.find(r"fft_length=\{(.*?)\}")))
        return 5 / 4 * op.elements * math.log2(max(length, 2))  # It is complex, so counts 4 times.
    if len(shape) < 2:
        return None
    batch, long, short = math.prod(shape[:-2]), max(shape[-2:]), min(shape[-2:])
    lu = batch * (long * short**2 - short**3 / 3)
    return {
        "cusolver_potrf_ffi": lu / 2,
        "cusolver_getrf_ffi": lu,
        "cusolver_geqrf_ffi": 2 * lu,
        "cusolver_orgqr_ffi": 2 * lu,
        "__cublas$triangularSolve": op.elements * short,
    }.get(op.target)


def flops(op: Operation, around: Computation) -> tuple[str, int] | None:
    """The kind of arithmetic, as `Work.products` has it, and how much. None if it is not known."""
    if op.opcode not in ("custom-call", "fft") or not (op.operands and op.arrays):
        return None
    if op.target in ONLY_MOVE_DATA:
        return "exact f32", 0
    if (count := _real_flops(op, around)) is None:
        return None
    types = {op.arrays[0][0], around[op.operands[0]].arrays[0][0]}
    count *= 4 if types & {"c64", "c128"} else 1
    return "f64" if types & {"f64", "c128"} else "exact f32", round(count)


def is_a_sort(op: Operation) -> bool:
    return op.opcode == "sort" or "DeviceRadixSort" in op.target or "cub_sort" in op.target


def sorting(op: Operation, around: Computation) -> tuple[int, int]:
    """How often a sort reads and writes its arrays, and the instructions that it issues."""
    keys = around[op.operands[0]]
    length = keys.arrays[0][1][int(op.find(r"dimensions=\{(\d+)") or -1)]
    if length > LONGEST_SORT_IN_A_BLOCK:
        passes = keys.size // keys.elements
        return passes, passes * keys.elements * INSTRUCTIONS_AN_EXCHANGE
    # A bitonic network has this many rounds, each of which exchanges every pair.
    stages = math.ceil(math.log2(max(length, 1)))
    exchanges = stages * (stages + 1) // 2 * keys.elements // 2
    return 1, exchanges * len(op.operands) * INSTRUCTIONS_AN_EXCHANGE
