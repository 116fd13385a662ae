"""The second thread's model, which has a loop over steps around a loop over layers."""

from contextlib import suppress

import pandas as pd

from loopcost.study.analysis import predictions, select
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
        renamed = labels.str.replace(catalogue.STOCK.family, ON_THE_STEP, regex=False)
        return labels.mask(rows.layers > 1, renamed)

    return rows.assign(variant=told(rows.variant), family=told(rows.family))


def timed(results: pd.DataFrame, experiment: str = "transformer") -> pd.DataFrame:
    """The rows of the model with layers, or of one block if the runs have no other."""
    rows = results[results.experiment == experiment]
    rows = rows[rows.sweep != "both written out"]
    return named(rows[rows.layers > 1] if (rows.layers > 1).any() else rows)


def predicted(results: pd.DataFrame, card: str, n: int = AUTHORS.n) -> pd.DataFrame:
    """The predicted rows at the author's sizes.

    `ratio`, `held` and `moved` are over `lax.scan`'s.
    """
    code = predictions.layered_code(results)
    code = code[(code.device == card) & (code.n == n) & code.sweep.isna()]
    plain = select.one(code, variant="lax.scan")
    rows = named(predictions.over_plain_scan(code))
    return rows.assign(
        held=rows.temp_bytes / plain.temp_bytes, moved=rows.bytes_moved / plain.bytes_moved
    )


def against_writing_out(rows: pd.DataFrame) -> pd.DataFrame:
    """The point that writes out both loops, timed or compiled.

    `ratio`, `held` and `build` are the time, the memory and the time to compile, over `lax.scan`'s.
    """
    rows = select.leading(rows.query("sweep == 'both written out'"))
    if rows.kind.iloc[0] == "compiled":
        rows = predictions.over_plain_scan(rows)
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
    label = f"{WRITTEN_OUT}, {build:.1f}× as long to compile"
    return pd.concat([rows, both.query("variant == @WRITTEN_OUT").assign(variant=label)])


def _findings(case: pd.DataFrame) -> dict[str, float]:
    """The thread's four findings, from the rows of one point."""
    by_variant = case.set_index("variant").reindex(["lax.scan", *BESIDE_PLAIN_SCAN])
    held = by_variant.temp_bytes
    return {**by_variant.ratio[BESIDE_PLAIN_SCAN], MEMORY: held["lax.scan"] / held["Equinox"]}


def beside_the_thread(results: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each source of the thread's four findings, and the results that they are from."""
    thread = predictions.second_thread_ratios()
    # The thread gives the batches that fitted, and memory goes as their inverse.
    reported = _findings(thread.assign(temp_bytes=1 / thread.relative_batch))
    depths = sorted({*thread.n, AUTHORS.n})
    rows = [{"source": "reported, probably on a TPU", "n": thread.n.iloc[0], **reported}]
    used = [predicted(results, card, n) for card in ("A100", "H100") for n in depths]
    with suppress(MissingError):
        sweep = results.query("experiment == 'transformer' and sweep == 'depth'")
        sweep = sweep[(sweep.layers == AUTHORS.layers) & sweep.n.isin(depths)]
        for _, case in select.cases(select.on_each_device(sweep, "lax.scan")):
            used += [point for _, point in case.groupby("n")]
    for case in used:
        first = case.iloc[0]
        how = "measured on" if first.kind == "measured" else "predicted for the"
        rows.append({"source": f"{how} {first.device}", "n": first.n, **_findings(case)})
    findings = pd.DataFrame(rows).dropna(how="all", subset=BESIDE_PLAIN_SCAN)
    return findings, pd.concat(used)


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


def for_a_card(results: pd.DataFrame) -> pd.DataFrame:
    """What is predicted for an H100 at every depth, to draw in one panel with what was reported."""
    code = predictions.layered_code(results).query("device == 'H100' and sweep.isna()")
    return named(predictions.over_plain_scan(code))
