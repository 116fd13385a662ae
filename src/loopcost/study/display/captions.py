"""Where some rows come from, in plain text: their kind, device, JAX, date and commit."""

from collections.abc import Iterable

import pandas as pd


def _listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _kind_and_device(rows: pd.DataFrame) -> list[str]:
    first = rows.iloc[0]
    if first.kind != "measured":
        compiled = f"compiled for the {_listed(sorted(set(rows.device)))}"
        return [compiled if first.kind == "compiled" else f"predicted from code {compiled}"]
    words = [f"measured on {'a CPU, ' if first.platform == 'cpu' else ''}{first.device}"]
    if "interpreted" in rows and rows.interpreted.eq(True).any():
        words.append("interpreted")
    elif rows.backend.fillna("").ne("").all():
        words.append("through " + " and ".join(rows.backend.unique()))
    return [*words, "in a published run"] if first.borrowed else words


def _when(rows: pd.DataFrame) -> list[str]:
    """The day of the last point, and each commit. An installed package has no commit."""
    day, commits = rows.when.max().partition("T")[0], sorted(rows.commit.dropna().unique())
    return [day, f"commit {' and '.join(commits)}"] if commits else [day]


def source(rows: pd.DataFrame, dated: bool = True) -> str:
    """Words for each run that the rows are from. Runs that differ only in their JAX share them."""
    versions: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for _, run in rows.groupby("run", sort=False):
        about = ", ".join(_kind_and_device(run)), tuple(_when(run) if dated else ())
        versions.setdefault(about, []).append(run.jax.iloc[0])
    return "; ".join(
        ", ".join([device, f"JAX {_listed(dict.fromkeys(jax))}", *when])
        for (device, when), jax in versions.items()
    )
