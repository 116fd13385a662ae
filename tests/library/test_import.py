import itertools
import re

import jax
import pytest
from support import ROOT, python

import loopcost

PACKAGE = ROOT / "src/loopcost"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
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
    reading = re.compile(
        r"\.primitive\b|(eqn|call)\.params|Primitive\(|jax\.interpreters|source_info"
    )
    files = [file for file in PACKAGE.rglob("*.py") if reading.search(file.read_text())]
    assert {file.parent for file in files} == {PACKAGE / "_jax"}


def test_each_folder_imports_what_the_architecture_says():
    table = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", ARCHITECTURE.partition("\n## ")[0], re.M)
    folders = {init.parent.name for init in PACKAGE.glob("*/__init__.py")}
    assert {folder for folder, _ in table} == folders
    for folder, listed in table:
        source = "".join(file.read_text() for file in (PACKAGE / folder).rglob("*.py"))
        imported = set(re.findall(r"^\s*(?:from|import) loopcost\.(\w+)", source, re.M))
        assert (imported & folders) - {folder} == set(re.findall(r"`(\w+)`", listed)), folder


def test_neither_side_of_the_study_imports_the_other():
    sides = {"Runs": set(), "Reads": set()}
    for names, side in re.findall(r"^\| (`.*`) \| (Runs|Reads) \|", ARCHITECTURE, re.M):
        sides[side] |= set(re.findall(r"`(\w+)", names))
    for ours, theirs in itertools.permutations(sides.values()):
        files = [file for name in ours for file in (PACKAGE / "study").glob(f"{name}/*.py")]
        files += [file for name in ours for file in (PACKAGE / "study").glob(f"{name}.py")]
        source = "".join(file.read_text() for file in files)
        imports = re.findall(r"from loopcost\.study(?:\.(\w+)| import (.*))", source)
        assert imports and not theirs & set(re.findall(r"\w+", str(imports)))


def test_a_loop_that_is_not_recognized_is_an_error(monkeypatch):
    monkeypatch.setattr("jax.lax.scan", jax.jit(jax.lax.scan, static_argnums=(0, 3, 4)))
    with pytest.raises(NotImplementedError, match="does not recognize the loop"):
        loopcost.scan(lambda h, _: (2 * h, None), 1.0, length=3)
