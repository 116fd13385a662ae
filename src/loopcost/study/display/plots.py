"""The study's figures, as functions of a DataFrame. Curves and points carry their own labels."""

import itertools
import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loopcost.study.analysis import fusing, select
from loopcost.study.analysis.standings import LOOPCOST_SCAN
from loopcost.study.analysis.two_loops import ON_THE_STEP
from loopcost.study.display import alt_text
from loopcost.study.display.chart import SMALLEST_FONT_PT, Chart, readable, wrapped
from loopcost.workloads.catalogue import (
    BLACK,
    BLUE,
    FAMILIES,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    VERMILION,
    YOUR_COLOUR,
    YOURS,
)

COLOURS = {label: family.colour for label, family in FAMILIES.items()}
COLOURS |= {"fori_loop": VERMILION, "loopcost fori_loop": BLUE, "float32 scalar": GREEN}
COLOURS |= {ON_THE_STEP: COLOURS["jax.checkpoint"], YOURS: YOUR_COLOUR, "fuse": BLUE}
COLOURS |= {"fori_loop, timed": ORANGE, "fori_loop in the thread": BLACK}
COLOURS |= {"fori_loop, predicted again": GREEN, "transformer": BLUE}
COLOURS |= {"copy": GREY, "lax.scan unroll=2": FAMILIES["two-level scan"].colour}
SPARE_COLOURS = BLUE, VERMILION, GREEN, PINK, ORANGE, "#555555"
KINDS: dict[str, dict[str, object]] = {
    "measured": {"linestyle": "-", "marker": "o"},
    "compiled": {"linestyle": "-.", "marker": "s", "mfc": "white"},
    "predicted": {"linestyle": "--", "marker": "x", "mew": 1.2},
    "reported": {"linestyle": "", "marker": "D", "mfc": "none", "ms": 7},
}
RUNG_STYLES = {
    fusing.AS_WRITTEN: (BLACK, "o"),
    fusing.UNROLLED: (GREY, "|"),
    fusing.WRITTEN_OUT: (ORANGE, "^"),
    fusing.ONE_KERNEL: (BLUE, "s"),
    fusing.PROTOTYPE: (BLUE, "s"),
    fusing.ON_THE_HOST: (GREEN, "v"),
}
PHONE_INCHES, ROW_INCHES = 3.7, 10
BAND = 2
"""The factor, either way, that is shaded around a perfect prediction."""
LABEL_COLUMNS = {False: 22, True: 16}
"""The width in characters at which a label wraps, by whether it is for a phone."""


def _palette(labels: Iterable[str]) -> dict[str, str]:
    """A colour for each label: that of the longest name that it starts with, or else a spare."""
    own = {
        label: COLOURS.get(max(filter(label.startswith, COLOURS), key=len, default=""))
        for label in sorted(set(labels))
    }
    spare = itertools.cycle(sorted(SPARE_COLOURS, key=lambda colour: colour in own.values()))
    return {label: colour or next(spare) for label, colour in own.items()}


def _drawable(rows: pd.DataFrame, y: str) -> pd.DataFrame:
    if not (positive := rows[y] > 0).any():
        raise select.MissingError("these runs have nothing to draw for it.")
    return rows[positive]


def _panels(
    titles: list[str], width: float, height: float, is_narrow: bool
) -> tuple[Figure, list[Axes]]:
    """A figure and its panels.

    Up to three stand in one row, and on a phone each has a row of its own.
    """
    across = 1 if is_narrow else len(titles) if len(titles) <= 3 else 2
    down = math.ceil(len(titles) / across)
    width = PHONE_INCHES if is_narrow else width if across == 1 else ROW_INCHES
    figure = Figure(figsize=(width, height * down), layout="constrained")
    axes = [figure.add_subplot(down, across, i + 1) for i in range(len(titles))]
    columns = 36 if is_narrow or across == 3 else 54
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(wrapped(title[:150], columns), loc="left")
    return figure, axes


def _log_axes(ax: Axes, xlabel: str, ylabel: str) -> None:
    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    for axis in (ax.xaxis, ax.yaxis):
        low, high = axis.get_view_interval()
        subs = (1, 2, 5) if high < 60 * low else (1,)
        fine = ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
        axis.set_major_locator(fine if high < 5 * low else ticker.LogLocator(subs=subs))
        axis.set_major_formatter(lambda v, _: f"{v:,.0f}" if v >= 1000 else f"{v:.3g}")
        axis.set_minor_locator(ticker.NullLocator())


