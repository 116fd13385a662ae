"""Execute the notebooks with papermill, and write a report without harming what else is there."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from loopcost import shipped
from loopcost.measure import store, verdicts
from loopcost.measure.privacy import without_home
from loopcost.study.report import page

MANIFEST = ".loopcost-report.json"
"""The digests of the files that the last report wrote."""


def execute(
    names: Sequence[str],
    folder: Path,
    parameters: Mapping[str, object],
    report: Callable[[str], None],
) -> None:
    """Write each notebook, executed, to `folder`. One runs at a time, because each times a race."""
    options = (
        ["--parameters_yaml", json.dumps(parameters, ensure_ascii=False)] if parameters else []
    )
    for name in names:
        # papermill reads braces in a path as a template, so it is given bare names.
        file = shutil.copyfile(shipped.NOTEBOOKS / f"{name}.ipynb", folder / f"{name}.ipynb").name
        command = [sys.executable, "-m", "papermill", "--no-progress-bar", file, file, *options]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env)
        if done.returncode:
            raise ValueError(f"{file} failed: {done.stderr.strip().splitlines()[-1]}")
        # A warning names the file that it came from, and readers send us their reports.
        (folder / file).write_text(without_home((folder / file).read_text("utf-8")), "utf-8")
        report(f"executed {file}")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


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
        if (out / name).exists() and written.get(name) != _digest(out / name):
            raise ValueError(
                f"a report would replace {out / name}, which loopcost did not write or which has "
                "been edited; move it, or choose another folder"
            )


def _copied(runs: Sequence[store.Run], kept: Sequence[Mapping[str, str]], to: Path) -> list[str]:
    """A notebook shows its parameters, so it is given copies of the runs, by relative paths."""
    names = [f"runs/{run.name.strip('/')}" for run in runs]
    for name, run, entries in zip(names, runs, kept, strict=True):
        (to / name).mkdir(parents=True, exist_ok=True)
        for file in (store.HEADER, store.POINTS):
            if (run.folder / file).exists():
                shutil.copyfile(run.folder / file, to / name / file)
        (to / name / store.VERDICTS).write_bytes(verdicts.encode(entries))
    return names


def report(
    runs: Sequence[store.Run],
    verdicts_of_runs: Sequence[Mapping[str, str]],
    out: Path,
    progress: Callable[[str], None],
) -> Path:
    """Write `out/index.html`, with its notebooks and figures. With no runs, of the published."""
    require_ours(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folders = _copied(runs, verdicts_of_runs, Path(name))
        execute(page.CHAPTERS, Path(name), {"runs": folders}, progress)
        rendered = page.render(Path(name))
        files = {f"notebooks/{path.name}": path.read_bytes() for path in Path(name).glob("*.ipynb")}
    files |= {f"figures/{name}": png for name, png in rendered.figures.items()}
    files["index.html"] = rendered.html.encode()
    require_ours(out, list(files))
    for stale, digest in _written(out).items():
        old = out / "figures" / Path(stale).name
        if stale not in files and old.is_file() and _digest(old) == digest:
            old.unlink()
    for name, content in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    (out / MANIFEST).write_text(json.dumps({name: _digest(out / name) for name in files}, indent=1))
    return out / "index.html"
