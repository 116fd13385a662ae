"""A stored run holds one kind of measurement, loses nothing, and can be published as it is."""

import os
import shlex

import pytest
from support import python
from typer.testing import CliRunner

from loopcost.cli import app
from loopcost.measure import autotuning, store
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
    line = "measure", "--profile", "smoke", "--device", "cpu", *own, "--out", home / "run", *words
    return CliRunner().invoke(app, list(map(str, line)), env={"HOME": str(home), **variables})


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
        ("No file: '/mnt/My Files/secret project/w.npy'", "No file: '.../w.npy'"),
        ("/mnt/OneDrive - Acme/Ada's files/w.npy not found.", ".../w.npy not found."),
        (r"in 'C:\\Program Files (x86)\\my app\\a.py'", "in '.../a.py'"),
        (r"\\server\our share\a.py", ".../a.py"),
        ("file:///mnt/my files/a.py", ".../a.py"),
        ("--a=/my files/cuda --b=/other files/dump --c=1/2", "--a=.../cuda --b=.../dump --c=1/2"),
        ("cannot copy /a b/c.py to /d e/f.py", "cannot copy .../c.py to .../f.py"),
        ("/a/b.py:3: in jit(f)/while", ".../b.py:3: in jit(f)/while"),
        ("/a/b.py, see https://docs.jax.dev/en/", ".../b.py, see https://docs.jax.dev/en/"),
        ("PATH=/my files/bin:/usr/bin", "PATH=.../bin"),
        ("3 / 4 and 5 / 6", None),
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
    assert refused.exit_code == 2 and name in refused.stderr
    assert measure(home, JAX_TRACEBACK_FILTERING="off").exit_code == 0


def test_a_retry_that_fails_keeps_the_timings_that_worked_and_a_users_files_survive(home):
    mine = [home / "run" / name for name in ("lock", "worker.log", "run.json.new", "verdicts.json")]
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


def test_a_run_names_no_folder_that_has_a_space(tmp_path):
    folder = tmp_path / "My Files" / "secret project"
    folder.mkdir(parents=True)
    (folder / "loop.py").write_text("def build():\n    open(__file__ + '.npy')\n")
    line = ["measure", "--loop", f"{folder}/loop.py:build", "--out", str(tmp_path / "run")]
    CliRunner().invoke(app, line)
    stored = (tmp_path / "run" / store.POINTS).read_text()
    assert "loop.py.npy" in stored and "Files" not in stored and "secret" not in stored


def test_a_cards_worker_keeps_the_cpu():
    assert environment.of_worker("gpu", {}, {})["JAX_PLATFORMS"] == "cuda,cpu"
    assert (
        environment.of_worker("auto", {}, {"JAX_PLATFORMS": "cuda"})["JAX_PLATFORMS"] == "cuda,cpu"
    )


@pytest.fixture
def with_a_card(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=2")
    return tmp_path / "my cache/loopcost"


@pytest.mark.parametrize(
    ("jaxlib", "flag"),
    [
        ("0.11.2", "--xla_gpu_per_fusion_autotune_cache_dir"),
        ("0.12.0.1", "--xla_gpu_per_fusion_autotune_cache_dir"),
        ("0.12.1", "--xla_autotune_cache_dir"),
    ],
)
def test_each_xla_keeps_its_own_autotuning_outside_the_run(with_a_card, monkeypatch, jaxlib, flag):
    monkeypatch.setattr(autotuning, "version", lambda package: jaxlib)
    autotuning.keep_results()
    autotuning.keep_results()  # A flag that is there already stays as it is.
    (folder,) = with_a_card.iterdir()
    assert shlex.split(os.environ["XLA_FLAGS"])[1:] == [f"{flag}={folder}"]
    assert folder.name.endswith(jaxlib)


def test_a_cpus_worker_has_no_autotuner(with_a_card, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    autotuning.keep_results()
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_autotune_level=2"


def test_xla_takes_the_autotuners_flag_and_the_header_does_not_hold_it(with_a_card):
    autotuning.keep_results()
    code = "from loopcost.measure import machine; print(machine.describe()['xla_flags'])"
    done = python("-c", code)
    assert done.stdout.strip() == "--xla_gpu_autotune_level=2", done.stderr
