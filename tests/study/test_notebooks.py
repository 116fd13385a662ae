"""The notebooks, run by plain papermill from another folder."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, python

import loopcost
from loopcost.study import notebook, user_file
from loopcost.study.parameters import Parameters

NOT_INSTALLED = """
from importlib import metadata

def from_name(name, found=metadata.Distribution.from_name):
    return found("no-such-package" if name == "loopcost" else name)

metadata.Distribution.from_name = from_name
"""


def papermill(name, folder, *options, **parameters):
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    path = ROOT / "notebooks" / f"{name}.ipynb"
    return python("-m", "papermill", path, "out.ipynb", *options, *flags, cwd=folder)


def outputs(folder):
    cells = json.loads((folder / "out.ipynb").read_text())["cells"]
    return [output for cell in cells for output in cell.get("outputs", []) if "data" in output]


def figures(folder):
    """In order, each with its files."""
    drawn = (output["metadata"] for output in outputs(folder) if "files" in output["metadata"])
    return {metadata["name"]: metadata["files"] for metadata in drawn}


def said(folder):
    return "\n".join("".join(output["data"].get("text/markdown", "")) for output in outputs(folder))


def test_lists_given_as_text_are_measured_into_a_folder_named_like_a_number(tmp_path):
    (tmp_path / "0.10").mkdir()
    done = papermill(
        "pallas_loop",
        tmp_path,
        profile="smoke",
        sizes="[128, 384]",
        unrolls="2,5",
        columns=16,
        out="0.10",
    )
    assert done.returncode == 0, done.stderr
    table = loopcost.results(tmp_path / "0.10")
    assert (set(table["T"]), set(table["columns"])) == ({128, 384}, {16})
    assert set(table.query("sweep == 'unroll'").unroll) == {1, 2, 5}
    assert "T=384" in (tmp_path / "out.ipynb").read_text()


@pytest.mark.slow
def test_the_readers_own_transformer_and_scan(tmp_path):
    sizes = {"layers": 2, "width": 24, "length": 12, "batch": 3, "sizes": 2}
    variant = f"{ROOT}/examples/my_scan.py:saving_products"
    done = papermill("universal_transformer", tmp_path, profile="smoke", variant=variant, **sizes)
    assert done.returncode == 0, done.stderr
    table = loopcost.results(*(tmp_path / "out").iterdir())
    shapes = table[["layers", "width", "length", "batch", "status"]].drop_duplicates()
    assert shapes.values.tolist() == [[2, 24, 12, 3, "ok"]]
    assert "yours: saving_products unroll=2" in set(table.variant)
    shown = figures(tmp_path)
    assert list(shown)[:2] == ["your-variant-by-depth", "your-variant-by-unroll"]
    for name in ("transformer-slowdown-by-depth", "transformer-by-unroll"):
        assert "yours: saving_products" in shown[name]["csv"]
    assert "def saving_products" in said(tmp_path) and "At n=2, your scan" in said(tmp_path)


@pytest.mark.slow
def test_showing_a_stored_run_starts_no_worker_and_changes_no_file(tmp_path):
    run = shutil.copytree(ROOT / "results/cpu-jax-0.12.1", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.iterdir()}
    spy = "import sys\nif 'running.worker' in ' '.join(sys.orig_argv): open('worker', 'w')"
    (tmp_path / "sitecustomize.py").write_text(spy)
    line = "-m", "papermill", ROOT / "notebooks/small_loops.ipynb", "out.ipynb", "-p", "runs", "run"
    done = python(*line, cwd=tmp_path, path=f"{tmp_path}:{ROOT / 'src'}")
    assert done.returncode == 0, done.stderr
    assert "easured on a CPU" in said(tmp_path)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    assert not (tmp_path / "worker").exists()


def test_a_number_that_names_no_folder_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert notebook.folder("out", 2026) == Path("2026")
    with pytest.raises(ValueError, match="papermill's -r"):
        notebook.folder("out", 0.1)


@pytest.mark.slow
def test_the_halting_chapter_at_the_readers_sizes(tmp_path):
    done = papermill("halting", tmp_path, profile="smoke", width=8, sizes=4, unrolls=1)
    assert done.returncode == 0, done.stderr
    table = loopcost.results(*(tmp_path / "out").iterdir())
    assert (set(table.width), set(table.steps), set(table.status)) == ({8}, {1, 4}, {"ok"})
    assert "halting-by-steps" in figures(tmp_path)


@pytest.mark.slow
def test_the_readers_own_kernel_comes_first_and_its_notebook_passes_nbval(tmp_path):
    shutil.copy(ROOT / "examples/my_kernel.py", tmp_path)
    done = papermill("pallas_loop", tmp_path, profile="smoke", kernel="my_kernel.py:build")
    assert done.returncode == 0, done.stderr
    shown = list(figures(tmp_path))
    assert shown[:2] == ["your-kernel-by-length", "your-kernel-by-unroll"]
    assert {"pallas-slowdown-by-length", "pallas-slowdown-by-unroll"} <= set(shown)
    text = said(tmp_path)
    assert "def build(loop, T)" in text and re.search(r"Your kernel, .*interpreted", text)
    yours, _, ours = text.partition("All that follows is about the thread's kernel")
    assert re.search(r"At T=1,024, your `fori_loop` (is|shows)", yours) and "T=256 |" in yours
    assert re.search(r"JAX [\d.]+, 20\d\d-\d\d-\d\d", yours) and "published" not in yours
    assert "in a published run" in ours and "ot shown" not in text

    moved = tmp_path / "another checkout"
    moved.mkdir()
    for name in ("out", "out.ipynb", "my_kernel.py"):
        shutil.move(tmp_path / name, moved)
    notebook = (moved / "out.ipynb").read_text()
    (moved / "wrong.ipynb").write_text(notebook.replace("closed form 136.0", "closed form 137.0"))
    done = python("-m", "loopcost", "check", "out.ipynb", "wrong.ipynb", cwd=moved)
    failed = re.findall(r"^FAILED (\w+)", done.stdout, re.M)
    assert (done.returncode, failed) == (1, ["wrong"]), done.stdout


def test_a_misspelt_parameter_in_a_windows_file_stops_at_once(tmp_path):
    (tmp_path / "p.yaml").write_bytes(b"\xef\xbb\xbfprofile: smoke\r\n\r\nsize: [256]\r\n")
    done = papermill("pallas_loop", tmp_path, "-f", "p.yaml")
    assert "unknown parameter 'size'; valid ones are profile, device, sizes" in done.stderr
    assert not (tmp_path / "out").exists()


OWN_LOOP = """
from __future__ import annotations
import os
os.environ["JAX_ENABLE_X64"] = "1"
import dataclasses, pickle
import jax, jax.numpy as jnp
from .sizes import STEPS

