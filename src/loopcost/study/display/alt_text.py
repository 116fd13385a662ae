"""What a chart shows, in words read from its data, for a reader who cannot see it."""

import pandas as pd


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _by_panel(opening: str, readings: dict[str, list[str]]) -> str:
    panels = (f"{f'{title}: ' if title else ''}{'; '.join(r)}." for title, r in readings.items())
    return " ".join([opening, *panels])


def of_curves(data: pd.DataFrame) -> str:
    x, y = data.columns[3:5]
    readings: dict[str, list[str]] = {}
    for (panel, series, kind), curve in data.groupby(["panel", "series", "kind"], sort=False):
        ends = curve.sort_values(x).iloc[[0, -1]].drop_duplicates(x)
        values = " to ".join(f"{_number(b)} at {_number(a)}" for a, b in ends[[x, y]].to_numpy())
        readings.setdefault(panel, []).append(f"{series} ({kind}), {values}")
    return _by_panel(f"Curves of {y} against {x}.", readings)


def of_tradeoff(data: pd.DataFrame) -> str:
    x, y = data.columns[3:5]
    readings = {}
    for panel, points in data.groupby("panel", sort=False):
        fastest, smallest = (points.sort_values(axis).iloc[0] for axis in (y, x))
        readings[panel] = [
            f"the fastest is {fastest.series}, at {_number(fastest[y])}",
            f"the smallest is {smallest.series}, at {_number(smallest[x])}",
        ]
    return _by_panel(f"Points of {y} against {x}.", readings)


def of_bars(data: pd.DataFrame) -> str:
    x, readings = data.columns[3], dict[str, list[str]]()
    for panel, series, kind, value in data.iloc[:, :4].itertuples(index=False):
        readings.setdefault(panel, []).append(f"{series} ({kind}), {_number(value)}")
    return _by_panel(f"Bars of {x} against the way of writing the loop.", readings)


def of_rungs(data: pd.DataFrame) -> str:
    x, y = data.columns[3:5]
    readings: dict[str, list[str]] = {}
    for series, value, loop in data[["series", x, y]].itertuples(index=False):
        readings.setdefault(loop, []).append(f"{series}, {_number(value)}")
    return _by_panel(f"Points of {x} against the way of running each loop.", readings)


def of_agreement(data: pd.DataFrame, band: float) -> str:
    x, y = data.columns[3:5]
    inside = (data[y] / data[x]).between(1 / band, band).sum()
    return (
        f"Points of {y} against {x}, from {_number(data[x].min())} to {_number(data[x].max())}. "
        f"Of {len(data)}, {inside} lie within a factor of {band:g} of the diagonal."
    )
