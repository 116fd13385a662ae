"""Installed outside the checkout, the package measures and makes a report."""

import ast
import graphlib
import re
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT, python

from loopcost.measure import store
from loopcost.study.report import build


@pytest.mark.slow
def test_a_wheel_measures_and_makes_a_report_from_an_empty_folder(tmp_path):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    site, empty = tmp_path / "site", tmp_path / "private-name"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    empty.mkdir()

    def loopcost(*words):
        done = python("-m", "loopcost", *words, cwd=empty, path=site, HOME=str(empty))
        assert done.returncode == 0, done.stderr
        return done.stdout

    (empty / "examples").mkdir()
    (empty / "examples/my_scan.py").write_text("mine")
    assert "kept examples/my_scan.py" in loopcost("copy")
    assert (empty / "notebooks/your_loop.ipynb").exists()
    assert "harness trial=1" in loopcost("measure", "--dry-run", "--only", "benchmarks/harness.py")
    loop = "--loop", "examples/my_loop.py:build"
    loopcost("measure", "--profile", "smoke", *loop, "--only", "small_loops", "--out", "rep{v2}")
    stored = {path: path.read_bytes() for path in (empty / "rep{v2}").iterdir()}
    html = Path(loopcost("report", "rep{v2}", "--out", "rep{v2}").splitlines()[-1]).read_text()

    results = store.read_points(empty / "rep{v2}")
    assert {result.experiment for result in results} == {"own_loop", "small_loops"}
    assert {result.commit for result in results} == {None}, "the checkout was used"
    assert {record.status for result in results for record in result.records} == {"ok"}
    assert store.read_header(empty / "rep{v2}")["started"] in html and "nan×" not in html
    assert {path: path.read_bytes() for path in stored} == stored
    written = [path for path in (empty / "rep{v2}").rglob("*") if path.is_file()]
    assert [path.name for path in written if b"private-name" in path.read_bytes()] == []
    for kind in ("png", "svg", "csv"):
        assert (empty / f"rep{{v2}}/figures/small-loops-by-unroll.{kind}").exists()

    build.require_ours(empty / "rep{v2}")
    (empty / "rep{v2}/notebooks/methods.ipynb").write_text("my own edits")
    with pytest.raises(ValueError, match=r"methods\.ipynb, which loopcost did not write"):
        build.require_ours(empty / "rep{v2}")


@pytest.mark.parametrize("name", ["index.html", "notebooks/summary.ipynb"])
def test_a_report_replaces_nothing_of_the_users(tmp_path, name):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="did not write"):
        build.report([], tmp_path, print)
    assert (tmp_path / name).read_text() == "mine"


def import_graph():
    """The modules of the package that each one imports."""
    package = ROOT / "src/loopcost"

    def imported(file):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield node.module
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)

    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    by_module = {"loopcost." + name[:-3].replace("/", "."): name for name in files}
    return {
        name: {by_module[module] for module in imported(file) if module in by_module}
        for name, file in files.items()
    }


def test_imports_have_no_circle():
    graph = import_graph()
    assert "tuning/display.py" in graph["tuning/advice.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_side_that_runs_and_the_side_that_reads_meet_only_at_the_store():
    graph = import_graph()
    runs = {
        file
        for file in graph
        if file.startswith(("study/running", "study/experiments", "study/guard"))
    }
    reads = {f for f in graph if f.startswith(("study/analysis", "study/display", "study/report"))}

    def reached(files):
        more = files.union(*(graph[file] for file in files))
        return files if more == files else reached(more)

    assert not reached(runs) & reads and not reached(reads) & {*runs, "measure/writer.py"}
    assert "measure/store.py" in reached(runs) & reached(reads)


def test_every_requirement_is_pinned_and_no_pin_names_a_registry():
    pins = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines()]
    assert all(re.fullmatch(r"==[\w.]+", str(pin.specifier)) and not pin.url for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [project["project"]["dependencies"], project["build-system"]["requires"]]
    groups += project["project"]["optional-dependencies"].values()
    for wanted in (Requirement(line) for group in groups for line in group):
        versions = [str(pin.specifier)[2:] for pin in pins if pin.name == wanted.name]
        assert versions and all(map(wanted.specifier.contains, versions)), f"{wanted}: make pins"


def test_the_pins_are_the_versions_of_the_published_run():
    pinned = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    versions = store.read_header(ROOT / "results/cpu-jax-0.12.1")["machine"]["versions"]
    assert set(versions.items()) <= set(pinned)
