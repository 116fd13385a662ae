"""Whatever happens to one point, the rest go on, and a run can always be resumed."""

import os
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
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan
from loopcost.study.running import runner, schedule


@pytest.fixture
def host(tmp_path):
    """A folder with a copy of the package, outside git, in which Jupyter cannot be imported."""
    shutil.copytree(ROOT / "src/loopcost", tmp_path / "loopcost")
    shutil.copy(Path(__file__).with_name("faults.py"), tmp_path / "loopcost/study/experiments")
    for name in ("IPython", "papermill", "nbformat", "jinja2"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    return tmp_path


def command(*options):
    return "-m", "loopcost", "measure", "--profile", "smoke", *options


def measure(host, name, *options):
    done = python(*command("--only", name, "--out", "run", *options), cwd=host, path=host)
    assert done.returncode == 0, done.stderr
    return [{r.variant: r for r in point.records} for point in store.read_points(host / "run")]


def measured(host, column=0):
    log = host / "measured"
    return [line.split()[column] for line in log.read_text().splitlines()] if log.exists() else []


def test_each_fault_is_recorded_against_its_variant(host):
    faults, bad_flag = measure(host, "faults")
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


def test_the_manuals_new_experiment_runs(host):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
    )
    (host / "loopcost/study/experiments/cumulative_sum.py").write_text(example)
    (records,) = measure(host, "cumulative_sum")
    assert records["lax.scan"].samples_s

    edit(
        host / "loopcost/study/experiments/cumulative_sum.py", "def work(plan", "def measure(bench"
    )
    refused = python(*command("--only", "cumulative_sum"), cwd=host, path=host)
    assert refused.returncode == 2 and "CHANGELOG.md shows how to upgrade" in refused.stderr


def test_a_variant_that_is_added_to_an_experiment_is_measured(host):
    measure(host, "faults", "--sizes", "2")
    edit(host / "loopcost/study/experiments/faults.py", '"flaky"]', '"flaky", "right too"]')
    (records,) = measure(host, "faults", "--sizes", "2")
    assert records["right too"].samples_s
    visits = len(measured(host))
    measure(host, "faults", "--sizes", "2")
    assert len(measured(host)) == visits


SLOW_COMPILER = """

def _slowly(self, compile=Lowered.compile):
    from pathlib import Path

    if "dot_general" in self.module.as_text():
        with open("transformers", "a") as log:
            print(len(Path("run/points.jsonl").read_text().splitlines()), self.digest, file=log)
        busy_until = time.monotonic() + 8
        while time.monotonic() < busy_until:
            pass
    return compile(self)


Lowered.compile = _slowly
"""


def test_a_slow_compiler_delays_no_kernel_is_not_killed_and_builds_each_program_once(host):
    with (host / "loopcost/measure/program.py").open("a") as file:
        file.write(SLOW_COMPILER)
    edit(host / "loopcost/study/running/supervisor.py", "IDLE_LIMIT_S = 120", "IDLE_LIMIT_S = 5")
    done = python(*command("--headline", "--layers", 1, "--out", "run"), cwd=host, path=host)
    assert done.returncode == 0, done.stderr
    points = store.read_points(host / "run")
    kernels = [point for point in points if point.experiment == "tile"]
    stored, built = zip(
        *map(str.split, (host / "transformers").read_text().splitlines()), strict=True
    )
    assert min(map(int, stored)) == len(kernels) == 3
    records = [record for point in points[3:] for record in point.records]
    assert {record.status for record in records} == {"ok"}
    assert sorted(built) == sorted({record.program for record in records})


