"""The study's figures, as functions of a DataFrame. Curves and points carry their own labels."""

import hashlib
import io
import itertools
import math
import textwrap
from collections.abc import Iterable

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loopcost.study.analysis import select
from loopcost.study.analysis.standings import DEFAULT
from loopcost.study.analysis.two_loops import ON_THE_STEP
from loopcost.study.display import show
from loopcost.workloads.catalogue import BLUE, FAMILIES, GREEN, ORANGE, PINK, VERMILION

COLOURS = {label: family.colour for label, family in FAMILIES.items()}
COLOURS |= {"fori_loop": VERMILION, "loopcost fori_loop": BLUE, "float32 scalar": GREEN}
COLOURS |= {ON_THE_STEP: COLOURS["jax.checkpoint"]}
COLOURS |= {"copy": "#777777", "lax.scan unroll=2": FAMILIES["two-level scan"].colour}
KINDS: dict[str, dict[str, object]] = {
    "measured": {"linestyle": "-", "marker": "o"},
    "compiled": {"linestyle": "-.", "marker": "s", "mfc": "white"},
    "predicted": {"linestyle": "--", "marker": "."},
    "reported": {"linestyle": "", "marker": "D", "mfc": "none", "ms": 7},
}
STYLE = sns.axes_style("whitegrid") | {"font.family": "DejaVu Sans", "font.size": 9.5}
STYLE |= {"axes.titlesize": 9.5, "text.parse_math": False, "grid.color": "#ececec"}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


def _palette(labels: Iterable[str]) -> dict[str, str]:
    """The colour of the longest name that a label starts with, or else the next spare one."""
    spare = itertools.cycle([BLUE, VERMILION, GREEN, PINK, ORANGE, "#555555"])
    return {
        label: COLOURS.get(max(filter(label.startswith, COLOURS), key=len, default=""))
        or next(spare)
        for label in sorted(set(labels))
    }


def _drawable(rows: pd.DataFrame, y: str) -> pd.DataFrame:
    if not (positive := rows[y] > 0).any():
        raise select.MissingError("these runs have nothing to draw for it.")
    return rows[positive]


