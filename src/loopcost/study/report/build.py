"""Execute the notebooks with papermill, and write a report without harming what else is there."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat

from loopcost import shipped
from loopcost.measure import builds, store
from loopcost.measure.files import write_whole
from loopcost.measure.privacy import without_home
from loopcost.study import checking
from loopcost.study.report import page

MANIFEST = ".loopcost-report.json"
"""The digests of the files that the last report wrote."""


def papermill(file: Path, parameters: Mapping[str, object]) -> None:
    # papermill reads braces in a path as a template, so it is given bare names.
    command = [sys.executable, "-m", "papermill", "--no-progress-bar", file.name, file.name]
    if parameters:
        command += ["--parameters_yaml", json.dumps(parameters, ensure_ascii=False)]
    env = checking.environment_for_notebooks()
    done = subprocess.run(command, capture_output=True, text=True, cwd=file.parent, env=env)
    if done.returncode:
        raise ValueError(f"{file.name} failed: {done.stderr.strip().splitlines()[-1]}")
    # A warning names the file that it came from, and readers send us their reports.
    file.write_text(without_home(file.read_text("utf-8")), "utf-8")


def _execute_on_runs(folder: Path, runs: Sequence[str], name: str) -> str:
    """Write a notebook to `folder` with its analysis run again, and return the file's name.

    A cell tagged "live" reads no run, so it keeps its published output. Nothing is then timed, and
    notebooks may run side by side.
    """
    file, notebook = folder / f"{name}.ipynb", nbformat.read(shipped.NOTEBOOKS / f"{name}.ipynb", 4)
    live = {cell.id: cell for cell in notebook.cells if "live" in cell.metadata.get("tags", [])}
    notebook.cells = [
        nbformat.v4.new_raw_cell(id=cell.id) if cell.id in live else cell for cell in notebook.cells
    ]
    nbformat.write(notebook, file)
    papermill(file, {"runs": runs})
    notebook = nbformat.read(file, 4)
    notebook.cells = [live.get(cell.id, cell) for cell in notebook.cells]
    nbformat.write(notebook, file)
    return file.name


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _written(out: Path) -> dict[str, str]:
    return dict(json.loads((out / MANIFEST).read_bytes())) if (out / MANIFEST).exists() else {}


def require_ours(out: Path, figures: Sequence[str] = ()) -> None:
    """Refuse to replace a file that a report did not write, or that has been edited since."""
    written = _written(out)
    for name in [
        "index.html",
        *(f"notebooks/{chapter}.ipynb" for chapter in page.CHAPTERS),
        *figures,
    ]:
        if (out / name).exists() and written.get(name) != _digest((out / name).read_bytes()):
            raise ValueError(
                f"a report would replace {out / name}, which loopcost did not write or which has "
                "been edited; move it, or choose another folder"
            )


def _copied(runs: Sequence[store.Run], to: Path) -> list[str]:
    """A notebook shows its parameters, so it is given copies of the runs, by relative paths."""
    names = [f"runs/{run.name.strip('/')}" for run in runs]
    for name, run in zip(names, runs, strict=True):
        (to / name).mkdir(parents=True, exist_ok=True)
        for file in (store.HEADER, store.POINTS):
            if (run.folder / file).exists():
                shutil.copyfile(run.folder / file, to / name / file)
    return names


def report(runs: Sequence[store.Run], out: Path, progress: Callable[[str], None]) -> Path:
    """Write `out/index.html`, with its notebooks and figures. With no runs, of the published."""
    require_ours(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folders = _copied(runs, Path(name))
        with ThreadPoolExecutor(builds.builders()) as pool:
            for file in pool.map(partial(_execute_on_runs, Path(name), folders), page.CHAPTERS):
                progress(f"executed {file}")
        rendered = page.render(Path(name), out)
        files = {f"notebooks/{path.name}": path.read_bytes() for path in Path(name).glob("*.ipynb")}
    files |= {f"figures/{name}": png for name, png in rendered.figures.items()}
    files["index.html"] = rendered.html.encode()
    require_ours(out, list(files))
    earlier = _written(out)
    manifest = json.dumps({name: _digest(content) for name, content in files.items()}, indent=1)
    files[MANIFEST] = manifest.encode()
    write_whole({out / name: content for name, content in files.items()})
    for stale, digest in earlier.items():
        old = out / "figures" / Path(stale).name
        if stale not in files and old.is_file() and _digest(old.read_bytes()) == digest:
            old.unlink()
    return out / "index.html"
