"""Tracing plus compiling at default settings, and tracing alone for two hard cases."""

from collections.abc import Iterator
from typing import Any

from loopcost.measure.variant import Variant
from loopcost.study.experiments import BuildTimes
from loopcost.study.experiments._scans import scans, workload
from loopcost.study.experiments._transformers import one_block_size
from loopcost.study.plan import Plan, Point
from loopcost.workloads.catalogue import (
    EQUINOX,
    LAX_SCAN,
    LOOPCOST_SCAN,
    TWO_LEVELS,
)


def points(plan: Plan) -> Iterator[Point]:
    rounds = plan.pick(1, 3, 3)
    yield Point(
        {
            "loop": "RNN of 32",
            "lengths": plan.pick([1000], [1000, 100_000], [1000, 100_000, 100_003]),
            "rounds": rounds,
        }
    )
    if plan.full and not plan.gpu:
        yield Point({"loop": "ODE", "lengths": [1000, 100_000], "rounds": rounds})
        yield Point(
            {
                "loop": "transformer",
                **one_block_size(plan, cpu_batch=8),
                "lengths": [3, 48],
                "rounds": 3,
            }
        )
    if plan.full and not plan.gpu:
        for loop, n, rounds in (("five scans deep", 50, 5), ("1,000 leaves", 200, 1)):
            yield Point({"loop": loop, "lengths": [n], "rounds": rounds, "sweep": "tracing"})


def work(plan: Plan, lengths: list[int], rounds: int, sweep: str = "", **size: Any) -> BuildTimes:
    compiling = sweep != "tracing"
    rivals = [EQUINOX] if compiling else [LAX_SCAN, TWO_LEVELS]
    entries = {
        Variant(variant.family, n=n): entry
        for n in lengths
        for variant, entry in scans(workload(n=n, **size), [*rivals, LOOPCOST_SCAN]).items()
    }
    return BuildTimes(entries, rounds, compiling)
