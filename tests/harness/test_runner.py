"""Whatever happens to one point, the rest go on, and a run can always be resumed."""

import os
import py_compile
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, edit, environment, python
from typer.testing import CliRunner

from loopcost.cli import app
from loopcost.measure import store
from loopcost.study.experiments import largest_batch
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan, Priority
from loopcost.study.running import runner, schedule, supervisor

FAULTS = "--only", "faults.py", "--out", "run"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The current folder, with an experiment in it. Its workers cannot import Jupyter."""
    shutil.copy(Path(__file__).with_name("faults.py"), tmp_path)
    (tmp_path / "site").mkdir()
    for name in ("IPython", "papermill", "nbformat", "jinja2"):
        (tmp_path / "site" / f"{name}.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(ROOT / "src")]))
    monkeypatch.setattr("sys.path", list(sys.path))
    return tmp_path


def command(*options):
    return "-m", "loopcost", "measure", "--profile", "smoke", "--device", "cpu", *options


def in_a_new_process(*options):
    return python(*command(*options), path=os.environ["PYTHONPATH"])


def records_in(folder="run"):
    return [{r.variant: r for r in point.records} for point in store.read_points(Path(folder))]


def measure(*options):
    """In this process, which loads an experiment's `points` only once."""
    return CliRunner().invoke(app, command(*options)[2:], catch_exceptions=False)


def measured(host, column=0):
    """By a worker, whether it was to time them or only to trace them."""
    log = host / "measured"
    return [line.split()[column] for line in log.read_text().splitlines()] if log.exists() else []


def test_each_fault_is_recorded_against_its_variant(host, monkeypatch):
    monkeypatch.setattr(supervisor, "IDLE_LIMIT_S", 3)
    assert measure(*FAULTS).exit_code == 0
    faults, bad_flag = records_in()
    assert {name: (r.status, bool(r.samples_s)) for name, r in faults.items()} == {
        "right": ("ok", True),
        "wrong": ("wrong", False),
        "huge": ("out of memory", False),
        "unsupported": ("unsupported", False),
        "crashes": ("crashed", False),
        "hangs": ("timed out", False),
        "spoils the context": ("crashed", False),
        "right too": ("ok", True),
        "A/A": ("ok", True),
    }
    assert [record.status for record in bad_flag.values()] == ["unsupported"]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in faults["spoils the context"].detail
    assert len(set(measured(host, 1))) == 4, "each fatal fault gets a new worker"


def test_the_manuals_new_experiment_runs_without_jupyter(host):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
    )
    (host / "cumulative_sum.py").write_text(example)
    done = in_a_new_process("--only", "cumulative_sum.py", "--out", "run")
    assert done.returncode == 0, done.stderr
    (records,) = records_in()
    assert records["lax.scan"].samples_s


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("old.py", "def points(plan): ...\ndef measure(bench): ...", "CHANGELOG.md shows how"),
        ("tile.py", "", "the study has an experiment named tile"),
        ("typo.py", "import no_such_package", "typo.py could not be loaded (ModuleNotFound"),
        ("script.py", "import sys; sys.exit(0)", "called sys.exit"),
        ("dicts.py", "work = points = lambda plan: [{'n': 1}]", "must yield Points"),
        (
            "paths.py",
            "from loopcost.study.plan import Point\n"
            "work = points = lambda plan: [Point({'data': '/mnt/ada/x.npy'})]",
            "has a path as its parameter data",
        ),
    ],
)
def test_a_file_that_is_no_experiment_is_refused_before_any_work(host, name, text, cause):
    (host / name).write_text(text)
    refused = measure("--only", name)
    assert refused.exit_code == 2 and cause in refused.output
    assert not (host / "out").exists()


def test_a_variant_that_is_added_to_an_experiment_is_measured(host):
    measure(*FAULTS, "--sizes", "2")
    edit(host / "faults.py", '"flaky"]', '"flaky", "right too"]')
    in_a_new_process(*FAULTS, "--sizes", "2")
    (records,) = records_in()
    assert records["right too"].samples_s
    assert "0 points to measure" in in_a_new_process(*FAULTS, "--sizes", "2").stdout


