"""Advice for a terminal and for a notebook."""

import base64
import io
import textwrap
from collections.abc import Callable
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """`Advice.table`, as text."""

    def shown(form: Callable[[float], str], value: float) -> str:
        return "" if pd.isna(value) else form(value)

    def why_no_time(status: str) -> str:
        return "fits" if status == "ok" else status

    rows = pd.DataFrame(
        {
            "setting": f"{row.setting} ←" if row.best else row.setting,
            "time": shown(format_seconds, row.seconds) or why_no_time(row.status),
            "speed-up": "" if pd.isna(row.speedup) else str(Ratio(row.speedup, row.low, row.high)),
            "memory": shown(format_bytes, row.temp_bytes),
            "compile": shown(format_seconds, row.compile_s),
        }
        for row in table.itertuples()
    )
    if (table.kind == "measured").all():
        return rows
    kinds = {
        "time": "predicted time",
        "speed-up": "predicted speed-up",
        "memory": "compiled memory",
    }
    return rows.drop(columns="compile").rename(columns=kinds)


def plot(table: pd.DataFrame, limit_bytes: float | None) -> Figure:
    """Time against memory for the rows of `Advice.table` that have a time."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, timed = figure.subplots(), table.dropna(subset="seconds")
    if timed.empty:
        return figure
    timed = timed.assign(kib=timed.temp_bytes.clip(lower=1) / 1024, ms=timed.seconds * 1e3)
    for family, rows in timed.groupby("family"):
        axes.plot(rows.kib, rows.ms, "o", label=family)
    best = timed[timed.best.astype(bool)]
    axes.plot(best.kib, best.ms, "o", ms=13, mfc="none", color="black", label="advised")
    if limit_bytes and limit_bytes < 100 * timed.temp_bytes.max():
        axes.axvline(limit_bytes / 1024, color="grey", ls=":", label="limit")
    axes.set(xscale="log", yscale="log", xlabel="compiled temporary memory (KiB)")
    axes.set_ylabel(f"{timed.kind.iloc[0]} time per call (ms)")
    axes.legend(frameon=False)
    return figure


def as_text(verdict: str, code: str | None, diagnosis: str, table: pd.DataFrame) -> str:
    """What to do comes last, where a terminal leaves it in view."""
    prose = [textwrap.fill(words, 88) for words in (diagnosis, verdict)]
    parts = [readable(table).to_string(index=False), *prose, code and textwrap.indent(code, "    ")]
    return "\n\n".join(filter(None, parts))


def as_html(prose: str, code: str | None, figure: Figure, table: pd.DataFrame) -> str:
    parts = [f"<p>{escape(prose)}</p>"]
    if code:
        parts.append(f"<pre>{escape(code)}</pre>")
    if table.seconds.notna().any():
        png = io.BytesIO()
        figure.savefig(png, format="png")
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        parts.append(f'<img src="{source}" alt="Time against memory for each candidate">')
    return "".join(parts) + readable(table).to_html(index=False, border=0)
