"""Finding, in the table of results, the rows that a figure or a sentence rests on."""

import re
from collections.abc import Iterator

import pandas as pd

from loopcost import shipped
from loopcost.measure import table
from loopcost.workloads.shapes import SIZES

SHAPE = [*(size for size in SIZES if size not in ("T", "n")), "kernel"]
"""The sizes that a figure keeps apart in panels. The two lengths are its axes."""
_PLACE = ["experiment", "device", "sweep", "variant", "loop", "T", "n", "size", "sensors", "of"]
_PLACE += ["fit", "change", "share", "trial", "flag", "graphs", "place"]
_ERRORS_OWN_WORDS = re.compile(r"^\w+Error(: |$)|RESOURCE_EXHAUSTED: |, context: \[\]")
"""An error's class and code, which a record's status has said already."""


class MissingError(LookupError):
    """The runs cannot answer the question. The message says why."""


class NotMeasuredError(MissingError):
    """The runs did not try to answer the question."""

    def __init__(self) -> None:
        super().__init__("these runs did not measure it.")


def reported(name: str) -> pd.DataFrame:
    return pd.read_csv(shipped.REPORTED / f"{name}.csv")


def on_cpus(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.query("kind == 'measured' and platform == 'cpu'")


def on_cards(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.query("kind == 'measured' and platform == 'gpu'")


def by_precedence(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Each run's rows, best first.

    The reader's own go before the published ones. Of either, a run must have half as many results
    as the fullest to come early. Then an accelerator's go before a CPU's, and the newer first.
    """
    runs = [run for _, run in rows.groupby("run")]
    worked = (rows.status == "ok").groupby([rows.is_own, rows.run]).sum()

    def precedence(run: pd.DataFrame) -> tuple[object, ...]:
        first = run.iloc[0]
        count, most = worked[first.is_own, first.run], worked[first.is_own].max()
        # Counts that failed for want of a compiler are no finding, as a timing that failed is.
        is_own = first.is_own and (count > 0 or first.kind == "measured")
        version = [int(number) for number in re.findall(r"\d+", first.jax)[:3]]
        is_accelerator, is_full_profile = first.platform != "cpu", (run.profile == "full").any()
        return (
            is_own,
            2 * count >= most > 0,
            is_accelerator,
            is_full_profile,
            version,
            run.when.max(),
        )

    return sorted(runs, key=precedence, reverse=True)


def failures(rows: pd.DataFrame) -> str:
    """What failed and why, as plain text."""
    found: dict[str, list[str]] = {}
    for row in rows[rows.status.fillna("ok") != "ok"].to_dict("records"):
        place = [row["loop"]] if pd.notna(row["loop"]) else []
        place += [f"{name}={row[name]:.0f}" for name in ("T", "n") if pd.notna(row[name])]
        what = "every variant" if row["variant"] == "(all)" else row["variant"]
        detail = _ERRORS_OWN_WORDS.sub("", row["detail"] or "")[:160]
        cause = f"{row['status']} ({detail})" if detail else row["status"]
        found.setdefault(cause, []).append(f"{what} at {' '.join(place)}" if place else what)
    return " ".join(f"{', '.join(places)}: {cause}." for cause, places in found.items())


def _with_ratios(run: pd.DataFrame, baseline: str | None) -> pd.DataFrame:
    if baseline and (run.baseline != baseline).any():
        spelt_out = {f"{baseline} unroll=1": baseline}  # As format 1 labels it in a sweep.
        run = table.against(run.assign(variant=run.variant.replace(spelt_out)), baseline)
    # A long comparison may be measured in parts, each with the baseline in it.
    return run.drop_duplicates([name for name in (*_PLACE, *SHAPE) if name in run])


def _requiring_a_result(rows: pd.DataFrame, baseline: str | None) -> pd.DataFrame:
    has_result = rows.ratio.notna() if baseline else rows.status == "ok"
    if not has_result.any():
        raise MissingError(failures(rows) or f"these runs have no {baseline} to compare with.")
    return rows


def leading(rows: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """The rows of the leading run, failures included, with ratios to `baseline`."""
    if rows.empty:
        raise NotMeasuredError
    return _requiring_a_result(_with_ratios(by_precedence(rows)[0], baseline), baseline)


def on_each_device(rows: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """As `leading`, for each of the reader's own devices, and then for the published cards.

    The published CPU is only a stand-in, for what no card has measured.
    """
    if rows.empty:
        raise NotMeasuredError
    is_wanted = rows.is_own | (rows.platform != "cpu")
    rows = rows[is_wanted] if is_wanted.any() else rows
    devices = rows.device.where(rows.platform != "cpu", "")
    runs = [by_precedence(some)[0] for _, some in rows.groupby(devices)]
    runs.sort(key=lambda run: (not run.is_own.any(), run.platform.iloc[0] == "cpu"))
    return _requiring_a_result(pd.concat(_with_ratios(run, baseline) for run in runs), baseline)


def cases(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of each device and shape of workload, with words for what tells it from the rest."""
    for device, some in rows.groupby("device", dropna=False, sort=False):
        varying = [name for name in SHAPE if name in some and some[name].nunique() > 1]
        for values, case in some.groupby(varying, dropna=False) if varying else [((), some)]:
            words = [device] if rows.device.nunique() > 1 else []
            for name, value in zip(varying, values, strict=True):
                words.append(f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}")
            yield ", ".join(words), case


def first_case(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the first device and shape, since a sentence can speak of only one."""
    return next(cases(rows))[1]


def one(rows: pd.DataFrame, **columns: object) -> pd.Series:
    """The only row with these values, which must have worked. A misspelt column is a KeyError."""
    for name, value in columns.items():
        rows = rows[rows[name] == value]
    wanted = ", ".join(f"{v}" if n == "variant" else f"{n}={v}" for n, v in columns.items())
    if rows.empty:
        raise NotMeasuredError
    if len(rows) != 1:
        raise MissingError(f"these runs have {len(rows)} rows for {wanted}.")
    if rows.status.iloc[0] != "ok":
        raise MissingError(failures(rows))
    return rows.iloc[0]


def extreme(rows: pd.DataFrame, column: str, largest: bool = False) -> pd.Series:
    """The row with the least of a figure, or the most."""
    if rows.empty:
        raise NotMeasuredError
    known = rows.dropna(subset=column)
    if known.empty:
        raise MissingError(failures(rows) or "these runs have nothing to compare.")
    return known.sort_values(column, ascending=not largest).iloc[0]


def longest(rows: pd.DataFrame, size: str) -> pd.DataFrame:
    """The rows at the largest value of a size at which anything worked."""
    return rows[rows[size] == rows[size][rows.status == "ok"].max()]


def with_the_threads(rows: pd.DataFrame, reported: pd.DataFrame) -> pd.DataFrame:
    """Measured rows, and reported ones that are to be drawn in the panel of the last of those."""
    last = rows.iloc[-1]
    return pd.concat([rows, reported.assign(**last[["device", "baseline", *SHAPE[:-1]]])])
