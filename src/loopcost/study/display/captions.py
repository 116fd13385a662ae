"""Where some rows come from, in plain text: their kind, device, JAX, date and commit."""

import pandas as pd


def _kind_and_device(rows: pd.DataFrame) -> list[str]:
    first = rows.iloc[0]
    if first.kind != "measured":
        *others, last = sorted(set(rows.device))
        compiled = f"compiled for the {', '.join(others) + ' and ' if others else ''}{last}"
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
    """Words for each run that the rows are from. What a thread reported is left out."""
    return "; ".join(
        ", ".join([*_kind_and_device(run), f"JAX {run.jax.iloc[0]}", *(_when(run) * dated)])
        for _, run in rows.groupby("run", sort=False)
    )
