"""What several test files share."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from loopcost.measure.store import StoredPoint
from loopcost.measure.writer import writing

ROOT = Path(__file__).parents[1]
needs_nnx = pytest.mark.skipif(
    jax.__version_info__ > (0, 12, 1), reason="Flax 0.12.12 cannot import NNX on this JAX"
)


def assert_close(actual, expected, rtol=2e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol, 2e-5, equal_nan=False)


def temp_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def least_named(attempt):
    """The limit that the error of one too low says can be met."""
    with pytest.raises(ValueError, match="the least that it can meet") as error:
        attempt()
    return int(re.findall(r"([\d,]+) bytes", str(error.value))[-1].replace(",", ""))


def missing(reason):
    """Skip for want of a tool, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def examples(page):
    """The Python blocks of a page of the manual."""
    found = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def environment(path=ROOT / "src", **variables):
    """For a child process that imports loopcost from `path`, and uses the CPU."""
    return os.environ | {"PYTHONPATH": str(path), "JAX_PLATFORMS": "cpu"} | variables


def python(*args, cwd=None, **variables):
    command = [sys.executable, *map(str, args)]
    env = environment(**variables)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def write_run(folder, points, **machine):
    """Store a made-up run. `points` are (experiment, params, records)."""
    machine = {"platform": "cpu", "device": "Test CPU", "versions": {"jax": "0.12.1"}} | machine
    header = {"profile": "quick", "seed": 0, "commit": None, "machine": machine, "experiments": {}}
    with writing(folder) as writer:
        writer.begin(header)
        for experiment, params, records in points:
            writer.append(StoredPoint(experiment, params, 0, 1.0, None, records))
    return folder


def edit(file, old, new):
    """Replace text in a copy of the package. A rename must not turn the edit into nothing."""
    text = file.read_text()
    assert old in text, f"{file.name} no longer holds {old!r}"
    file.write_text(text.replace(old, new))
