"""What the notebooks display besides plots. All of it is Markdown, which nbval can compare."""

import ast
import inspect
import math
import re
from collections.abc import Callable, Mapping
from importlib.metadata import version
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import display
from rich.console import Console
from rich.markdown import Markdown
from tabulate import tabulate

from loopcost.codegen.cards import card_of
from loopcost.measure import machine
from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds
from loopcost.measure.units import without_markup as plain
from loopcost.study.analysis import select
from loopcost.study.analysis.select import MissingError
from loopcost.study.display import captions, imports

SMALLEST_IN_TWO_PLACES = 0.005


def source(rows: pd.DataFrame) -> str:
    return plain(captions.source(rows))


def device(rows: pd.DataFrame) -> str:
    """A short name for the device of some measured rows, to follow "on"."""
    first = rows.iloc[0]
    if first.platform == "cpu":
        return "a CPU, interpreted" if first.get("interpreted") is True else "a CPU"
    card = card_of(first.device)
    return f"the {card.name}" if card else plain(first.device)


def told(row: pd.Series) -> str:
    """A measured ratio with its interval, and a flag if its A/A control failed."""
    if pd.isna(row.ratio):
        raise MissingError(f"{row.variant} has no baseline to be compared with.")
    ratio = str(Ratio(row.ratio, row.low, row.high))
    return ratio if row.steady else f"{ratio} [A/A control failed]"


def span(ratios: pd.Series) -> str:
    """The least and the most of some ratios, or the one if they are the same."""
    return " to ".join(dict.fromkeys(f"{end:.2f}×" for end in (ratios.min(), ratios.max())))


def _is_in_a_notebook() -> bool:
    return hasattr(get_ipython(), "kernel")


def text(markdown: str, **metadata: bool) -> None:
    if _is_in_a_notebook():
        display({"text/markdown": markdown}, metadata=metadata, raw=True)
    else:  # A reader has pasted the cell into a script.
        Console().print(Markdown(markdown))


def notice(error: Exception) -> str:
    return f"*Not shown: {plain(error)}*"


def check(holds: object, found: str) -> None:
    """Show what this run found, beside a claim that a rerun could make false.

    If it does not hold, say so.
    """
    if re.search(r"\bnan\b", found):
        raise MissingError("these runs lack a figure that it needs.")
    if holds:
        text(found)
    else:
        text(f"**Not so in this run.** {found}", contradicts=True)


def check_each_device(
    rows: pd.DataFrame, finding: Callable[[pd.DataFrame], tuple[object, str]]
) -> None:
    """`check` a claim about GPUs on each device. A CPU's figures are given, and deny nothing."""
    for _, own in rows.groupby("device", sort=False):
        try:
            holds, found = finding(case := select.first_case(own))
            check(holds or case.platform.iloc[0] == "cpu", f"On {device(case)}, {found}")
        except MissingError as error:
            text(notice(error))


def check_quietly(holds: object, found: str) -> None:
    """`check`, for numbers that a table has just shown. It speaks only if the claim fails."""
    if not holds:
        check(holds, found)


def failures(rows: pd.DataFrame) -> None:
    if found := select.failures(rows):
        text(f"*Left out: {plain(found)}*")


def _number(value: float, is_a_count: bool) -> str:
    size = abs(value)
    if 0 < size < SMALLEST_IN_TWO_PLACES:
        return np.format_float_positional(value, 1, fractional=False)
    return f"{value:,.{0 if is_a_count or size >= 100 else 1 if size >= 10 else 2}f}"


def markdown(rows: pd.DataFrame, caption: str) -> str:
    """A table. All but numbers is taken as text."""

    def cells(column: pd.Series) -> list[str]:
        if not pd.api.types.is_numeric_dtype(column):
            return ["–" if pd.isna(value) else plain(value) for value in column]
        whole = (column.dropna() % 1 == 0).all()
        return ["–" if pd.isna(value) else _number(value, whole) for value in column]

    columns = [cells(rows[name]) for name in rows]
    numeric = [all(re.match(r"[-+≈–\d]", cell) for cell in column) for column in columns]
    table = tabulate(
        dict(enumerate(columns)),
        [plain(name) for name in rows],
        "pipe",
        disable_numparse=True,
        colalign=["right" if flag else "left" for flag in numeric] if len(rows) else None,
    )
    return f"*{caption}*\n\n{table}"


def named_figures(found: Mapping[str, float]) -> pd.DataFrame:
    """A row for each figure, for `markdown`. Counts stand beside ratios, so each has its form."""
    numbers = (_number(value, isinstance(value, Integral)) for value in found.values())
    return pd.DataFrame({"what": list(found), "found": list(numbers)})


def table(rows: pd.DataFrame, caption: str, of: pd.DataFrame | None = None) -> None:
    """Show a table. `of` are the results that it was made from, whose source the caption gives."""
    text(markdown(rows, caption if of is None else f"{caption} {provenance(of)}"))
    if of is not None:
        failures(of)


def provenance(rows: pd.DataFrame) -> str:
    said = source(rows)
    sentence = f"{said[0].upper()}{said[1:]}."
    return (
        sentence
        if rows.steady.ne(False).all()
        else f"{sentence} An A/A control failed at some points."
    )


def race(rows: pd.DataFrame) -> None:
    """The table of `loopcost.race`. What follows "≈" varies, and notebooks/masks.cfg masks it."""

    def varying(form: Callable[[float], str], column: pd.Series) -> list[str]:
        return ["–" if pd.isna(value) else f"≈ {form(value)}" for value in column]

    # Over so few rounds, a variant's own median can lie on the other side of 1 from its ratio.
    first_s = next(iter(rows.seconds.dropna()), math.nan)
    shown = rows[["variant", "status"]].assign(
        time=varying(format_seconds, first_s * rows.ratio),
        ratio=varying("{:.2f}×".format, rows.ratio),
        memory=varying(format_bytes, rows.temp_bytes),
    )
    where = f"the CPU {plain(machine.processor())} with JAX {version('jax')}"
    how = "Each time is the first's, multiplied by a ratio taken within rounds."
    table(shown, f"A toy size, measured when this cell last ran, on {where}. {how}")


def listing(*parts: Callable[..., object] | Path) -> None:
    """The source of the very code that runs: a file, or parts of one module with their imports."""
    code = "\n\n".join(
        p.read_text("utf-8") if isinstance(p, Path) else inspect.getsource(p) for p in parts
    )
    if not isinstance(parts[0], Path) and (module := inspect.getmodule(parts[0])):
        code = imports.added_to(code, inspect.getsource(module), module.__name__)
    _as_python(code)


def functions_in(script: Path, *names: str) -> None:
    """Some functions of a script, with their imports. The script is not run."""
    whole = script.read_text("utf-8")
    defined = {n.name: n for n in ast.parse(whole).body if isinstance(n, ast.FunctionDef)}
    code = "\n\n\n".join(ast.get_source_segment(whole, defined[name]) or "" for name in names)
    _as_python(imports.added_to(code, whole))


def _as_python(code: str) -> None:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    text(f"{fence}python\n{code.rstrip()}\n{fence}")


def excerpt(code: str) -> None:
    """Lines of a compiler's output. They are from a run, so no fence could be trusted to hold."""
    text("\n".join(f"    {line}" for line in code.splitlines()))
