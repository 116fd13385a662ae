"""Which operations XLA records into CUDA graphs, as its `CommandBufferConversionPass` does.

A run of enough consecutive operations that a graph can hold is launched as one. A loop cannot be
held, nor a plain copy of the row that a loop has reached. A conditional can, if all that is in its
branches can.
"""

from itertools import groupby

from loopcost.codegen.constants import FEWEST_IN_A_GRAPH
from loopcost.codegen.hlo import Module, Operation

_FREE = frozenset({
    "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier",
    "add-dependency",
})  # fmt: skip
_NEVER_HELD = ("while", "fft", "cholesky", "triangular-solve", "infeed", "outfeed")
_LIBRARIES_HELD = ("__cublas$gemm", "__cublas$lt", "__cudnn$fmha", "__gpu$xla.gpu.triton", "mosaic")


def executed(module: Module, computation: str) -> list[Operation]:
    """Those of its operations that the device does something for, in order."""
    return [
        op
        for op in module.computations[computation].values()
        if op.opcode not in _FREE
        if not op.opcode.endswith("-done") and "AllocateBuffer" not in op.attributes
    ]


def _copies_a_loops_row(module: Module, fusion: Operation) -> bool:
    """XLA makes it a copy whose address the host works out at each trip."""
    on_arrays = [op for op in executed(module, fusion.called[0]) if op.arrays and op.arrays[0][1]]
    return len(on_arrays) == 1 and '"loop_index"' in on_arrays[0].attributes


def _can_be_held(module: Module, op: Operation) -> bool:
    if op.opcode == "fusion":
        return not _copies_a_loops_row(module, op)
    if op.opcode == "custom-call":
        return op.find(r'custom_call_target="(.*?)"').startswith(_LIBRARIES_HELD)
    inside = op.branches or (op.called if op.opcode in ("call", "async-start") else [])
    held_inside = (_can_be_held(module, inner) for c in inside for inner in executed(module, c))
    return op.opcode not in _NEVER_HELD and all(held_inside)


def runs(module: Module, computation: str) -> list[tuple[bool, list[Operation]]]:
    """Its operations in consecutive runs, each with whether it is a graph."""
    grouped = groupby(executed(module, computation), lambda op: _can_be_held(module, op))
    listed = ((can_be_held, list(run)) for can_be_held, run in grouped)
    return [(can_be_held and len(run) >= FEWEST_IN_A_GRAPH, run) for can_be_held, run in listed]
