"""Loops of small linear algebra, compiled: one kernel or not on a CPU, and launches on an H100."""

import re
from collections.abc import Iterator
from functools import partial

from loopcost.codegen.cpu_explanation import explain_for_a_cpu
from loopcost.codegen.explain import explain_for_a_card
from loopcost.measure.records import Record
from loopcost.measure.variant import Variant
from loopcost.study.experiments import Job, Jobs, _compiled, _fusing
from loopcost.study.experiments._fusing import FUSED
from loopcost.study.plan import NO_DEVICE, Plan, Point, Priority
from loopcost.workloads.catalogue import PLAIN
from loopcost.workloads.filters import PROBLEMS

_OF_INTEREST = re.compile(
    r"%([\w.]+) = .*? (while|call|custom-call)\(.*?"
    r'(custom_call_target=\S+"|body=%[\w.]+|xla_cpu_small_call="true")'
)


def points(plan: Plan) -> Iterator[Point]:
    cases = [("CPU", "Cholesky", "value"), ("CPU", "kalman", "value")]
    cases += [("H100", loop, "gradient") for loop in PROBLEMS]
    for card, loop, of in cases if plan.full else ():
        params = {"card": card, "loop": loop, "n": 1000, "size": 4, "of": of}
        yield Point(params, Priority.COMPILED, env=NO_DEVICE, side_by_side=True)


def _excerpt(hlo: str) -> str:
    """Its loops and calls, without their types and operands."""
    return "\n".join("%{} = {}(...), {}".format(*found) for found in _OF_INTEREST.findall(hlo))


def work(plan: Plan, card: str, loop: str, n: int, size: int, of: str) -> Jobs:
    loss, args = _fusing.problem(loop, n, size)

    def run(variant: Variant) -> Record:
        function = _fusing.written_as(variant, loss, of)
        if card != "CPU":
            return _compiled.record(explain_for_a_card(function, *args, card=card))
        found = explain_for_a_cpu(function, args, ())
        facts = {"one_kernel": found.parts[0].one_kernel, "explained": repr(found)}
        return Record("", facts=facts | {"excerpt": _excerpt(found.hlo)})

    jobs = {v: Job(partial(run, v), _fusing.written_as(v, loss, of), args) for v in (PLAIN, FUSED)}
    return Jobs(jobs, "compiled")