SLOW_COMPILER = """
import time
from pathlib import Path

import jax.numpy as jnp

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.measure.program import Lowered
from loopcost.study.experiments import Timings
from loopcost.study.plan import Point, Priority

FUNCTIONS = {"kernel": jnp.sin, "plain": lambda x: x @ x, "other": lambda x: (x.T @ x.T).T}


def slowly(self, compile=Lowered.compile):
    if "dot_general" in self.module.as_text():
        with open("products", "a") as log:
            print(len(Path("run/points.jsonl").read_text().splitlines()), self.digest, file=log)
        busy_until = time.monotonic() + SECONDS
        while time.monotonic() < busy_until:
            pass
    return compile(self)


def points(plan):
    yield Point({"n": 0, "variants": ["plain"]}, Priority.SCAN_ENDS, side_by_side=True)
    yield Point({"n": 1, "variants": ["plain", "other"]}, Priority.SCAN_ENDS, side_by_side=True)
    yield Point({"n": 2, "variants": ["kernel"]}, Priority.KERNEL_ENDS, side_by_side=True)


def work(plan, n, variants):
    Lowered.compile = slowly
    return Timings({v: Entry(FUNCTIONS[v], (jnp.eye(2),), AgreesWithFirst()) for v in variants})
"""


def test_a_slow_compiler_delays_no_earlier_point_is_not_killed_and_builds_each_program_once(
    host, monkeypatch
):
    monkeypatch.setattr(supervisor, "LOOK_EVERY_S", 0.5)
    monkeypatch.setattr(supervisor, "IDLE_LIMIT_S", 1.5)
    (host / "slow.py").write_text(SLOW_COMPILER.replace("SECONDS", "2.5"))
    assert measure("--only", "slow.py", "--headline", "--out", "run").exit_code == 0
    stored, built = zip(*map(str.split, (host / "products").read_text().splitlines()), strict=True)
    assert stored == ("1", "2"), "a point was not stored until a later one had been built"
    records = [r for point in records_in()[1:] for name, r in point.items() if name != "A/A"]
    assert {record.status for record in records} == {"ok"}
    assert sorted(built) == sorted({record.program for record in records})


def test_a_killed_run_resumes_and_a_point_too_long_for_the_budget_goes_to_the_back(host):
    options = *FAULTS, "--sizes", "2 3 4"
    (host / "hold 3").touch()
    with subprocess.Popen([sys.executable, *command(*options)], env=environment()) as process:
        while "3" not in measured(host) and process.poll() is None:
            time.sleep(0.05)
        process.kill()

    def within_a_budget_that_ends_in_point_3():
        """The clock jumps when that point begins, so a slow machine changes nothing."""
        said, clock, visits = [], time.monotonic, measured(host).count("3")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                time, "monotonic", lambda: clock() + 600 * (measured(host).count("3") > visits)
            )
            sizes = Parameters("smoke", "cpu", sizes="2 3 4")
            runner.measure(host / "run", sizes, ["faults.py"], 600, report=said.append)
        return "\n".join(said)

    with pytest.raises(runner.NoProgressError):
        within_a_budget_that_ends_in_point_3()
    said = within_a_budget_that_ends_in_point_3()
    assert re.search(r"faults n=3 does not fit in 600 s.*a budget of about \d+ s", said)
    assert [point.params["n"] for point in store.read_points(host / "run")] == [2, 4]
    assert [n for n in measured(host) if n != "2"] == ["3", "3", "4", "3"]


