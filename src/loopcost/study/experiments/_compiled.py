"""Records of what `explain` finds."""

from collections.abc import Callable

import jax

from loopcost.codegen import sass
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.study.experiments import Job

LAUNCH_FACTS = ("launches", "launches_in_graphs", "graph_launches", "host_waits", "kernel_table")
"""Attributes of an `Explanation` that are stored. docs/interface.md describes each."""
WORK_FACTS = ("total_bytes", "flops", "bytes_moved", "bytes_copied")


def record(found: Explanation, **facts: object) -> Record:
    """A record of what was compiled. It holds no predicted time.

    That is worked out from its `kernel_table` whenever it is read, with the constants fitted then.
    """
    facts |= {name: getattr(found, name) for name in (*LAUNCH_FACTS, *WORK_FACTS)}
    if (
        found.fused_loops
    ):  # The table lacks the steps inside `fuse`'s kernels, and so gives no time.
        facts["kernel_table"] = None
    return Record(
        "", "compiled", "ok", "", found.trace_s, found.compile_s, found.temp_bytes, facts=facts
    )


def kernel(card: str, function: Callable[..., object], *args: jax.ShapeDtypeStruct) -> Job:
    """A job that compiles a kernel for a card, and counts what one of its threads executes."""

    def run() -> Record:
        found = explain_for_a_card(function, *args, card=card)
        (code,) = found.kernels
        facts = {"registers": code.registers, "spill_bytes": code.spill_bytes}
        excerpt = "\n".join(sass.busiest_lines(code.sass))
        facts |= sass.count(code.sass)
        return Record(
            "",
            trace_s=found.trace_s,
            compile_s=found.compile_s,
            facts={**facts, "excerpt": excerpt},
        )

    return Job(run, function, args)
