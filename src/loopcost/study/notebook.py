"""A notebook's first call: check its parameters, measure if asked to, and load the results."""

import ast
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from loopcost.study import checking
from loopcost.study.parameters import DEVICES, PLATFORMS, Parameters, one_of

if TYPE_CHECKING:
    import pandas as pd


def begin(valid: Collection[str]) -> None:
    """Refuse an unknown parameter. papermill only warns, so look at the cell that it injected."""
    from IPython import get_ipython

    os.chdir(os.environ.get(checking.CHECKING_FROM, "."))  # Where papermill was run.
    shell = get_ipython()
    cells = [c for c in shell.user_ns["In"] if c.startswith("# Parameters\n")] if shell else []
    for name in re.findall(r"^(\S+) = ", cells[-1], re.MULTILINE) if cells else []:
        if name not in valid and not name.startswith("PAPERMILL_"):
            raise ValueError(f"unknown parameter {name!r}; valid ones are {', '.join(valid)}")


def use_device(device: str) -> None:
    """Choose JAX's platform before it is imported."""
    if (choice := DEVICES[one_of("device", device, DEVICES)]) != "auto":
        os.environ["JAX_PLATFORMS"] = PLATFORMS[choice]


def require_device(device: str) -> None:
    import jax

    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={device!r} was asked for, but JAX found none") from error
    if DEVICES[one_of("device", device, DEVICES)] not in ("auto", platform):
        raise ValueError(f"device={device!r} was asked for, but JAX found none")


def folder(name: str, value: object) -> Path:
    """The folder that a parameter names.

    `papermill -p` turns 0.10 and 007 into numbers. Such a value is matched with a folder that is
    there, and refused if that leaves it in doubt.
    """
    if isinstance(value, int | float):
        numeric = (path for path in Path().iterdir() if re.fullmatch(r"\d*\.?\d+", path.name))
        existing = [path for path in numeric if float(path.name) == value]
        if len(existing) == 1:
            return existing[0]
        if existing or isinstance(value, float):
            raise ValueError(
                f"{name} was read as the number {value}, which may not be the name that you typed; "
                f"give it with papermill's -r in place of -p, or start it with ./"
            )
    return Path(str(value)).expanduser()


def folders(value: object) -> list[Path]:
    """The folders in a list, in one name, or in text such as '["a", "b"]', "[a, b]" or "a,b"."""
    if isinstance(value, str) and not Path(value[:255]).expanduser().exists():
        try:
            items = ast.literal_eval(value) if "'" in value or '"' in value else None
        except (ValueError, SyntaxError):
            items = None
        value = items or [part.strip() for part in value.strip("[]").split(",")]
    given = value if isinstance(value, list | tuple) else [value]
    return [folder("runs", item) for item in given if item not in (None, "")]


def prepare(experiments: Sequence[str | Path], *, runs: object, **parameters: object) -> list[Path]:
    """The folders of the runs to show, after measuring if any parameter but `runs` is set.

    An empty list stands for the published runs.
    """
    import jax

    from loopcost.measure import store
    from loopcost.study.running import runner

    begin([*parameters, "runs"])
    jax.config.update("jax_platforms", "cpu")  # A GPU belongs to the measuring process alone.
    stored = folders(runs)
    if all(value is None for value in parameters.values()):
        return stored
    store.read_runs(*stored)  # A bad folder should stop the notebook before the long work.
    out = parameters.pop("out", None)
    chosen = Parameters.given(**parameters)
    # With no path in it, so that the notebook finds its run again in another checkout.
    tag = hashlib.sha256(repr((chosen.device, chosen.overrides)).encode()).hexdigest()[:6]
    usual = f"out/{Path(experiments[0]).stem}-{chosen.profile}-{tag}"
    place = folder("out", usual if out is None else out)
    if checking.CHECKING_FROM in os.environ:  # `loopcost check` needs the same times again.
        if not (place / store.HEADER).exists():
            raise ValueError(f"the run that this notebook made is not in {place}; put it back")
        return [place, *stored]
    print(f"Measuring into {place}")
    runner.measure(place, chosen, experiments, afresh=out is None)
    return [place, *stored]


def results(experiments: Sequence[str | Path], **parameters: object) -> "pd.DataFrame":
    """The results for a notebook to show. A later cell whose rows are missing shows a notice."""
    from loopcost.study.analysis import evidence
    from loopcost.study.display import missing

    found = evidence.load(*prepare(experiments, **parameters))
    missing.show_notices_in_every_cell()
    return found
