"""`loopcost compare` fails when it should, and seldom else."""

import json
import os
import pickle
import sys
from contextlib import contextmanager
from itertools import cycle, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, write_run
from typer.testing import CliRunner

from loopcost.cli import app
from loopcost.measure.bench import Entry
from loopcost.measure.comparison import Finding, Side, Thresholds
from loopcost.measure.records import Record, UndecidedError, WrongAnswerError
from loopcost.study.experiments import Timings
from loopcost.study.guard import live, worker
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan
from loopcost.study.running.schedule import schedule

REPEATS = sorted((ROOT / "results/repeats").iterdir())


def compare(*words):
    result = CliRunner().invoke(app, ["compare", *map(str, words)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def stored(folder, seed, lengths=(100, 400, 1600), power=1, version="0.11.0", noise=0.1, **fields):
    """Samples within a run differ by 1%. The options change the loop "map"."""
    rng, points = np.random.default_rng(seed), []
    for loop in ("map", "walk", "wave"):
        own = dict(fields) if loop == "map" else {}
        factor = own.pop("factor", 1)
        for n in lengths:
            seconds = 1e-3 * (n / 100) ** (power if loop == "map" else 1) * rng.lognormal(0, noise)
            samples = list(factor * seconds * rng.lognormal(0, 0.01, 20))
            record = Record("lax.scan", **{"samples_s": samples, "temp_bytes": 10_000} | own)
            points.append(("small_loops", {"loop": loop, "n": n}, [record]))
    return write_run(folder / f"run{seed}", points, versions={"jax": version})


def changed_copy(folder, change):
    """Of a real run. `change` takes its points, and returns those to store."""
    (folder / "run.json").write_bytes((REPEATS[0] / "run.json").read_bytes())
    points = map(json.loads, (REPEATS[0] / "points.jsonl").read_text().splitlines())
    (folder / "points.jsonl").write_text("".join(f"{json.dumps(p)}\n" for p in change([*points])))
    return folder


def slower(factor, every):
    def change(points):
        for record in (record for point in points[::every] for record in point["records"]):
            record["samples_s"] = [factor * seconds for seconds in record["samples_s"]]
        return points

    return change


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (slower(1.5, every=1), "all cases together takes 1.50"),
        (slower(3, every=2), "lax.scan takes 3.00"),
        (lambda points: points[:4], "worked before, and is now: absent"),
    ],
)
def test_a_change_to_many_points_is_not_taken_for_noise(tmp_path, change, finding):
    code, text = compare(REPEATS[0], changed_copy(tmp_path, change))
    assert code == 1 and finding in text


def test_real_repeats_raise_few_alarms():
    assert sum(compare(*pair)[0] for pair in pairwise(REPEATS)) <= 1


def test_a_quiet_machines_own_repeats_show_a_smaller_change(tmp_path):
    for seed in range(4):
        stored(tmp_path / "base", seed, noise=0.01)
    new = stored(tmp_path, 9, noise=0.01, factor=1.15)
    assert compare(tmp_path / "base/run0", new)[0] == 0
    code, text = compare(tmp_path / "base", new)
    assert code == 1 and "the repeats given" in text
    assert compare(tmp_path / "base", new, "--slower", 25)[0] == 0


def test_a_quadratic_regression_is_named(tmp_path):
    base = stored(tmp_path, 0)
    code, text = compare(base, stored(tmp_path, 1, (100, 400, 1600, 6400), 2, "0.11.1"))
    assert code == 1
    assert "is now quadratic" in text and "'0.11.0' → '0.11.1'" in text
    assert "Only in run1: small_loops (loop=map, n=6400)" in text


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        ({"status": "crashed", "samples_s": []}, "is now: crashed"),
        ({"temp_bytes": 10_200}, "needs 10,200 bytes, up from 10,000"),
    ],
)
def test_failures_and_memory_are_regressions_too(tmp_path, fields, finding):
    code, text = compare(stored(tmp_path, 0), stored(tmp_path, 1, **fields))
    assert code == 1 and finding in text


def test_a_point_that_crashed_whole_is_a_regression_and_its_text_stays_text(tmp_path):
    def run(name, *records):
        points = [("small_loops", {"n": n}, [record]) for n, record in enumerate(records)]
        return write_run(tmp_path / name / "out", points)

    fine = Record("lax.scan", samples_s=[1.0, 1.1])
    crash = Record("(all)", status="crashed", detail="<b>|")
    code, text = compare(run("a", fine, fine), run("b", fine, crash), "--format", "Markdown")
    assert code == 1 and text.startswith("**1 regression** from a/out")
    assert r"(n=1) lax.scan worked before, and is now: crashed (\<b\>\|)" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give two stored runs, or --python twice"),
        (["--python", sys.executable, "--only", "small_loops"], "--python twice"),
        (["--python", "nowhere", "--python", "nowhere", "--only", "tile"], "no Python at nowhere"),
        ([*REPEATS[:2], "--slower", "-5"], "--slower must be a percentage"),
    ],
)
def test_bad_input_names_the_cause(words, cause):
    code, text = compare(*words)
    assert code == 2 and cause in text


