import re

import jax
import pytest
from support import ROOT, python

import loopcost

PROBE = """
import sys, jax
before = set(sys.modules)
import loopcost
loopcost.scan, loopcost.with_scan, loopcost.tune, loopcost.race, loopcost.explain,
loopcost.results, loopcost.fuse, loopcost.while_loop, loopcost.pallas.fori_loop
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_importing_loads_only_jax_and_starts_no_device():
    done = python("-c", PROBE, JAX_PLATFORMS="a platform that would fail to start")
    assert set(done.stdout.split()) - {"jax", "numpy"} == {"loopcost"}, done.stderr


def test_one_folder_alone_reads_jaxs_equations():
    loops = ROOT / "src/loopcost/loops"
    readers = {
        file.parent.name
        for file in loops.rglob("*.py")
        if re.search(r"\.primitive\b|\.params\b|Primitive\(|jax\.interpreters", file.read_text())
    }
    assert readers == {"_jax"}


def test_a_loop_that_is_not_recognized_is_an_error(monkeypatch):
    monkeypatch.setattr("jax.lax.scan", jax.jit(jax.lax.scan, static_argnums=(0, 3, 4)))
    with pytest.raises(NotImplementedError, match="does not recognize the loop"):
        loopcost.scan(lambda h, _: (2 * h, None), 1.0, length=3)
