"""Records of what `explain` finds."""

from collections.abc import Callable

import jax

from loopcost.codegen import sass
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.study.experiments import Job

COUNTS = ("launches", "launches_in_graphs", "graph_launches", "host_waits", "kernel_table")
COUNTS_OF_WORK = ("total_bytes", "flops", "bytes_moved", "bytes_copied")


def record(found: Explanation, **facts: object) -> Record:
    """A compiled record, which holds no time.

    The results price its `kernel_table` by today's constants.
    """
    facts |= {name: getattr(found, name) for name in (*COUNTS, *COUNTS_OF_WORK)}
    return Record(
        "", "compiled", "ok", "", found.trace_s, found.compile_s, found.temp_bytes, facts=facts
    )


def kernel(card: str, function: Callable[..., object], *args: jax.ShapeDtypeStruct) -> Job:
    """Compile a kernel for a card, and count what one of its threads executes."""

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