class Simulated:
    """A worker whose process is `off` for as long as it lives, and each of its samples 5%."""

    def __init__(self, seconds, off, rng):
        self.seconds, self.rng = seconds * off, rng
        self.records = {"as written": Record("as written", temp_bytes=1, compile_s=1.0)}

    def ask(self, request):
        is_a_sample = isinstance(request, worker.Sample)
        return self.seconds * self.rng.lognormal(0, 0.05) if is_a_sample else {}


def simulated_guard(monkeypatch, factor, off):
    rng = np.random.default_rng(0)
    machine = {"platform": "cpu", "device": "CPU", "versions": {"jax": "0"}}
    machine |= {"device_bytes": None, "capability": None}

    @contextmanager
    def pair(guard, files):
        yield [Simulated(0.05 * f, off(rng), rng) for f in (1, factor)], [machine] * 2

    monkeypatch.setattr(live.Guard, "_pair", pair)
    return live.Guard(None, None, Parameters(loop=f"{ROOT}/examples/my_loop.py:build"))


@pytest.mark.parametrize(("factor", "fewest", "most"), [(1, 0, 2), (1.1, 38, 40)])
def test_the_guard_tells_a_tenth_more_from_noise(monkeypatch, factor, fewest, most):
    guard = simulated_guard(monkeypatch, factor, lambda rng: rng.lognormal(0, 0.02))
    assert fewest <= sum(bool(guard.compare(["own_loop"]).regressions) for _ in range(40)) <= most


def test_on_a_noisy_machine_it_measures_on_and_then_says_that_it_could_not_tell(monkeypatch):
    offs = cycle([1, 2, 2, 1])
    simulated_guard(monkeypatch, 1, lambda _: next(offs))
    pythons = ["--python", sys.executable] * 2
    code, text = compare(*pythons, "--loop", f"{ROOT}/examples/my_loop.py:build")
    assert code == 2 and "Could not tell: own_loop" in text
    assert "Regressions: none" not in text and text.count("measuring afresh") == 9


class InThisProcess:
    def __init__(self, function, *args):
        self.worker = worker.Worker()
        self.worker.build(lambda: Timings({"it": Entry(function, args, lambda _: {})}))

    def ask(self, request):
        replies = []
        self.worker.handle(request, replies.append)
        return replies[0]


def other_answer(before, after):
    try:
        live.require_the_same_answer(before, after, "it")
    except (WrongAnswerError, UndecidedError) as error:
        return str(error)
    return ""


def test_an_upgrade_whose_gradient_is_zero_gives_another_answer():
    w = jnp.linspace(1, 2, 64)
    before, after = (InThisProcess(lambda w, k=k: w - 1e-4 * k * jnp.sin(w), w) for k in (1, 0))
    assert other_answer(before, after).startswith("output 0 is")


def test_a_chaotic_output_is_no_verdict_unless_other_answers_are_accepted():
    def orbit(rate):
        step = lambda _, x: rate * x * (1 - x)  # noqa: E731
        return InThisProcess(
            lambda x: jax.lax.fori_loop(0, 200, step, x), jnp.linspace(0.1, 0.4, 9)
        )

    finding = Finding("a loop", Side("ok"), Side("ok"), doubt=other_answer(orbit(3.9), orbit(3.91)))
    assert "chaotic" in next(finding.doubts(Thresholds()))
    assert not [*finding.regressions(Thresholds()), *finding.doubts(Thresholds(5, 1, True))]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.array([100_000, 5]), np.array([100_000, 9])),
        (np.ones((999, 2), "float32"), np.ones((999, 2), "float32") * np.float32([1, np.nan])),
        (np.arange(100_000), np.where(np.arange(100_000) == 54_321, 0, np.arange(100_000))),
        (np.ones(2_000_000), np.where(np.arange(2_000_000) == 54_321, 0.0, 1.0)),
    ],
)
def test_a_changed_output_is_seen(old, new):
    before, after = (InThisProcess(lambda x: x + 0, jnp.asarray(leaf)) for leaf in (old, new))
    assert not other_answer(before, before)
    assert other_answer(before, after).startswith("output 0")


