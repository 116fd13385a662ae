"""An experiment's value is built once, never timed beside a build, and traced without running."""

import random
import threading
import time
from dataclasses import replace

import jax.numpy as jnp
import pytest

from loopcost.measure import program, table
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.attempts import Attempts
from loopcost.measure.bench import Entry
from loopcost.measure.builds import Builds
from loopcost.measure.large_array import LargeArray
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs, Staged, Timings
from loopcost.study.plan import EFFORTS
from loopcost.study.running import execution

X = jnp.ones(4)


def executing(builds=None):
    return execution.Execution(EFFORTS["smoke"], random.Random(0), Attempts(), builds)


def entry(function, *args):
    return Entry(function, args or (X,), AgreesWithFirst())


def test_a_shared_build_is_marked_and_never_overlaps_a_timing(monkeypatch):
    builds, sample = Builds(lambda: 2, autotunes=False), program.Program.sample
    of_a_coming_point = builds.submit(lambda: time.sleep(2))

    def checked_sample(built, calls):
        assert of_a_coming_point.done()
        return sample(built, calls)

    monkeypatch.setattr(program.Program, "sample", checked_sample)
    records = executing(builds).records(Timings({"sine": entry(jnp.sin)}))
    assert records[0].shared_build and records[0].compile_s and records[0].samples_s
    assert table.of_records(records).compile_s.isna().all()


@pytest.mark.parametrize("autotunes", [True, False])
def test_the_first_program_with_a_product_is_compiled_alone_on_a_card(monkeypatch, autotunes):
    events, both_begun = [], threading.Barrier(2)

    def compile(lowered):
        events.append("begin")
        if not autotunes:
            both_begun.wait(60)
        time.sleep(0.2)
        events.append("end")

    monkeypatch.setattr(program.Lowered, "compile", compile)
    builds, w = Builds(lambda: 2, autotunes), jnp.ones((4, 4))
    for lowered in [program.lower(f, [w]) for f in (lambda w: w @ w, lambda w: jnp.sin(w @ w))]:
        builds.start(lambda lowered=lowered: lowered)
    builds.finish()
    assert events[:2] == (["begin", "end"] if autotunes else ["begin", "begin"])


def staged(ran):
    def size():
        ran.append("size")
        return Record("", facts={"copies": 3})

    def then(found):
        copies = found["tiled"].facts["copies"]
        tiled = replace(entry(lambda x: jnp.tile(x, copies).sum()), facts={"copies": copies})
        return Timings({"tiled": tiled}, control=False)

    return Staged(Jobs({"tiled": Job(size), "fails": Job(lambda: 1 / 0)}), then)


def test_a_second_stage_is_sized_by_the_first_and_traced_from_stored_records():
    ran = []
    tiled, fails = executing().records(staged(ran))
    assert tiled.samples_s and fails.detail.startswith("ZeroDivisionError")
    stored = {"tiled": tiled, "fails": fails}
    assert execution.retraced(staged(ran), stored).programs == {"tiled": tiled.program, "fails": ""}
    stored["tiled"] = replace(tiled, facts={"copies": 4})
    assert execution.retraced(staged(ran), stored).programs["tiled"] != tiled.program
    assert ran == ["size"]


def test_an_argument_that_no_machine_could_hold_can_be_traced():
    work = Timings({"sum": entry(jnp.sum, LargeArray(lambda: jnp.ones((1 << 25, 1 << 25))))})
    (record,) = executing().records(work)
    assert record.status == "out of memory"
    assert execution.retraced(work, {"sum": record}).programs == {"sum": record.program}


def test_the_builders_follow_the_memory_that_is_free():
    room = [1]
    builds, both_begun = Builds(lambda: room[0], autotunes=False), threading.Barrier(2)
    room[0] = 2
    builds.finish()
    places = [builds.submit(lambda: both_begun.wait(60)) for _ in range(2)]
    assert {place.result() for place in places} == {0, 1}
