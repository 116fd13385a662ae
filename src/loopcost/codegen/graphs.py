"""Which operations XLA records into CUDA graphs, as its `CommandBufferConversionPass` does.

A run of enough consecutive operations that a graph can hold is launched as one. A conditional can
be held if all that is in its branches can, and an asynchronous operation if all from its start to
its end can. A loop is held only under a flag.
"""

import math
import re
from itertools import groupby
from typing import NamedTuple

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
_NEVER_HELD = ("fft", "cholesky", "triangular-solve", "infeed", "outfeed", *COLLECTIVES)
_LIBRARIES_HELD = (
    "__cublas$gemm", "__cublas$lt", "__cudnn$fmha", "__gpu$", "mosaic", "cu_lgamma_ffi",
    "cu_digamma_ffi",
)  # fmt: skip


class Rules(NamedTuple):
    fewest: float = FEWEST_IN_A_GRAPH
    """The shortest run that becomes a graph. It is infinite if graphs are off."""
    holds_loops: bool = False

    @classmethod
    def under(cls, xla_flags: str) -> "Rules":
        flags = dict(re.findall(r"--(\w+)=(\S*)", re.sub("['\"]", "", xla_flags)))
        if (kinds := flags.get("xla_gpu_enable_command_buffer")) == "":
            return cls(math.inf)
        holds_loops = bool({"WHILE", "+WHILE"} & set((kinds or "").upper().split(",")))
        return cls(int(flags.get("xla_gpu_graph_min_graph_size", FEWEST_IN_A_GRAPH)), holds_loops)


BY_DEFAULT = Rules()


def _thunks(module: Module, computation: str) -> list[Operation]:
    """The operations of a computation that XLA's runtime does something for, in order."""
    operations = module.computations[computation].values()
    return [
        op for op in operations if op.opcode not in _FREE and "AllocateBuffer" not in op.attributes
    ]


def _can_be_held(module: Module, op: Operation, rules: Rules) -> bool:
    if op.opcode == "custom-call":
        return op.target.startswith(_LIBRARIES_HELD)
    if op.opcode.startswith(_NEVER_HELD) or (op.opcode == "while" and not rules.holds_loops):
        return False
    inside = op.inside if op.opcode in ("while", "conditional", "call", "async-start") else []
    return all(_can_be_held(module, inner, rules) for c in inside for inner in _thunks(module, c))


def passes_over(module: Module, op: Operation, rules: Rules = BY_DEFAULT) -> bool:
    """Whether XLA makes no graph inside a loop or a branch.

    It looks inside only those that a graph could not hold, even if it leaves this one out of any.
    """
    return _can_be_held(module, op, rules)


def _length(module: Module, run: list[Operation]) -> int:
    controls = [op for op in run if op.opcode in ("while", "conditional") and COUNTS_BRANCHES]
    return len(run) + sum(_length(module, _thunks(module, c)) for op in controls for c in op.inside)


def runs(
    module: Module,
    computation: str,
    is_passed_over: bool = False,
    rules: Rules = BY_DEFAULT,
) -> list[tuple[bool, list[Operation]]]:
    """What the device executes, in consecutive runs, each with whether it is a graph."""
    thunks = _thunks(module, computation)
    is_held, place = (
        [_can_be_held(module, op, rules) for op in thunks],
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
        is_graph = can_be_held and _length(module, run) >= rules.fewest
        is_graph &= not is_passed_over
        found.append((is_graph, [op for op in run if not _is_an_end(op)]))
    return found


def _is_an_end(op: Operation) -> bool:
    return op.opcode.endswith("-done")