def _panels(titles: list[str], width: float, height: float) -> tuple[Figure, list[Axes]]:
    across = min(len(titles), 2)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(width if across == 1 else 10, height * down), layout="constrained")
    axes = [figure.add_subplot(down, across, i + 1) for i in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(textwrap.fill(title[:150], 60), loc="left")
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


def _label(ax: Axes, points: list[tuple[float, float, str, str]]) -> None:
    """Labels in a column at the right, moved apart, each with a line to its point."""
    low, high = np.log(ax.get_ylim())
    points = sorted(points, key=lambda point: point[1])
    places = [(math.log(y) - low) / (high - low) for _, y, *_ in points]
    gap = min(0.068, 1 / max(len(points), 1))
    for i in range(1, len(places)):
        places[i] = max(places[i], places[i - 1] + gap)
    for i in reversed(range(len(places))):
        places[i] = min(places[i], 1 - gap * (len(places) - 1 - i))
    for (x, y, label, colour), place in zip(points, places, strict=True):
        line = {
            "arrowstyle": "-",
            "color": colour,
            "lw": 0.6,
            "ls": (0, (1, 4)),
            "relpos": (0, 0.5),
        }
        ax.annotate(
            label[:60],
            (x, y),
            (1.03, place),
            textcoords="axes fraction",
            va="center",
            color=colour,
            fontsize=8.5,
            arrowprops=line,
        )


def curves(
    rows: pd.DataFrame, x: str, y: str, ylabel: str, by: str = "variant", width: float = 7.2
) -> Figure:
    """A curve for each value of `by` and each kind of figure, with intervals on measured ratios."""
    rows = rows if "device" in rows else rows.assign(device="")
    rows = _drawable(rows, y).astype({x: float, y: float}).reset_index(drop=True)
    titles, cases = zip(*select.cases(rows), strict=True)
    with mpl.rc_context(STYLE):
        figure, axes = _panels(list(titles), width, min(0.5 * width + 0.3, 3.5))
        for ax in axes[1:]:  # So that panels can be compared at a glance.
            ax.sharey(axes[0])
        labels = []
        for ax, case in zip(axes, cases, strict=True):
            ends: dict[str, tuple[float, float, str, str]] = {}
            palette, span = _palette(rows[by]), case[x].max() / case[x].min()
            groups = case.sort_values(x).groupby([case[by].rename("name"), "kind"])
            for i, ((name, kind), curve) in enumerate(groups):
                colour = palette[name]
                if (y, kind) == ("ratio", "measured"):
                    # Moved a little apart, so that no interval hides another.
                    curve[x] *= span ** (0.008 * (i - (len(groups) - 1) / 2))
                    ax.vlines(curve[x], curve.low, curve.high, color=colour, lw=1)
                look = {"color": colour, "mec": colour, "ms": 4.5} | KINDS[kind]
                sns.lineplot(curve, x=x, y=y, ax=ax, errorbar=None, legend=False, **look)
                ends.setdefault(name, (curve[x].iloc[-1], curve[y].iloc[-1], name, colour))
            if y == "ratio":
                ax.axhline(1, color="#999999", lw=0.8, zorder=1)
            labels.append(list(ends.values()))
        for ax in axes:
            ax.set_yscale("log")
        for ax, case, named in zip(axes, cases, labels, strict=True):
            _log_axes(ax, x, ylabel)
            ticks = sorted(set(case[x].astype(int)))
            if len(ticks) < 12:
                ax.set_xticks(
                    ticks, [f"{t // 1024}k" if t % 1024 == 0 else f"{t:,}" for t in ticks]
                )
            _label(ax, named)
    return figure


def slowdown(rows: pd.DataFrame, x: str, by: str = "variant", width: float = 7.2) -> Figure:
    """Time over the baseline's, against a size."""
    return curves(rows, x, "ratio", f"time / {next(iter(rows.baseline.dropna()), '')}", by, width)


def tradeoff(rows: pd.DataFrame, labelled: list[str], width: float = 7.2) -> Figure:
    """Time against memory for each `workload`, with its frontier, and a star on our default."""
    rows = _drawable(rows, "ratio").assign(MiB=lambda r: r.temp_bytes.clip(lower=1) / 2**20)
    groups = list(rows.groupby("workload", sort=False))
    with mpl.rc_context(STYLE):
        figure, axes = _panels([name for name, _ in groups], width, min(0.5 * width + 0.3, 3.1))
        for ax, (_, case) in zip(axes, groups, strict=True):
            palette = _palette(case.family)
            sns.scatterplot(
                case, x="MiB", y="ratio", hue="family", palette=palette, ax=ax, legend=False
            )
            ordered = case.sort_values(["MiB", "ratio"])
            frontier = ordered[ordered.ratio == ordered.ratio.cummin()]
            ax.step(frontier.MiB, frontier.ratio, where="post", color="#bbbbbb", lw=1, zorder=0)
            star = case[case.variant == DEFAULT]
            ax.plot(star.MiB, star.ratio, "*", ms=15, color=COLOURS[DEFAULT])
            _log_axes(ax, "temporary memory (MiB)", f"time / {case.baseline.iloc[0]}")
            named = case[case.variant.isin([DEFAULT, *labelled, *frontier.variant.iloc[[0, -1]]])]
            words = named.variant.replace({DEFAULT: f"{DEFAULT} (default)"}).str.replace(
                r"=dots\w+", "=dots", regex=True
            )
            _label(
                ax,
                list(zip(named.MiB, named.ratio, words, named.family.map(palette), strict=True)),
            )
    return figure


def _digest(figure: Figure) -> str:
    """Of what is plotted and how it is labelled, so it is the same under any font."""
    facts = []
    for ax in figure.axes:
        facts += [
            ax.get_title("left"),
            ax.get_xlabel(),
            ax.get_ylabel(),
            *(t.get_text() for t in ax.texts),
        ]
        points = [line.get_xydata() for line in ax.lines] + [
            c.get_offsets() for c in ax.collections
        ]
        facts += [f"{value:.3g}" for xy in points for value in np.ravel(xy)]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:12]


def publish(figure: Figure, name: str, caption: str, rows: pd.DataFrame | None = None) -> None:
    """Display a figure and its caption, then what is amiss in `rows`. nbval compares its digest."""
    if rows is not None:
        caption += f" {show.provenance(rows)}"
    png = io.BytesIO()
    with mpl.rc_context(STYLE):
        figure.savefig(png, format="png", dpi=140, metadata={"Software": None})
    metadata = {"name": name, "image/png": {"width": round(96 * figure.get_figwidth())}}
    data = {"image/png": png.getvalue(), "text/plain": f"{name} {_digest(figure)}"}
    display(data, metadata=metadata, raw=True)
    show.text(f"*{caption}*", caption=True)
    if rows is not None:
        show.failures(rows)
