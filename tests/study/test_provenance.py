"""A time stays with the program that was timed."""

import shutil

import jax
import jax.numpy as jnp
import pytest
from support import ROOT, edit, python

from loopcost.measure import digest
from loopcost.study import fingerprint

CAPTIONS = """
from loopcost.study.analysis import evidence
from loopcost.study.display import captions
import subprocess
subprocess.Popen = None  # Reading starts no process.
for name, rows in evidence.load("run").query("not borrowed").groupby("experiment"):
    print(name, captions.source(rows))
"""
CHECK = """
from loopcost.measure import store
from loopcost.study import experiment_files
from loopcost.study.running import retracing
retracing.check(store.read_runs("run"), experiment_files.ours(), print)
"""
MEASURE = "-m loopcost measure --profile smoke --out run --only tile --only simulator --sizes 128"


@pytest.mark.slow
def test_only_an_edit_that_changes_a_program_marks_it(tmp_path):
    package = shutil.copytree(ROOT / "src/loopcost", tmp_path / "loopcost")

    def run(*args):
        return python(*args, cwd=tmp_path, path=tmp_path)

    def marked(words):
        lines = run("-c", CAPTIONS).stdout.splitlines()
        assert len(lines) == 2
        # This copy is in no checkout, so a caption has a date in place of a commit.
        return [line.split()[0] for line in lines if ", on 20" in line and words in line]

    assert run(*MEASURE.split()).returncode == 0 and marked("") == []
    with (package / "loops/options.py").open("a") as file:
        file.write("\n\ndef unused():\n    return 1\n")
    assert marked("not checked") == ["simulator", "tile"]
    assert run("-c", CHECK).returncode == 0 and marked("") == []
    assert "0 points to measure" in run(*MEASURE.split()).stdout

    edit(package / "workloads/tile.py", "(tile.sum() + j)", "(j + tile.sum())")
    assert run("-c", CHECK).returncode == 0 and marked("has changed") == ["tile"]
    assert "has changed since" in run(*MEASURE.split()).stderr

    edit(package / "measure/store.py", "HARNESS = ", "HARNESS = 1 + ")
    assert marked("has changed") == ["simulator", "tile"]


@pytest.mark.parametrize(
    ("folder", "sees_its_neighbour"), [("mine", True), ("site-packages", False)]
)
def test_a_fingerprint_leaves_out_other_installed_packages(tmp_path, folder, sees_its_neighbour):
    model = tmp_path / folder / "model"
    model.mkdir(parents=True)
    layers, neighbour = model / "layers.py", model.parent / "neighbour.py"
    for file in (model / "__init__.py", layers, neighbour):
        file.touch()
    (model / "loss.py").write_text("import neighbour\nfrom model import layers\n")

    def sees(file):
        before = fingerprint.of_file(model / "loss.py")
        file.write_text("WIDTH = 2\n")
        return fingerprint.of_file(model / "loss.py") != before

    assert sees(layers) and sees(neighbour) == sees_its_neighbour


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (lambda y: jax.jit(lambda z: 2 * jnp.sin(z))(y) + jnp.array([1.0, 2.0]), True),
        (lambda x: jax.jit(lambda x: 3 * jnp.sin(x))(x) + jnp.array([1.0, 2.0]), False),
        (lambda x: jax.jit(lambda x: 2 * jnp.cos(x))(x) + jnp.array([1.0, 2.0]), False),
        (lambda x: jax.jit(lambda x: 2 * jnp.sin(x))(x) + jnp.array([1.0, 3.0]), False),
    ],
)
def test_a_digest_sees_operations_and_constants_and_no_name(other, same):
    def doubled_sine(x):
        return 2 * jnp.sin(x)

    def function(x):
        return jax.jit(doubled_sine)(x) + jnp.array([1.0, 2.0])

    digests = {digest.of_function(f, [jnp.ones(2)]) for f in (function, other)}
    assert (len(digests) == 1) == same