def test_a_killed_run_resumes_and_a_point_too_long_for_the_budget_goes_to_the_back(host):
    options = command("--only", "faults", "--sizes", "2 3 4", "--out", "run")
    (host / "hold 3").touch()
    with subprocess.Popen([sys.executable, *options], cwd=host, env=environment(host)) as process:
        while "3" not in measured(host) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    first, second = (python(*options, "--budget", 25, cwd=host, path=host) for _ in range(2))
    assert (first.returncode, second.returncode) == (1, 0), second.stderr
    assert re.search(r"faults n=3 does not fit in 25 s.*a budget of about \d+ s", second.stdout)
    assert [point.params["n"] for point in store.read_points(host / "run")] == [2, 4]
    assert measured(host)[:4] == ["2", "3", "3", "4"]


def test_retry_and_edits_to_the_measured_code(host):
    def run(*options):
        return python(*command("--only", "faults", "--sizes", "2", *options), cwd=host, path=host)

    def status():
        return store.read_points(host / "out")[0].records[1].status

    (host / "broken").touch()
    assert run().returncode == 0 and status() == "wrong"
    (host / "broken").unlink()
    file = host / "loopcost/study/experiments/faults.py"
    assert run("--retry").returncode == 0 and status() == "ok"
    edit(file, "flaky(", "shaky(")
    edit(file, " flaky)", " shaky)")
    assert "1 already done" in run("--out", "out").stdout, "a new name changes no program"
    edit(file, "x + x", "x * 2")
    refused = run("--out", "out")
    assert refused.returncode == 2 and "a program of faults n=2 has changed" in refused.stderr
    assert "Starting afresh" in run().stdout
    assert store.read_points(host / "out/earlier/1")


def test_built_side_by_side_a_crash_is_still_laid_at_its_variants_door(host):
    file = host / "loopcost/study/experiments/faults.py"
    edit(file, '"flaky"]})', '"crashes" if n == 3 else "flaky"]}, side_by_side=True)')
    sound, crashed = measure(host, "faults", "--sizes", "2 3")
    assert [(r.status, bool(r.samples_s)) for r in crashed.values()][:2] == [
        ("ok", True),
        ("crashed", False),
    ]
    assert sound["flaky"].samples_s and sound["flaky"].program == sound["right"].program


def test_compile_times_that_are_results_are_built_alone():
    tasks = runner.dry_run(Parameters("full"), (), False, "H100")
    alone = {(t.experiment, t.point.params.get("sweep")) for t in tasks if not t.point.side_by_side}
    assert {("tile", "length"), ("build_time", None)} <= alone
    assert "transformer" not in dict(alone)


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
    done = python(*command("--dry-run", "--headline"), PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "NVIDIA L4, but JAX IS USING THE CPU" in done.stderr


@pytest.mark.parametrize("card", ["H100", "T4"])
@pytest.mark.parametrize("profile", ["smoke", "quick", "full"])
def test_the_four_curves_come_first(profile, card):
    tasks = runner.dry_run(Parameters(profile), (), False, card)
    headline = runner.dry_run(Parameters(profile), (), True, card)
    assert tasks[: len(headline)] == headline
    names = [task.experiment for task in headline]
    assert names == sorted(names, key=["tile", "transformer"].index)
    curves = {
        (t.experiment, word) for t in headline for word in t.point.params["sweep"].split(" and ")
    }
    assert curves == {
        ("tile", "length"),
        ("tile", "unroll"),
        ("transformer", "depth"),
        ("transformer", "unroll"),
    }


def test_a_gpus_points_fit_it_and_come_in_order_of_worth():
    tasks = runner.dry_run(Parameters("full"), (), False, "H100")
    later = [t.point.priority.name.lower() for t in tasks if not t.point.priority.is_headline]
    assert list(dict.fromkeys(later))[:7] == [
        "ceilings",
        "halting",
        "controls",
        "mosaic",
        "attention",
        "largest_batch",
        "fuse",
    ]
    for card, batch, transformer in (("H100", 512, (8, "bfloat16")), ("T4", 256, (1, "float32"))):
        first, *_, last = (
            t.point.params for t in runner.dry_run(Parameters("full"), (), True, card)
        )
        assert (first["batch"], (last["batch"], last["dtype"])) == (batch, transformer)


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