@dataclasses.dataclass
class Config:
    steps: int

def build():
    n = pickle.loads(pickle.dumps(Config(STEPS))).steps
    step = lambda h, _: (h + jnp.zeros(()).itemsize / 4, None)
    return lambda x: jax.lax.scan(step, x, length=n)[0], (2.0,)
"""


@pytest.mark.slow
def test_your_own_loop_is_loaded_as_python_would(tmp_path):
    (tmp_path / "mine").mkdir()
    for name, text in {"__init__": "", "sizes": "STEPS = 20", "loop": OWN_LOOP}.items():
        (tmp_path / "mine" / f"{name}.py").write_text(text)
    done = papermill("your_loop", tmp_path, loop="mine/loop.py:build", memory="2GiB", budget=1)
    assert done.returncode == 0, done.stderr
    cells = json.loads((tmp_path / "out.ipynb").read_text())["cells"]
    assert cells[-1]["outputs"][0]["text"] == ["42.\n"]


def test_a_file_that_exits_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "a script.py").write_text("import sys; sys.exit(0)")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.path", list(sys.path))
    with pytest.raises(ValueError, match=r"called sys\.exit"):
        user_file.load("~/a script.py:build")
    assert notebook.folders("~/a, 0.10") == [tmp_path / "a", Path("0.10")]


@pytest.mark.parametrize("value", ["[128, 256]", "128,256", "128 256", "(128, 256,)", [128, 256]])
def test_lists_as_people_type_them(value):
    assert Parameters(sizes=value).sizes == (128, 256)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("64 128", (64, 128)),
        ("100 400", (100, 400)),
        ("[100,400]", (100, 400)),
        ("[65, 536]", (65, 536)),
        ("1\u202f024 65\u00a0536", (1024, 65536)),
    ],
)
def test_sizes_that_can_be_read_in_only_one_way(text, sizes):
    assert Parameters(sizes=text).sizes == sizes


@pytest.mark.parametrize("name", ["pallas_loop", "universal_transformer"])
@pytest.mark.slow
def test_a_chapter_runs_in_a_checkout_that_is_not_installed(tmp_path, name):
    (tmp_path / "sitecustomize.py").write_text(NOT_INSTALLED)
    line = "-m", "papermill", f"notebooks/{name}.ipynb", tmp_path / "out.ipynb"
    done = python(*line, cwd=ROOT, path=f"{tmp_path}:src")
    assert done.returncode == 0 and figures(tmp_path), done.stderr


def test_words_as_people_type_them():
    assert Parameters(" Full", "GPU", dtype="BF16") == Parameters("full", "gpu", dtype="bfloat16")
    assert Parameters(dtype="fp16", unrolls="64,128") == Parameters(
        dtype="float16", unrolls=[64, 128]
    )


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ("[2, x]", "whole numbers"),
        (2.5, "whole numbers"),
        ("[]", "whole numbers"),
        (True, "whole numbers"),
    ]
    + [
        (text, "ambiguous")
        for text in ("1,024", "16,384", "[1,024, 2,048]", "8,192 16,384", "262,144", "8,512")
    ]
    + [(text, "ambiguous") for text in ("1 024", "[65,536]", "256 65 536", "262 144", "2 500")],
)
def test_bad_lists_are_refused(sizes, cause):
    with pytest.raises(ValueError, match=cause):
        notebook.prepare(["tile"], runs=None, sizes=sizes)