def test_rounding_is_no_other_answer_even_in_a_gradient_that_is_all_noise():
    """A softmax cancels a bias on all its inputs, so that the bias's gradient is only rounding."""
    rng = np.random.default_rng(0)
    x, target = (jnp.asarray(rng.normal(size=(64, 50)), "float32") for _ in range(2))

    def built(order, factor=1.0):
        def loss(w, bias):
            return factor * (jax.nn.softmax(w * x[:, order] + bias) * target[:, order]).sum()

        return InThisProcess(jax.grad(loss, (0, 1)), jnp.float32(2), jnp.ones((64, 1)))

    before, reordered = built(np.arange(50)), built(rng.permutation(50))
    of_the_bias = (side.ask(worker.Outputs("it"))["1"].array for side in (before, reordered))
    assert not np.allclose(*of_the_bias, 1e-2, 0)
    assert not other_answer(before, reordered)
    assert other_answer(before, built(np.arange(50), 1.01)).startswith("output 0")


def test_the_table_can_be_read_at_80_columns(tmp_path):
    folders = stored(tmp_path, 0), stored(tmp_path, 1, temp_bytes=20_000, compile_s=0.123)
    lines = CliRunner().invoke(app, ["compare", *map(str, folders)]).output.splitlines()
    assert max(map(len, lines)) <= 80 and "small_loops (loop=wave, n=1600) lax.scan" in lines


@pytest.mark.skipif(os.name == "nt", reason="its Python is a shell script")
@pytest.mark.parametrize("line", ['exec "{}" "$@" > /dev/null', "exec sleep 99"])
def test_a_python_that_never_answers_is_not_waited_for(tmp_path, monkeypatch, line):
    monkeypatch.setattr(live, "STARTING_LIMIT_S", 1)
    monkeypatch.setattr("loopcost.study.running.isolation.LAST_WORDS_S", 0.2)
    script = tmp_path / "python"
    script.write_text(f"#!/bin/sh\n{line.format(sys.executable)}\n")
    script.chmod(0o755)
    code, text = compare(*["--python", script] * 2, "--loop", f"{ROOT}/examples/my_loop.py:build")
    assert code == 2 and "could not start JAX" in text


def test_what_is_sent_to_another_python_holds_no_path():
    """Python 3.12 cannot unpickle a Path of 3.13's."""
    plan = Plan("smoke")
    request = worker.Build(schedule(["small_loops"], plan)[0], plan)
    assert b"pathlib" not in pickle.dumps(request)


def test_another_answer_fails_unless_it_is_accepted():
    finding = Finding("a loop", Side("ok"), Side("ok"), wrong_answer="output 0 is off by 4.5")
    assert list(finding.regressions(Thresholds())) == [
        "a loop gives another answer: output 0 is off by 4.5"
    ]
    assert not list(finding.regressions(Thresholds(accepts_other_answers=True)))


LOOP = """
import os, sys
for name in ("pandas", "psutil", "equinox", "rich", "typer", "filelock", "tabulate"):
    sys.modules[name] = None  # The environment has only JAX.
import jax

def build():
    n = int(os.environ["STEPS"])
    return lambda w: jax.lax.scan(lambda h, _: (h * w, None), w, length=n)[0], (1.00001,)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="its two Pythons are shell scripts")
def test_a_loop_three_times_as_long_in_two_environments_that_have_only_jax(tmp_path, monkeypatch):
    """By the real clock. Both Pythons also print as they start."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(LOOP)
    words = [
        "compare",
        "--loop",
        f"{tmp_path}/mine.py:build",
        "--slower",
        "50",
        "--format",
        "json",
    ]
    for steps in (100_000, 300_000):
        script = tmp_path / f"python{steps}"
        script.write_text(f'#!/bin/sh\nprintf Hello\nSTEPS={steps} exec "{sys.executable}" "$@"\n')
        script.chmod(0o755)
        words += ["--python", f"./{script.name}"]
    result = CliRunner().invoke(app, words)
    found = json.loads(result.stdout)
    ((finding,), (answer, slower, regression)) = found["findings"], found["regressions"]
    assert result.exit_code == 1 and regression.startswith(
        "own_loop loop=mine.py:build as written needs"
    )
    assert "gives another answer: output 0 is " in answer and "the time" in slower
    assert finding["changed"] == ["program", "compiled code", "output"]
    assert finding["ratio"]["low"] > 0 and finding["new"]["build_s"] > 0


@pytest.mark.parametrize("inside", ["bin/python", "Scripts/python.exe"])
def test_the_folder_of_an_environment_stands_for_its_python(tmp_path, inside):
    (tmp_path / inside).parent.mkdir()
    (tmp_path / inside).touch(0o755)
    assert live.Environment.at(str(tmp_path)).python == str(tmp_path / inside)
