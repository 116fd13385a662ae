"""A stored point stands only while today's code would measure the same thing."""

import sys
from pathlib import Path

import pytest
from support import ROOT, edit
from typer.testing import CliRunner

from loopcost.cli import app
from loopcost.measure import machine, store
from loopcost.measure.records import Record
from loopcost.measure.store import StoredPoint
from loopcost.study.running import resuming
from loopcost.study.running.messages import Traced
from loopcost.study.running.supervisor import Supervisor

MODEL = """
import jax

def loss(w, trips, steps=100):
    w = jax.lax.scan(lambda h, _: (h * w, None), w, length=steps)[0]
    return jax.lax.fori_loop(0, trips, lambda _, h: h + 1, w)
"""
LOOP = """
import json, sys
import jax.numpy as jnp
sys.path.insert(0, "src")
import model

def build():
    config = json.load(open("config.json"))
    trips = jnp.int32(config.pop("trips"))
    return lambda w, trips: model.loss(w, trips, **config), (0.5, trips), lambda loss: loss
"""


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    line = ["measure", "--profile", "smoke", "--device", "cpu", "--out", "run"]
    return lambda *words: CliRunner().invoke(app, [*line, *words], catch_exceptions=False)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def test_a_readers_loop_is_traced_again_whatever_it_reads(measure):
    write("bench/loop.py", LOOP)
    write("config.json", '{"trips": 3}')
    write("src/model.py", MODEL.replace("h * w", "h * no_such_name"))
    loop = "--loop", "bench/loop.py:build"
    assert measure(*loop).exit_code == 1

    write("src/model.py", MODEL)
    assert measure(*loop).exit_code == 0, "a loop that has been mended is measured"
    assert "1 already done" in measure(*loop).output

    for file, old, new in [
        ("src/model.py", "steps=100", "steps=100_000"),
        ("config.json", "}", ', "steps": 100000}'),
        ("config.json", "3", "3000"),
    ]:
        edit(Path(file), old, new)
        refused = measure(*loop)
        assert refused.exit_code == 2 and "has changed since" in refused.output, new
        edit(Path(file), new, old)


JOB = """
from pathlib import Path
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs
from loopcost.study.plan import Point

def points(plan):
    yield Point({})

def work(plan):
    facts = {"read": Path("data").read_text(), "from": str(Path("data").resolve())}
    return Jobs({"reading": Job(lambda: Record("", facts=facts))})
"""


def test_a_readers_job_that_names_no_program_is_done_again(measure):
    write("reading.py", JOB)
    for text in ("old", "new"):
        write("data", text)
        assert measure("--only", "reading.py").exit_code == 0
        assert f'"read":"{text}","from":".../data"' in Path("run/points.jsonl").read_text()


@pytest.mark.parametrize(
    ("today", "is_whole"),
    [
        (Traced({"a": "p", "b": ""}), True),
        (Traced({"a": "p", "b": "", "new": ""}), False),
        (Traced({"a": "p", "b": "mended"}), False),
        (Traced({"a": "p", "b": ""}, jobs=frozenset("a")), True),
        (Traced({"a": "p", "b": ""}, jobs=frozenset("b")), False),
    ],
)
def test_a_point_stands_while_it_names_all_of_todays_programs(today, is_whole):
    point = StoredPoint("sums", {}, 0, 1.0, None, [Record("a", program="p"), Record("b")])
    assert resuming.is_whole(point, today) == is_whole
    with pytest.raises(resuming.ChangedProgramError):
        resuming.is_whole(point, Traced({**today.programs, "a": "q"}))


def test_only_our_own_points_from_this_very_commit_are_not_traced_again(measure, monkeypatch):
    traced, retrace = [], Supervisor.retrace
    monkeypatch.setattr(
        Supervisor, "retrace", lambda self, r: traced.append(r.task.experiment) or retrace(self, r)
    )
    write("loop.py", "def build(): return lambda x: x * x, (2.0,)")

    def traced_at(commit):
        traced.clear()
        monkeypatch.setattr(machine, "commit", lambda: commit)
        done = measure("--loop", "loop.py:build", "--only", "small_loops", "--sizes", "4")
        assert done.exit_code == 0, done.output
        return set(traced)

    assert traced_at("abc") == set() and traced_at("abc") == {"own_loop"}
    assert traced_at("def") == traced_at(None) == {"own_loop", "small_loops"}
    edit(Path("run") / store.POINTS, '"abc"', '"abc-edited"')
    assert traced_at("abc-edited") == {"own_loop", "small_loops"}


def test_no_benchmark_is_in_the_full_profile_and_each_lists_its_points():
    def experiments(*words):
        line = ["measure", "--profile", "full", "--dry-run", "--card", "H100", *words]
        done = CliRunner().invoke(app, line, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return set(done.output.split())

    files = sorted((ROOT / "benchmarks").glob("[!_]*.py"))
    assert not experiments() & {file.stem for file in files}
    on_a_card = experiments(*(word for file in files for word in ("--only", str(file))))
    assert {"benchmark", "flags", "harness", "memory_limit"} <= on_a_card
