"""Small loops, compiled: one kernel or not on a CPU, and launches on an H100."""

from collections.abc import Iterator
from functools import partial

from loopcost.codegen.cpu import ONE_KERNEL
from loopcost.codegen.cpu_explanation import explain_for_a_cpu
from loopcost.codegen.for_a_card import explain_for_a_card
from loopcost.codegen.hlo import Module
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, _compiled, _fusing
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.catalogue import LAX_SCAN
from loopcost.workloads.field import REPORTS
from loopcost.workloads.filters import PROBLEMS

TRIPS_OF_THE_SAMPLER = 8
"""What its inner while loop is counted as. No other loop here has an unknown length."""
_WORK = ("fusion", "custom-call", "dot", "copy")


def points(plan: Plan) -> Iterator[Point]:
    cases = [("CPU", "Cholesky", "value"), ("CPU", "kalman", "value")]
    cases += [("H100", loop, "gradient") for loop in PROBLEMS if loop != "orbits"]
    cases += [("H100", loop, report.of) for loop, report in REPORTS.items()]
    for card, loop, of in cases if plan.full else ():
        params = {"card": card, "loop": loop, "n": 1000, "size": 4, "of": of}
        yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def _excerpt(hlo: str) -> str:
    """The loop and its calls of libraries, without their types and operands."""
    module, lines = Module(hlo), []
    for op in module.computations[module.entry].values():
        if ONE_KERNEL in op.attributes:
            lines.append(f'%{op.name} = call(...), {ONE_KERNEL}="true"')
        elif op.opcode == "while":
            lines.append(f"%{op.name} = while(...)")
            body = module.computations[op.calls("body")[0]].values()
            lines += [
                f"  %{o.name} = {o.opcode}(...) {o.target}".rstrip()
                for o in body
                if o.opcode in _WORK
            ]
    return "\n".join(lines)


def work(plan: Plan, card: str, loop: str, n: int, size: int, of: str) -> Jobs:
    loss, args = _fusing.problem(loop, n, size)

    def run(variant: Variant) -> Record:
        function = _fusing.written_as(variant, loss, of)
        if card != "CPU":
            on_a_card = explain_for_a_card(function, *args, card=card, trips=TRIPS_OF_THE_SAMPLER)
            return _compiled.record(on_a_card)
        found = explain_for_a_cpu(function, args, ())
        facts = {"one_kernel": found.parts[0].one_kernel, "explained": repr(found)}
        return Record("", facts=facts | {"excerpt": _excerpt(found.hlo)})

    variants = LAX_SCAN, _fusing.fused_for(is_a_card=card != "CPU")
    jobs = {v: Job(partial(run, v), _fusing.written_as(v, loss, of), args) for v in variants}
    return Jobs(jobs, "compiled")