def _label(ax: Axes, points: list[tuple[float, float, str, str]], is_narrow: bool) -> None:
    """Labels in a column at the right, moved apart, each with a line to its point."""
    low, high = map(math.log, ax.get_ylim())
    points = sorted(points, key=lambda point: point[1])
    texts = [wrapped(label[:60], LABEL_COLUMNS[is_narrow]) for _, _, label, _ in points]
    places = [(math.log(y) - low) / (high - low) for _, y, *_ in points]
    lines = [text.count("\n") + 1.2 for text in texts]
    line_height = min(0.056, 1.1 / max(sum(lines), 1))
    gaps = [line_height * (below + above) / 2 for below, above in itertools.pairwise(lines)]
    for i, gap in enumerate(gaps):
        places[i + 1] = max(places[i + 1], places[i] + gap)
    places = [min(place, 1 - sum(gaps[i:])) for i, place in enumerate(places)]
    for (x, y, _, colour), text, place in zip(points, texts, places, strict=True):
        line = {
            "arrowstyle": "-",
            "color": colour,
            "lw": 0.6,
            "ls": (0, (1, 4)),
            "relpos": (0, 0.5),
        }
        ax.annotate(
            text,
            (x, y),
            (1.03, place),
            textcoords="axes fraction",
            va="center",
            color=readable(colour),
            fontsize=SMALLEST_FONT_PT,
            arrowprops=line,
        )


def _short(number: int) -> str:
    return f"{number // 1024}k" if number % 1024 == 0 else f"{number:,}"


def _apart(ticks: list[int], most: int) -> list[int]:
    """The ticks whose labels have room on a log axis, and always the last."""
    kept, least_ratio = ticks[-1:], (ticks[-1] / ticks[0]) ** (1 / most)
    for tick in reversed(ticks[:-1]):
        if kept[-1] / tick >= least_ratio:
            kept.append(tick)
    return kept


def _draw_curves(data: pd.DataFrame, width: float, is_narrow: bool) -> Figure:
    x, y = data.columns[3:5]
    titles, cases = zip(*data.groupby("panel", sort=False), strict=True)
    figure, axes = _panels(list(titles), width, min(0.5 * width + 0.3, 3.5), is_narrow)
    palette, tops = _palette(data.series), [case[y].max() for case in cases]
    for ax in axes[1:] if max(tops) < 2 * min(tops) else ():  # To be compared at a glance.
        ax.sharey(axes[0])
    ends: list[dict[str, tuple[float, float, str, str]]] = [{} for _ in axes]
    for ax, case, named in zip(axes, cases, ends, strict=True):
        groups, span = (
            case.sort_values(x).groupby(["series", "kind"]),
            case[x].max() / case[x].min(),
        )
        for i, ((name, kind), curve) in enumerate(groups):
            colour, places = palette[name], curve[x]
            if curve.reindex(columns=["low"]).low.notna().any():
                # Moved a little apart, so that no interval hides another.
                places = places * span ** (0.008 * (i - (len(groups) - 1) / 2))
                ax.vlines(places, curve.low, curve.high, color=colour, lw=1)
            (line,) = ax.plot(places, curve[y], color=colour, mec=colour, ms=4.5)
            line.set(**KINDS[kind])
            named.setdefault(name, (places.iloc[-1], curve[y].iloc[-1], name, colour))
        if "low" in data:
            ax.axhline(1, color="#999999", lw=0.8, zorder=1)
        ax.set_yscale("log")
    for ax, case, named in zip(axes, cases, ends, strict=True):
        _log_axes(ax, x, y)
        ticks = _apart(sorted(set(case[x].astype(int))), 4 if is_narrow or len(axes) > 2 else 9)
        ax.set_xticks(ticks, list(map(_short, ticks)))
        _label(ax, list(named.values()), is_narrow)
    return figure


