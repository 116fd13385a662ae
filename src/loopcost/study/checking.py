"""Copies of the notebooks in a reader's own folder, and nbval's check of them."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from loopcost import shipped

CHECKING_FROM = "LOOPCOST_CHECKING_FROM"
"""Set for a notebook that is being checked, to the folder that the command was given in. Fresh
timings would never match the stored ones, so the notebook then reads its run and measures none."""


def copy(folder: Path) -> Iterator[str]:
    """Says what became of each file. One that is there already is never replaced."""
    for file in [
        *sorted(shipped.NOTEBOOKS.glob("*.ipynb")),
        *sorted(shipped.EXAMPLES.glob("*.py")),
    ]:
        target = folder / file.parent.name / file.name
        target.parent.mkdir(parents=True, exist_ok=True)
        yield f"kept {target}" if target.exists() else f"wrote {shutil.copyfile(file, target)}"


def check(notebooks: Sequence[Path], options: Sequence[str] = ()) -> int:
    """pytest's exit status."""
    if importlib.util.find_spec("nbval") is None:
        raise ValueError("checking needs nbval: install loopcost's check extra")
    if absent := [path for path in notebooks if not path.exists()]:
        raise ValueError(f"there is no {absent[0]}")
    masks = f"--nbval-sanitize-with={shipped.NOTEBOOKS / 'masks.cfg'}"
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", masks]
    variables = os.environ | {CHECKING_FROM: str(Path.cwd()), "JAX_PLATFORMS": "cpu"}
    command += [*options, *map(str, notebooks)]
    return subprocess.run(command, env=variables).returncode
