"""The second thread's model, which has a loop over steps around a loop over layers."""

import pandas as pd

from loopcost.study.analysis import predictions, select, threads
from loopcost.study.analysis.select import MissingError
from loopcost.workloads import catalogue
from loopcost.workloads.layered import AUTHORS

ON_THE_STEP = "checkpointed step"
ADVISED = str(catalogue.PYTHON_AND_LAYER)
WRITTEN_OUT = str(catalogue.BOTH_WRITTEN_OUT)
BESIDE_PLAIN_SCAN = ["lax.scan unroll=2", "Equinox", "Python loop"]
"""The thread's other three strategies."""
MEMORY = "memory of lax.scan / Equinox"


def named(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with fuller labels.

    Where there are two loops, "jax.checkpoint" must say which it is on.
    """

    def told(labels: pd.Series) -> pd.Series:
        renamed = labels.str.replace(catalogue.CHECKPOINTED_SCAN.family, ON_THE_STEP, regex=False)
        return labels.mask(rows.layers > 1, renamed)

    return rows.assign(variant=told(rows.variant), family=told(rows.family))


def timed(results: pd.DataFrame, experiment: str = "transformer") -> pd.DataFrame:
    """Each run's rows of the model with layers, or of one block if it has no other."""
    rows = results[(results.experiment == experiment) & (results.sweep != "both written out")]
    has_layers = rows.layers > 1
    return named(rows[has_layers | ~has_layers.groupby(rows.run).transform("any")])


def at_the_authors_depth(rows: pd.DataFrame) -> pd.DataFrame:
    """One point of `timed`, with `held`: the memory over `lax.scan`'s."""
    rows = rows[(rows.sweep == "depth") & (rows.layers > 1) & (rows.n == AUTHORS.n)]
    case = select.first_case(select.leading(rows, "lax.scan"))
    return case.assign(held=case.temp_bytes / select.one(case, variant="lax.scan").temp_bytes)


def at_the_largest_batch(results: pd.DataFrame) -> pd.DataFrame:
    """Each device's rows, with `speed`: the tokens a second over `lax.scan`'s."""
    rows = select.on_each_device(timed(results, "largest_batch"), "lax.scan")
    plain = rows.batch.where(rows.variant == "lax.scan").groupby(rows.run).transform("max")
    return rows.assign(room=rows.batch / plain, speed=rows.batch / plain / rows.ratio)


def compiled(results: pd.DataFrame) -> pd.DataFrame:
    """The counts for an H100, at the author's sizes."""
    code = predictions.layered_code(results)
    return code[(code.device == "H100") & (code.n == AUTHORS.n) & code.sweep.isna()]


def against_writing_out(rows: pd.DataFrame) -> pd.DataFrame:
    """The point that writes out both loops.

    `ratio`, `held` and `build` are the time, the memory and the time to compile, over `lax.scan`'s.
    """
    rows = select.leading(rows.query("sweep == 'both written out'"))
    plain, build_s = select.one(rows, variant="lax.scan"), rows.trace_s + rows.compile_s
    return rows.assign(
        held=rows.temp_bytes / plain.temp_bytes, build=build_s / (plain.trace_s + plain.compile_s)
    )


def with_both_written_out(rows: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """`rows`, and that variant if their run has it. Its label gives the price of compiling it."""
    same_run = results[results.run.isin(rows.run) & results.experiment.isin(rows.experiment)]
    try:
        both = against_writing_out(same_run)
        build = select.one(both, variant=WRITTEN_OUT).build
    except MissingError:
        return rows
    label = f"{WRITTEN_OUT}, {build:.0f}× as long to compile"
    return pd.concat([rows, both.query("variant == @WRITTEN_OUT").assign(variant=label)])


def _findings(case: pd.DataFrame) -> dict[str, float]:
    """The thread's four findings, from the rows of one point."""
    by_variant = case.set_index("variant").reindex(["lax.scan", *BESIDE_PLAIN_SCAN])
    held = by_variant.temp_bytes
    return {**by_variant.ratio[BESIDE_PLAIN_SCAN], MEMORY: held["lax.scan"] / held["Equinox"]}


def beside_the_thread(results: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each source of the thread's four findings, and the results that they are from."""
    thread = threads.second_ratios()
    # The thread gives the batches that fitted, and memory goes as their inverse.
    reported = _findings(thread.assign(temp_bytes=1 / thread.relative_batch))
    rows = [{"source": "reported, probably on a TPU", "n": thread.n.iloc[0], **reported}]
    sweep = results.query("experiment == 'transformer' and sweep == 'depth'")
    sweep = sweep[(sweep.layers == AUTHORS.layers) & sweep.n.isin([*thread.n, AUTHORS.n])]
    used = select.on_each_device(sweep, "lax.scan")
    for _, point in used.groupby(["run", "point"], sort=False):
        first = point.iloc[0]
        rows.append({"source": f"measured on {first.device}", "n": first.n, **_findings(point)})
    return pd.DataFrame(rows).dropna(how="all", subset=BESIDE_PLAIN_SCAN), used


def causes(results: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each change to the model, on an A100, and the results that they are from."""
    code = predictions.layered_code(results).query("device == 'A100'")
    rows = predictions.over_plain_scan(code)
    depth = rows.n.map("n={:.0f}".format).mask(rows.n == AUTHORS.n, "none")
    found = {}
    for change, case in rows.groupby(rows.change.fillna(depth)):
        plain = select.one(case, variant="lax.scan")
        found[change] = {
            "lax.scan, ms": 1e3 * plain.predicted_s,
            "Python loop, ms": 1e3 * select.one(case, variant="Python loop").predicted_s,
        } | {name: _findings(case)[name] for name in BESIDE_PLAIN_SCAN[:2]}
    order = sorted(found, key=lambda change: (change != "none", change.startswith("n="), change))
    return pd.DataFrame.from_dict(found, orient="index").loc[order], rows
