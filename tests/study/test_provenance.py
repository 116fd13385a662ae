"""A time stays with the program that was timed."""

import shutil

import jax
import jax.numpy as jnp
import pytest
from support import ROOT, edit, python

from loopcost.measure import digest

MEASURE = "-m loopcost measure --profile smoke --out run --only tile --only simulator --sizes 128"


@pytest.mark.slow
def test_only_an_edit_that_changes_a_program_stops_a_run_from_resuming(tmp_path):
    package = shutil.copytree(ROOT / "src/loopcost", tmp_path / "loopcost")

    def measure():
        return python(*MEASURE.split(), cwd=tmp_path, path=tmp_path)

    assert measure().returncode == 0
    with (package / "loops/options.py").open("a") as file:
        file.write("\n\ndef unused():\n    return 1\n")
    assert "0 points to measure" in measure().stdout

    edit(package / "workloads/tile.py", "(tile.sum() + j)", "(j + tile.sum())")
    assert "a program of tile" in measure().stderr
    edit(package / "workloads/tile.py", "(j + tile.sum())", "(tile.sum() + j)")
    edit(package / "measure/store.py", "HARNESS = ", "HARNESS = 1 + ")
    assert "has changed since" in measure().stderr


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
