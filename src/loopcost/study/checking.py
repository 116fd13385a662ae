"""Copies of the notebooks in a reader's own folder, and nbval's check of them."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from loopcost import shipped
from loopcost.measure.files import write_whole

CHECKING_FROM = "LOOPCOST_CHECKING_FROM"
"""Set for a notebook that is being checked, to the folder that the command was given in. Fresh
timings would never match the stored ones, so the notebook then reads its run and measures none."""
TO_CHECK = "LOOPCOST_TO_CHECK"
"""The notebooks that pytest is to collect, as JSON."""


def copy(folder: Path) -> Iterator[str]:
    """Copy the shipped files into a folder, and say what became of each. None is ever replaced."""
    for file in [
        *sorted(shipped.NOTEBOOKS.glob("*.ipynb")),
        *sorted(shipped.EXAMPLES.glob("*.py")),
        *sorted(shipped.BENCHMARKS.glob("*.py")),
    ]:
        target = folder / file.parent.name / file.name
        if os.path.lexists(target):
            yield f"kept {target}"
        else:
            write_whole({target: file.read_bytes()})
            yield f"wrote {target}"


def _notebooks_in(path: Path) -> list[Path]:
    """A notebook, or those in a folder at any depth. Jupyter's backups are in hidden folders."""
    if not path.exists():
        raise ValueError(f"there is no {path}")
    if not path.is_dir():
        if path.suffix != ".ipynb":
            raise ValueError(f"{path} is neither a notebook nor a folder")
        return [path.parent.resolve() / path.name]
    found = [
        path.resolve() / relative
        for relative in (file.relative_to(path) for file in sorted(path.rglob("*.ipynb")))
        if not any(part.startswith(".") or part == "site-packages" for part in relative.parts)
    ]
    if not found:
        raise ValueError(f"there is no notebook in {path}")
    return found


def pytest_ignore_collect(collection_path: Path) -> bool:
    """Tell pytest to collect only the notebooks that were named.

    This module is also its plugin.

    On its command line, pytest would read the brackets in "run [1]/a.ipynb" as a test's parameters.
    """
    notebooks = map(Path, json.loads(os.environ[TO_CHECK]))
    return not any(notebook.is_relative_to(collection_path) for notebook in notebooks)


def environment_for_notebooks() -> dict[str, str]:
    """They run on the CPU, and in another folder, where `PYTHONPATH=src` would lead nowhere."""
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    if search_path := variables.get("PYTHONPATH"):
        entries = (Path(entry).absolute() for entry in search_path.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(map(str, entries))
    return variables


def check(paths: Sequence[Path], options: Sequence[str] = ()) -> int:
    """Run the notebooks, and no other file, under nbval. Returns pytest's exit status."""
    if importlib.util.find_spec("nbval") is None:
        raise ValueError("checking needs nbval: install loopcost's check extra")
    notebooks = [notebook for path in paths for notebook in _notebooks_in(path.expanduser())]
    above_all = os.path.commonpath([notebook.parent for notebook in notebooks])
    command = [sys.executable, "-P", "-m", "pytest", "--nbval", "--nbval-current-env"]
    command += [f"--nbval-sanitize-with={shipped.NOTEBOOKS / 'masks.cfg'}", "-p", __name__]
    # pytest would otherwise obey a configuration beside them, and import a conftest.py.
    command += ["-c", os.devnull, "--rootdir=.", "--noconftest", "-p", "no:python"]
    command += ["-p", "no:cacheprovider", *options, "."]
    variables = environment_for_notebooks() | {CHECKING_FROM: str(Path.cwd())}
    variables[TO_CHECK] = json.dumps(list(map(str, notebooks)))
    return subprocess.run(command, cwd=above_all, env=variables).returncode
