"""A chart, as a notebook shows it, and the forms in which a reader can take it away."""

import base64
import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib.figure import Figure

from loopcost.measure.statistics import Ratio
from loopcost.study.display import show

SMALLEST_FONT_PT = 8.5
PIXELS_AN_INCH = 96
"""The pixels to an inch in CSS."""
STYLE = sns.axes_style("whitegrid") | {"font.family": "DejaVu Sans", "font.size": 9.5}
STYLE |= {"axes.titlesize": 9.5, "text.parse_math": False, "grid.color": "#ececec"}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"svg.fonttype": "none", "svg.hashsalt": "loopcost"}


@dataclass(frozen=True)
class Chart:
    draw: Callable[[bool], Figure]
    """Draws the figure, given whether it is for a phone."""
    data: pd.DataFrame
    """A row for each point: its panel, series, kind, x and y, and the ends of any interval."""

    @property
    def csv(self) -> str:
        return str(self.data.to_csv(index=False, float_format="%.4g", lineterminator="\n"))

    def markdown(self, caption: str) -> str:
        """The chart's data as Markdown, with a column for each x."""
        x, y = self.data.columns[3:5]

        def cell(row: pd.Series) -> str:
            has_interval = pd.notna(row.get("low"))
            return str(Ratio(row[y], row.low, row.high)) if has_interval else f"{row[y]:.2f}×"

        cells = self.data.assign(cell=self.data.apply(cell, axis=1)).sort_values(x, kind="stable")
        cells[x] = cells[x].map(f"{x}={{:,.0f}}".format)
        table = cells.pivot_table("cell", ["panel", "kind", "series"], x, "first", sort=False)
        caption = f"{y[0].upper()}{show.plain(y[1:])}. {caption} loopcost {version('loopcost')}."
        return show.markdown(table.sort_index().reset_index(), caption) + "\n"

    def _saved(self, figure: Figure, form: str) -> bytes:
        file = io.BytesIO()
        unstamped: dict[str, str | None] = {"Date": None} if form == "svg" else {"Software": None}
        figure.savefig(file, format=form, dpi=140, metadata=unstamped)
        return file.getvalue()

    def publish(
        self, name: str, caption: str, rows: pd.DataFrame | None = None, as_a_table: bool = False
    ) -> None:
        """Display it and its caption, then what is amiss in `rows`."""
        if (self.data.kind == "reported").any():
            caption += " Diamonds are reported in the thread."
        if rows is not None:
            caption += f" {show.provenance(rows)}"
        with mpl.rc_context(STYLE):
            figure, narrow = self.draw(False), self.draw(True)
            png, phone = self._saved(figure, "png"), self._saved(narrow, "png")
            files = {"svg": self._saved(figure, "svg").decode(), "csv": self.csv}
        if as_a_table:
            files["md"] = self.markdown(caption)
        # nbval compares neither images nor metadata, so the text is a digest of what is drawn.
        drawn = self.data.to_csv(index=False, float_format="%.3g", lineterminator="\n")
        digest = hashlib.sha256(drawn.encode()).hexdigest()[:12]
        widths = [round(PIXELS_AN_INCH * one.get_figwidth()) for one in (figure, narrow)]
        metadata = {"name": name, "image/png": {"width": widths[0]}, "files": files}
        metadata["phone"] = {"png": base64.b64encode(phone).decode(), "width": widths[1]}
        display({"image/png": png, "text/plain": f"{name} {digest}"}, metadata=metadata, raw=True)
        show.text(f"*{caption}*", caption=True)
        if rows is not None:
            show.failures(rows)
