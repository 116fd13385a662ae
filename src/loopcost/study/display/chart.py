"""A chart, as a notebook shows it, and the forms in which a reader can take it away."""

import base64
import hashlib
import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from PIL import Image

from loopcost import __version__
from loopcost.measure.statistics import Ratio
from loopcost.study.display import captions, show

SMALLEST_FONT_PT = 8.5
CHARACTERS_AN_INCH = 14
"""In that font."""
PIXELS_AN_INCH = 96
"""The pixels to an inch in CSS."""
LONGEST_WORD = 28
"""A longer word, as in a reader's own label, is broken, or it would leave no room for the plot."""
MOST_LUMA = 0.36
"""Text that is no lighter has a contrast of 4.5 with its paper, in both themes."""
STYLE = sns.axes_style("whitegrid") | {"font.family": "DejaVu Sans", "font.size": 9.5}
STYLE |= {"axes.titlesize": 9.5, "text.parse_math": False, "grid.color": "#ececec"}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"svg.fonttype": "none", "svg.hashsalt": "loopcost"}


def wrapped(words: str, columns: int) -> str:
    """Lines that break between words. A name such as `loopcost.while_loop` gets a longer line."""
    longest = max(map(len, words.split()), default=0)
    return textwrap.fill(words, max(columns, min(longest, LONGEST_WORD)), break_on_hyphens=False)


def readable(colour: str) -> str:
    """The same hue, dark enough for text. The dark theme inverts that into one light enough."""
    red, green, blue = rgb = to_rgb(colour)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return to_hex([part * MOST_LUMA / luma for part in rgb]) if luma > MOST_LUMA else colour


def _in_a_csv(number: float) -> str:
    """Four significant digits, but a size such as T=16384 is kept whole."""
    return f"{number:.0f}" if abs(number) >= 1000 else f"{number:.4g}"


@dataclass(frozen=True)
class Chart:
    draw: Callable[[bool], Figure]
    """Draws the figure, given whether it is for a phone."""
    data: pd.DataFrame
    """A row for each point: its panel, series, kind, x and y, and the ends of any interval."""
    alt: str

    @property
    def table(self) -> pd.DataFrame:
        """The ratios as text, with a column for each x."""
        x, y = self.data.columns[3:5]

        def cell(row: pd.Series) -> str:
            has_interval = pd.notna(row.get("low"))
            return str(Ratio(row[y], row.low, row.high)) if has_interval else f"{row[y]:.2f}×"

        cells = self.data.assign(cell=self.data.apply(cell, axis=1)).sort_values(x, kind="stable")
        cells[x] = cells[x].map(f"{x}={{:,.0f}}".format)
        index = ["panel", "kind", "series"] if cells.panel.ne("").any() else ["kind", "series"]
        return cells.pivot_table("cell", index, x, "first", sort=False).sort_index().reset_index()

    def _markdown(self, caption: str) -> str:
        y = self.data.columns[4]
        caption = f"{y[0].upper()}{show.plain(y[1:])}. {caption} loopcost {__version__}."
        return show.markdown(self.table, caption) + "\n"

    def _heading(self, rows: pd.DataFrame) -> str:
        """The kind and the device, which a figure needs once it is parted from its caption."""
        words = captions.source(rows, dated=False)
        return words[0].upper() + words[1:]

    def _figure(self, is_narrow: bool, heading: str) -> Figure:
        figure = self.draw(is_narrow)
        lines = wrapped(heading, int(CHARACTERS_AN_INCH * figure.get_figwidth()))
        figure.suptitle(lines, x=0.01, ha="left", fontsize=SMALLEST_FONT_PT)
        return figure

    def _saved(self, figure: Figure, form: str) -> bytes:
        file = io.BytesIO()
        figure.savefig(file, format=form, dpi=140, metadata={"Date": None})
        if form == "png":  # A palette holds all of a chart's colours, in a third of the bytes.
            image, file = Image.open(file).convert("RGB"), io.BytesIO()
            image.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
        return file.getvalue()

    def publish(
        self, name: str, caption: str, rows: pd.DataFrame, as_a_table: bool = False
    ) -> None:
        """Display it and its caption, then what is amiss in `rows`."""
        if (self.data.kind == "reported").any():
            caption += " Diamonds are reported in the thread."
        caption += f" {show.provenance(rows)}"
        heading = self._heading(rows)
        sources = self.data.kind.map({"reported": "Reported in the thread"}).fillna(heading)
        data = self.data.assign(source=sources.to_numpy())
        csv = data.to_csv(index=False, float_format=_in_a_csv, lineterminator="\n")
        with mpl.rc_context(STYLE):
            figure, narrow = self._figure(False, heading), self._figure(True, heading)
            png, phone = self._saved(figure, "png"), self._saved(narrow, "png")
            files = {"svg": self._saved(figure, "svg").decode(), "csv": csv}
        if as_a_table:
            files["md"] = self._markdown(caption)
        # nbval compares neither images nor metadata, so the text is a digest of what is drawn.
        drawn = self.data.to_csv(index=False, float_format="%.3g", lineterminator="\n")
        digest = hashlib.sha256(drawn.encode()).hexdigest()[:12]
        widths = [round(PIXELS_AN_INCH * one.get_figwidth()) for one in (figure, narrow)]
        metadata = {
            "name": name,
            "alt": self.alt,
            "image/png": {"width": widths[0]},
            "files": files,
        }
        metadata["phone"] = {"png": base64.b64encode(phone).decode(), "width": widths[1]}
        display({"image/png": png, "text/plain": f"{name} {digest}"}, metadata=metadata, raw=True)
        show.text(f"*{caption}*", caption=True)
        show.failures(rows)
