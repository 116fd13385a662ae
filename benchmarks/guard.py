"""Trials of `compare --python`: on a loop with a tenth more steps, and on one that is the same."""

import sys
import time
from collections.abc import Iterator
from functools import partial

import _on_trial

from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs
from loopcost.study.experiments.small_loops import LENGTHS, usual_length
from loopcost.study.guard.live import Environment, Guard
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan, Point

TRIALS = 20
STEPS = {"the same": 1, "a tenth more steps": 1.1}


def points(plan: Plan) -> Iterator[Point]:
    loops = list(LENGTHS)
    for trial in range(TRIALS if plan.full and not plan.gpu else 0):
        yield Point({"loop": loops[trial % len(loops)], "trial": trial})


def _trial(loop: str, factor: float) -> Record:
    base, new = (
        Environment(sys.executable, {_on_trial.VARIABLE: f"{loop} {round(f * usual_length(loop))}"})
        for f in (1, factor)
    )
    start, parameters = time.monotonic(), Parameters(loop=f"{_on_trial.__file__}:build")
    found = Guard(base, new, parameters).compare(["own_loop"])
    ratio = found.findings[0].ratio
    assert ratio
    # More steps hold more memory too, which is not what is on trial.
    facts = {"alarm": found.thresholds.is_slower(ratio), "found": ratio.value}
    facts["undecided"] = bool(found.undecided)
    return Record("", facts=facts | {"elapsed_s": time.monotonic() - start})


def work(plan: Plan, loop: str, trial: int) -> Jobs:
    return Jobs({name: Job(partial(_trial, loop, f)) for name, f in STEPS.items()}, alone=True)