def test_retry_and_edits_to_the_measured_code(host):
    def run(*options):
        return measure("--only", "faults.py", "--sizes", "2", *options)

    def status():
        return records_in("out")[0]["flaky"].status

    file = host / "faults.py"
    (host / "broken").touch()
    assert run().exit_code == 0 and status() == "wrong"
    (host / "broken").unlink()
    assert run("--retry").exit_code == 0 and status() == "ok"
    edit(file, "flaky(", "shaky(")
    edit(file, " flaky)", " shaky)")
    assert "1 already done" in run("--out", "out").stdout, "a new name changes no program"
    before = file.stat()
    py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    edit(file, "x + x", "x * 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As if within the same second.
    refused = run("--out", "out")
    assert refused.exit_code == 2 and "a program of faults n=2 has changed" in refused.stderr
    assert "Starting afresh" in run().stdout
    assert store.read_points(host / "out/earlier/1")


def test_built_side_by_side_a_crash_is_still_laid_at_its_variants_door(host):
    edit(host / "faults.py", '"flaky"]})', '"crashes" if n == 3 else "flaky"]}, side_by_side=True)')
    assert measure(*FAULTS, "--sizes", "2 3").exit_code == 0
    sound, crashed = records_in()
    assert [(r.status, bool(r.samples_s)) for r in crashed.values()][:2] == [
        ("ok", True),
        ("crashed", False),
    ]
    assert sound["flaky"].samples_s and sound["flaky"].program == sound["right"].program


def test_compile_times_that_are_results_are_built_alone():
    only = "tile", "transformer", ROOT / "benchmarks/build_time.py"
    tasks = runner.dry_run(Parameters("full"), only, False, "H100")
    alone = {(t.experiment, t.point.params.get("sweep")) for t in tasks if not t.point.side_by_side}
    assert {("tile", "length"), ("build_time", None)} <= alone
    assert {sweep for name, sweep in alone if name == "transformer"} == {"both written out"}


def test_without_triton_a_gpu_measures_both_sweeps_on_mosaic():
    card = replace(Plan.for_card(Parameters("full"), "A100"), triton=False)
    headline = [task.point.params for task in schedule.schedule(["tile"], card, headline=True)]
    assert {(p["sweep"], p["backend"]) for p in headline} == {
        ("length", "Mosaic GPU"),
        ("unroll", "Mosaic GPU"),
    }


def test_falling_back_to_the_cpu_is_said_loudly(tmp_path):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho NVIDIA L4\n")
    driver.chmod(0o755)
    line = "-m", "loopcost", "measure", "--dry-run", "--headline"
    done = python(*line, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "NVIDIA L4, but JAX IS USING THE CPU" in done.stderr


@pytest.mark.parametrize("card", ["H100", "T4"])
@pytest.mark.parametrize("profile", ["smoke", "quick", "full"])
def test_the_four_curves_come_first(profile, card):
    tasks = runner.dry_run(Parameters(profile), (), False, card)
    headline = runner.dry_run(Parameters(profile), (), True, card)
    assert [task for task in tasks if task.experiment != "ceilings"][: len(headline)] == headline
    names = [task.experiment for task in tasks if task.point.priority < Priority.MIDDLES]
    assert names == sorted(names, key=["tile", "ceilings", "transformer"].index)
    curves = {
        (t.experiment, word) for t in headline for word in t.point.params["sweep"].split(" and ")
    }
    assert curves == {
        ("tile", "length"),
        ("tile", "unroll"),
        ("transformer", "depth"),
        ("transformer", "unroll"),
    }


@pytest.mark.parametrize("given", [{}, {"layers": 1}, {"sizes": "512 128 256"}])
def test_each_curve_gets_its_ends_before_any_gets_its_middle(given):
    tasks = runner.dry_run(Parameters("full", **given), (), True, "H100")
    ends, middles = [], []
    for experiment, size in (("tile", "T"), ("transformer", "n")):
        curve = {
            task.point.params[size]: place
            for place, task in enumerate(tasks)
            if task.experiment == experiment and task.point.params["sweep"] != "unroll"
        }
        first, *between, last = (curve[length] for length in sorted(curve))
        ends, middles = [*ends, first, last], middles + between
    ends += [place for place, task in enumerate(tasks) if "unroll" in task.point.params["sweep"]]
    assert max(ends) < min(middles)


def test_a_gpus_points_fit_it_and_come_in_order_of_worth():
    tasks = runner.dry_run(Parameters("full"), (), False, "H100")
    later = [t.point.priority.name.lower() for t in tasks if not t.point.priority.is_headline]
    assert list(dict.fromkeys(later))[:9] == [
        "ceilings",
        "protocol",
        "one_kernel",
        "halting",
        "controls",
        "mosaic",
        "attention",
        "largest_batch",
        "fuse",
    ]
    for card, batch, transformer in (("H100", 512, (8, "bfloat16")), ("T4", 256, (1, "float32"))):
        headline = runner.dry_run(Parameters("full"), (), True, card)
        kernel, model = {task.experiment: task.point.params for task in headline}.values()
        assert (kernel["batch"], (model["batch"], model["dtype"])) == (batch, transformer)


def test_a_card_stores_each_strategys_largest_batch_by_itself():
    tasks = runner.dry_run(Parameters("full"), ["largest_batch"], False, "H100")
    pairs = [list(map(str, task.point.params["variants"])) for task in tasks]
    assert len(pairs) == 5 and all(len(pair) == 2 and pair[0] == "lax.scan" for pair in pairs)


@pytest.mark.parametrize(
    ("bytes_for", "most_builds"),
    [
        (lambda batch: 1200 * batch, 3),
        (lambda batch: 900 + 190 * batch, 3),
        (lambda batch: 150 * batch + batch**2, 5),
        (lambda batch: 9000 * batch, 3),
        (lambda batch: 4000 * (1 + batch // 16), 15),
    ],
)
def test_the_largest_batch_is_found_in_few_builds(bytes_for, most_builds):
    tried, budget = [], 15_000
    found = largest_batch.largest(lambda n: tried.append(n) or bytes_for(n), budget, guess=8)
    is_the_largest = bytes_for(found + 1) > budget or bytes_for(found) >= 0.95 * budget
    assert bytes_for(found) <= budget and is_the_largest and len(tried) <= most_builds


def test_a_card_without_triton_is_unsupported():
    card = Plan.for_card(Parameters("full"), "T4")
    with pytest.raises(NotImplementedError, match="Triton back end needs compute capability 8"):
        schedule.schedule(["tile"], card)[0].work(card)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sizes": 200}, "multiple of 128"),
        ({"unrolls": 0}, "at least 1"),
        ({"dtype": "int8"}, "one of"),
        ({"sizes": 1 << 40}, "at most 16,777,216"),
        ({"width": 25}, "even"),
        ({"layers": 0}, "layers must be whole numbers of at least 1"),
        ({"layers": 65}, "layers may be at most 64"),
        ({"columns": 48}, "power of two"),
    ],
)
def test_sizes_that_cannot_work_are_refused_before_any_work(tmp_path, given, cause):
    with pytest.raises(ValueError, match=cause):
        runner.measure(tmp_path / "run", Parameters(**given))
    assert not (tmp_path / "run").exists()


def test_a_run_in_which_nothing_could_be_measured_is_no_success(tmp_path):
    huge = Parameters("smoke", "cpu", sizes=1 << 20, batch=1 << 16, step_rows=1 << 18)
    with pytest.raises(runner.NothingMeasuredError):
        runner.measure(tmp_path, huge, ["tile"])
    assert {r.status for point in store.read_points(tmp_path) for r in point.records} == {
        "out of memory"
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("measure --profile slow", "smoke, quick, full"),
        ("measure --only tiles", "tile, tile_code"),
        ("measure --only tuning", "--only benchmarks/tuning.py"),
        ("measure --only nowhere.py", "there is no file"),
        ("measure --budget -1", "positive"),
        ("measure --device gpu", "JAX found none"),
        ("measure --sizes 1,024", "ambiguous"),
        ("measure --sizes 262,144", "ambiguous"),
        ("measure --dry-run --card V9", "choose from"),
        ("report nowhere", "nowhere is not a run"),
        ("compare nowhere nowhere", "nowhere is not a run"),
    ],
)
def test_bad_commands_name_the_cause(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = CliRunner().invoke(app, arguments.split())
    assert (result.exit_code, cause in result.output) == (2, True), result.output
