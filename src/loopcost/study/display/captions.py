"""Where some rows come from, in plain text: their kind, their device, and their code."""

import pandas as pd

from loopcost.study.analysis import evidence


def _of_a_run(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    if first.kind == "measured":
        words = [f"measured on {first.device}"]
        if first.platform == "cpu":
            words = ["measured on a CPU", first.device]
        if "interpreted" in rows and rows.interpreted.eq(True).any():
            words.append("interpreted")
        elif rows.backend.notna().any():
            words.append("through " + " and ".join(rows.backend.dropna().unique()))
        if first.get("borrowed"):
            words.append("in a published run")
    else:
        *others, last = sorted(set(rows.device))
        compiled = f"compiled for the {', '.join(others) + ' and ' if others else ''}{last}"
        words = [compiled if first.kind == "compiled" else f"predicted from code {compiled}"]
    return ", ".join([*words, f"JAX {first.jax}"])


def _age(rows: pd.DataFrame) -> str:
    """Words for how old these rows are.

    There are none if today's code makes the very same programs.
    """
    verdicts, day = evidence.commits_by_verdict(rows), rows.when.max().partition("T")[0]

    def at(commits: set[str]) -> str:
        named = " and ".join(sorted(filter(None, commits)))
        return f"at commit {named}" if named else f"on {day}"  # An installed package has no commit.

    if "changed" in verdicts:
        return f", {at(verdicts['changed'])}, and the program has changed since"
    if rows.is_the_readers.any():  # A run holds no path, so a reader's file cannot be found again.
        return f", with the code as it was on {day}"
    if "outdated" in verdicts:
        return f", {at(verdicts['outdated'])}, by code that has been edited since"
    if "unchecked" in verdicts:
        return f", {at(verdicts['unchecked'])}, not checked against today's code"
    return ""


def source(rows: pd.DataFrame, with_its_age: bool = True) -> str:
    """Words for the kind, device and version of some rows. What a thread reported is left out."""
    runs = (run for _, run in rows.groupby("run", sort=False))
    return "; ".join(_of_a_run(run) + (_age(run) if with_its_age else "") for run in runs)
