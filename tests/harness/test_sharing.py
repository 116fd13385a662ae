"""A stored run holds one kind of measurement, loses nothing, and can be published as it is."""

import shlex

import pytest
from support import python

from loopcost.measure import machine, store
from loopcost.measure.privacy import without_paths
from loopcost.study.running import environment

KERNEL = """
import os, sys
import jax.numpy as jnp

def build(loop, T):
    print("loading", __file__, file=sys.stderr)
    if os.environ.get("BROKEN"):
        raise RuntimeError("cannot be built")

    def function(x):
        if os.environ.pop("FAIL_ONCE", None):
            open(__file__ + ".weights")
        return loop(0, 4, lambda i, total: total + x, x)

    return function, (jnp.ones(T),)
"""


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "private-name"
    folder.mkdir()
    (folder / "kernel.py").write_text(KERNEL)
    return folder


def measure(home, *words, **variables):
    own = "--only", "own_kernel", "--kernel", f"{home}/kernel.py:build", "--sizes", 8
    line = "-m", "loopcost", "measure", "--profile", "smoke", *own, "--out", home / "run", *words
    return python(*line, HOME=str(home), **variables)


def timed(home):
    return sum(len(point.worked) for point in store.read_points(home / "run"))


def test_no_file_of_a_run_names_the_home_folder(home):
    measure(home, XLA_FLAGS=f"--xla_gpu_cuda_data_dir={home}/cuda", FAIL_ONCE="1")
    files = {path.name: path.read_bytes() for path in (home / "run").iterdir()}
    assert b"kernel.py.weights" in files[store.POINTS] and b"loading" in files[store.LOG]
    assert [name for name, text in files.items() if b"private-name" in text] == []


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("--dir=/scratch/ada/cuda --x=1", "--dir=.../cuda --x=1"),
        ("No such file: '/mnt/ada/w.npy'", "No such file: '.../w.npy'"),
        (r"C:\Users\ada\model.py", ".../model.py"),
        ("in jit(f)/while/body, see https://docs.jax.dev/en/latest/", None),
    ],
)
def test_folders_are_dropped_and_other_slashes_kept(text, kept):
    assert without_paths(text) == (kept or text)


@pytest.mark.parametrize("setting", ["JAX_ENABLE_X64=1", "JAX_DEFAULT_MATMUL_PRECISION=highest"])
def test_a_run_is_not_resumed_under_a_setting_that_changes_programs(home, setting):
    name, value = setting.split("=")
    measure(home)
    refused = measure(home, **{name: value})
    assert refused.returncode == 2 and name in refused.stderr
    assert measure(home, JAX_TRACEBACK_FILTERING="off").returncode == 0


def test_a_retry_that_fails_keeps_the_timings_that_worked_and_a_users_files_survive(home):
    mine = [home / "run" / name for name in ("lock", "worker.log", "run.json.new", store.VERDICTS)]
    (home / "run").mkdir()
    for file in mine:
        file.write_text("mine")
    measure(home, FAIL_ONCE="1")
    before = timed(home)
    assert "The earlier try is kept" in measure(home, "--retry", BROKEN="1").stdout
    assert timed(home) == before
    measure(home, "--retry")
    assert timed(home) == before + 1
    assert {file.read_text() for file in mine} == {"mine"}


def test_a_cards_worker_keeps_the_cpu_and_its_autotuning_outside_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    variables = environment.of_worker("gpu", {}, {"XLA_FLAGS": "--xla_gpu_autotune_level=2"})
    (folder,) = (tmp_path / "my cache/loopcost").iterdir()
    assert shlex.split(variables["XLA_FLAGS"])[1] == f"{machine.AUTOTUNE_FLAG}={folder}"
    assert variables["JAX_PLATFORMS"] == "cuda,cpu"
    assert environment.of_worker("gpu", {"JAX_PLATFORMS": "cpu"}, {})["XLA_FLAGS"] == ""

    # XLA itself must take the flag, and the run's header must not hold it.
    code = "from loopcost.measure import machine; print(machine.describe()['xla_flags'])"
    done = python("-c", code, XLA_FLAGS=variables["XLA_FLAGS"])
    assert done.stdout.strip() == "--xla_gpu_autotune_level=2", done.stderr