def curves(
    rows: pd.DataFrame, x: str, y: str, ylabel: str, by: str = "variant", width: float = 7.2
) -> Chart:
    """A curve for each value of `by` and each kind of figure, with intervals on measured ratios."""
    rows = rows if "device" in rows else rows.assign(device="")
    rows = _drawable(rows, y).astype({x: float, y: float}).reset_index(drop=True)
    rows = pd.concat(case.assign(panel=title) for title, case in select.cases(rows))
    data = rows[["panel"]].assign(series=rows[by], kind=rows.kind, **{x: rows[x], ylabel: rows[y]})
    if y == "ratio":
        data[["low", "high"]] = rows.reindex(columns=["low", "high"])[rows.kind == "measured"]
    return Chart(partial(_draw_curves, data, width), data, alt_text.of_curves(data))


def slowdown(rows: pd.DataFrame, x: str, by: str = "variant", width: float = 7.2) -> Chart:
    """Time over the baseline's, against a size."""
    return curves(rows, x, "ratio", f"time / {next(iter(rows.baseline.dropna()), '')}", by, width)


def _draw_tradeoff(
    data: pd.DataFrame, labelled: list[str], width: float, is_narrow: bool
) -> Figure:
    x, y = data.columns[3:5]
    titles, cases = zip(*data.groupby("panel", sort=False), strict=True)
    figure, axes = _panels(list(titles), width, min(0.5 * width + 0.3, 3.3), is_narrow)
    for ax, case in zip(axes, cases, strict=True):
        palette, marker = _palette(case.family), "o" if case.kind.iloc[0] == "measured" else "X"
        sns.scatterplot(
            case, x=x, y=y, hue="family", palette=palette, marker=marker, s=60, ax=ax, legend=False
        )
        ordered = case.sort_values([x, y])
        frontier = ordered[ordered[y] == ordered[y].cummin()]
        ax.step(frontier[x], frontier[y], where="post", color="#bbbbbb", lw=1, zorder=0)
        star = case[case.series == LOOPCOST_SCAN]
        ax.plot(star[x], star[y], "*", ms=15, color=COLOURS[LOOPCOST_SCAN])
        _log_axes(ax, x, y)
        if is_narrow and case[x].max() > 20 * case[x].min():
            ax.xaxis.set_major_locator(ticker.LogLocator(numticks=4))
        elif is_narrow:
            ends = (float(f"{end:.2g}") for end in (case[x].min(), case[x].max()))
            ax.set_xticks(list(ends))
        named = case[case.series.isin([LOOPCOST_SCAN, *labelled, *frontier.series.iloc[[0, -1]]])]
        words = named.series.replace({LOOPCOST_SCAN: f"{LOOPCOST_SCAN} (default)"})
        words = words.str.replace(r"=dots\w+", "=dots", regex=True)
        points = zip(named[x], named[y], words, named.family.map(palette), strict=True)
        _label(ax, list(points), is_narrow)
    return figure


def tradeoff(rows: pd.DataFrame, labelled: list[str], width: float = 7.2) -> Chart:
    """Time against memory for each `workload`, with its frontier, and a star on our default."""
    rows = _drawable(rows, "ratio")
    figures = {
        "temporary MiB": rows.temp_bytes.clip(lower=1) / 2**20,
        f"time / {rows.baseline.iloc[0]}": rows.ratio,
    }
    places = {"panel": rows.workload, "series": rows.variant, "kind": rows.kind}
    data = pd.DataFrame(places | figures | {"family": rows.family})
    return Chart(partial(_draw_tradeoff, data, labelled, width), data, alt_text.of_tradeoff(data))


def _draw_bars(data: pd.DataFrame, width: float, is_narrow: bool) -> Figure:
    x = data.columns[3]
    titles, cases = zip(*data.groupby("panel", sort=False), strict=True)
    figure, axes = _panels(list(titles), width, 3.9 if is_narrow else 3.5, is_narrow)
    palette = _palette(data.series)
    for ax, case in zip(axes, cases, strict=True):
        bars = case[case.kind == "measured"].sort_values(x, ascending=False).set_index("series")
        names = bars.index.map(partial(wrapped, columns=LABEL_COLUMNS[is_narrow] + 4))
        labels = names + bars.batch.map("\nbatch {:.0f}".format)
        ax.barh(labels, bars[x], 0.6, color=bars.index.map(palette), alpha=0.45)
        for place, value in enumerate(bars[x]):
            ax.annotate(f"{value:.2f}", (0, place), (5, 0), "data", "offset points", va="center")
        marks = case[case.kind == "reported"].set_index("series")[x].reindex(bars.index)
        ax.plot(marks, labels, mec="black")[0].set(**KINDS["reported"])
        ax.set(xlabel=x, xlim=(0, 1.08 * case[x].max()))
        ax.grid(axis="y", visible=False)
    return figure


