"""Which operations XLA records into CUDA graphs, as its `CommandBufferConversionPass` does.

A run of enough consecutive operations that a graph can hold is launched as one. A loop cannot be
held. A conditional can if all that is in its branches can, and an asynchronous operation if all
from its start to its end can.
"""

import math
import re
from itertools import groupby

import jax

from loopcost.codegen.hlo import COLLECTIVES, Module, Operation

FEWEST_IN_A_GRAPH = 5
"""XLA's `xla_gpu_graph_min_graph_size`."""
COUNTS_BRANCHES = jax.__version_info__ >= (0, 12)
"""Whether a branch's operations count towards a run's length."""

_FREE = frozenset({
    "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier",
    "add-dependency",
})  # fmt: skip
_NEVER_HELD = ("while", "fft", "cholesky", "triangular-solve", "infeed", "outfeed")
_LIBRARIES_HELD = ("__cublas$gemm", "__cublas$lt", "__cudnn$fmha", "__gpu$xla.gpu.", "mosaic")


def fewest_under(xla_flags: str) -> float:
    """The shortest run that becomes a graph under these flags. It is infinite if graphs are off."""
    flags = dict(re.findall(r"--(\w+)=(\S*)", re.sub("['\"]", "", xla_flags)))
    if flags.get("xla_gpu_enable_command_buffer") == "":
        return math.inf
    return int(flags.get("xla_gpu_graph_min_graph_size", FEWEST_IN_A_GRAPH))


def _thunks(module: Module, computation: str) -> list[Operation]:
    """The operations of a computation that XLA's runtime does something for, in order."""
    operations = module.computations[computation].values()
    return [
        op for op in operations if op.opcode not in _FREE and "AllocateBuffer" not in op.attributes
    ]


def _can_be_held(module: Module, op: Operation) -> bool:
    if op.opcode == "custom-call":
        return op.target.startswith(_LIBRARIES_HELD)
    inside = op.branches or (op.called if op.opcode in ("call", "async-start") else [])
    held_inside = (_can_be_held(module, inner) for c in inside for inner in _thunks(module, c))
    return not op.opcode.startswith((*_NEVER_HELD, *COLLECTIVES)) and all(held_inside)


def passes_over(module: Module, op: Operation) -> bool:
    """Whether XLA makes no graph inside a loop or a branch.

    It looks inside only those that a graph could not hold, even if it leaves this one out of any.
    """
    return _can_be_held(module, op)


def _length(module: Module, run: list[Operation]) -> int:
    branches = [branch for op in run for branch in op.branches] if COUNTS_BRANCHES else []
    return len(run) + sum(_length(module, _thunks(module, branch)) for branch in branches)


def runs(
    module: Module,
    computation: str,
    is_passed_over: bool = False,
    fewest: float = FEWEST_IN_A_GRAPH,
) -> list[tuple[bool, list[Operation]]]:
    """What the device executes, in consecutive runs, each with whether it is a graph."""
    thunks = _thunks(module, computation)
    is_held, place = (
        [_can_be_held(module, op) for op in thunks],
        {op.name: i for i, op in enumerate(thunks)},
    )
    spans = [(place[op.operands[0]], end) for end, op in enumerate(thunks) if _is_an_end(op)]
    # One that is left out may lie within the span of another, which is then left out too.
    for _ in spans:
        for start, end in spans:
            if not all(is_held[start : end + 1]):
                is_held[start] = is_held[end] = False

    found = []
    for can_be_held, group in groupby(thunks, lambda op: is_held[place[op.name]]):
        run = list(group)
        is_graph = can_be_held and _length(module, run) >= fewest
        is_graph &= not is_passed_over
        found.append((is_graph, [op for op in run if not _is_an_end(op)]))
    return found


def _is_an_end(op: Operation) -> bool:
    return op.opcode.endswith("-done")