def throughput(rows: pd.DataFrame, width: float = 6.4) -> Chart:
    """A bar for each variant's `speed` at its own batch, with a panel for each device."""
    rows = _drawable(rows, "speed")
    panels = rows.device if rows.device.nunique() > 1 else ""
    places = {"panel": panels, "series": rows.variant, "kind": rows.kind}
    data = pd.DataFrame(places | {"tokens a second / lax.scan": rows.speed, "batch": rows.batch})
    return Chart(partial(_draw_bars, data, width), data, alt_text.of_bars(data))


def _draw_rungs(data: pd.DataFrame, width: float, is_narrow: bool) -> Figure:
    x, y = data.columns[3:5]
    figure, (ax,) = _panels([""], width, 1.5 + 0.4 * data[y].nunique(), is_narrow)
    data = data.assign(**{y: data[y].map(partial(wrapped, columns=LABEL_COLUMNS[is_narrow] + 4))})
    ways = [way for way in fusing.RUNGS if way in set(data.series)]
    spans = data.groupby(y, sort=False)[x]
    ax.hlines(list(spans.groups), spans.min(), spans.max(), color="#cccccc", lw=1, zorder=1)
    for way in ways:
        own, (colour, marker) = data[data.series == way], RUNG_STYLES[way]
        ax.plot(own[x], own[y], marker, color=colour, ms=7, mew=1.4, mec=colour, label=way)
    ax.set(xscale="log", xlabel=x)
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    ax.invert_yaxis()
    columns = 2 if is_narrow else 3
    figure.legend(
        loc="outside lower center", ncols=columns, frameon=False, fontsize=SMALLEST_FONT_PT
    )
    return figure


def rungs(rows: pd.DataFrame, width: float = 7.2) -> Chart:
    """For each `loop`, a mark for the time of each way to run it."""
    rows = _drawable(rows, "seconds")
    places = {"panel": "", "series": rows.variant, "kind": rows.kind}
    data = pd.DataFrame(places | {"ms a call": 1e3 * rows.seconds, "loop": rows.loop})
    return Chart(partial(_draw_rungs, data, width), data, alt_text.of_rungs(data))


def _draw_agreement(data: pd.DataFrame, width: float, is_narrow: bool) -> Figure:
    x, y = data.columns[3:5]
    figure, (ax,) = _panels([""], width, 4.2, is_narrow)
    ends = np.array([data[[x, y]].min(axis=None) / 2, 2 * data[[x, y]].max(axis=None)])
    ax.fill_between(ends, ends / BAND, BAND * ends, color="#e6e6e6", lw=0, zorder=1)
    ax.plot(ends, ends, color="#999999", lw=0.8, zorder=1)
    palette = _palette(data.series)
    sns.scatterplot(data, x=x, y=y, hue="series", style="series", palette=palette, s=54, ax=ax)
    ax.set(xlim=ends, ylim=ends)
    _log_axes(ax, x, y)
    if is_narrow:
        ax.xaxis.set_major_locator(ticker.LogLocator(numticks=4))
    ax.legend(loc="upper left", fontsize=SMALLEST_FONT_PT, frameon=False)
    return figure


def agreement(rows: pd.DataFrame, by: pd.Series, against: str, width: float = 6.4) -> Chart:
    """Predicted against "reported" or "measured" time, with a band for a factor of 2."""
    places = {"panel": "", "series": by, "kind": "predicted"}
    times = {f"{against} ms": 1e3 * rows.seconds, "predicted ms": 1e3 * rows.predicted_s}
    about = {name: rows[name] for name in ("card", "variant", "url") if name in rows}
    data = pd.DataFrame(places | times | about)
    return Chart(partial(_draw_agreement, data, width), data, alt_text.of_agreement(data, BAND))
