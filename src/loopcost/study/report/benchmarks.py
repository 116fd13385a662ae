"""docs/benchmarks.md: the project's targets and trials, from the published runs."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.stats import gmean

from loopcost import shipped
from loopcost.measure import store, table
from loopcost.measure.comparison import Comparison
from loopcost.measure.units import format_bytes
from loopcost.study.analysis import standings
from loopcost.study.analysis.select import MissingError, leading, one
from loopcost.study.display.show import markdown, notice, plain, source, told

INTRODUCTION = """# Benchmarks

`make publish` generates this page from `results/`. `loopcost measure --profile full --only NAME`
measures an experiment again, and [the report](index.html) explains the method."""


def _of(results: pd.DataFrame, experiment: str, baseline: str | None = None) -> pd.DataFrame:
    return leading(results[results.experiment == experiment], baseline)


def _limits(results: pd.DataFrame) -> pd.DataFrame:
    rows = _of(results, "memory_limit").query("family == 'loopcost.scan'")
    return rows.assign(used=rows.temp_bytes / rows.limit_bytes)


def _picks(results: pd.DataFrame) -> pd.DataFrame:
    found = []
    for _, point in _of(results, "tuning").query("exhaustive == True").groupby("point", sort=False):
        for _, advice in point[point.family.str.startswith("advice")].iterrows():
            limit = advice.limit_bytes if pd.notna(advice.limit_bytes) else np.inf
            timed = point[(point.ratio > 0) & (point.temp_bytes <= limit)]
            best = timed.variant[timed.ratio.idxmin()] if len(timed) else None
            pick = table.against(point, best or "").query("variant == @advice.pick")
            ratio = pick.ratio.item() if len(pick) else np.inf if best else 1.0
            size = "none" if limit == np.inf else format_bytes(limit)
            found.append([advice.loop, size, advice.pick, advice.elapsed_s, best, ratio])
    return pd.DataFrame(found, columns=["loop", "limit", "pick", "seconds", "best", "pick / best"])


SIX_ROWS = ["RNN of 32", "RNN of 256", "ODE", *(f"transformer, n={n}" for n in (3, 12, 48))]


def _graded(goals: list[tuple[str, float, float]], caption: str) -> str:
    rows = [
        (what, float(found), float(most), "met" if found <= most else "missed")
        for what, found, most in goals
    ]
    return markdown(pd.DataFrame(rows, columns=["what", "found", "at most", "verdict"]), caption)


def scan_targets(results: pd.DataFrame) -> Iterator[str]:
    """Targets for `scan`"""
    rows, limits = standings.scan_benchmark(results), _limits(results)
    gru, tracing = _of(results, "loop_code"), _of(results, "build_time").query("sweep == 'tracing'")
    ours, found = standings.over_rolled(rows), standings.of_scans(rows)

    def hoisted(rows: pd.DataFrame, loop: str, column: str) -> float:
        names = "loopcost.scan hoist=True", "lax.scan"
        with_it, plain = (one(rows, loop=loop, variant=name)[column] for name in names)
        return with_it / plain

    def traced(loop: str, family: str = "loopcost.scan") -> float:
        return one(tracing, loop=loop, family=family).ratio

    goals = [
        ("default: worst time over jax.checkpoint's", found.over_line.max(), 1.2),
        ("default: most memory over jax.checkpoint's", found.memory.max(), 1.1),
        ("unroll up to 8: worst time over none", ours.over[ours.unroll > 1].max(), 1.3),
        ("block up to 8: worst time over none", ours.over[ours.block > 1].max(), 3),
        (
            "best within Equinox's memory, six rows",
            gmean(found.within_equinox.reindex(SIX_ROWS)),
            0.62,
        ),
        ("rivals beyond our frontier", len(standings.beyond_our_frontier(rows)), 0),
        ("tracing 1,000 leaves, over lax.scan", traced("1,000 leaves"), 4),
        ("tracing five scans deep, over lax.scan", traced("five scans deep"), 4),
        ("memory: most held over the limit (compiled)", limits.used.max(), 1),
        ("memory: limits refused as too low", (limits.status != "ok").sum(), 0),
        ("memory: forward passes with room for all", limits.passes[limits.share > 1].max(), 1),
        ("memory: forward passes at one half", limits.passes[limits.share == 0.5].max(), 1.7),
        ("hoist, GRU: launches over lax.scan's (H100)", hoisted(gru, "GRU", "launches"), 0.6),
        ("hoist, GRU: memory over lax.scan's (H100)", hoisted(gru, "GRU", "temp_bytes"), 0.25),
        ("hoist, RNN of 512: time over lax.scan's", hoisted(rows, "RNN of 512", "ratio"), 0.85),
        (
            "hoist, RNN of 512: memory over lax.scan's",
            hoisted(rows, "RNN of 512", "temp_bytes"),
            0.2,
        ),
    ]
    yield _graded(goals, f"Times are {source(rows)}. Rows marked H100 are compiled.")
    yield (
        f"The six rows are {', '.join(SIX_ROWS[:3])} and the three transformers, and their figure "
        "is a geometric mean of times over Equinox's."
    )
    yield (
        "JAX traces a checkpointed loop again at each level around it. Five deep, a two-level scan "
        f"in stock JAX takes {traced('five scans deep', standings.TWO_LEVELS):.1f} times as long "
        f"to trace as `lax.scan` ({source(tracing)})."
    )


def while_targets(results: pd.DataFrame) -> Iterator[str]:
    """Targets for `while_loop`: `early_stop`, `halting` and `early_stop_code`"""
    rows, waits = standings.while_benchmark(results), standings.waits(results)
    found = standings.of_while_loops(rows)
    goals = [
        ("worst time over the rival's, by default", found.time.max(), 1.05),
        ("worst time over the rival's, with the best unroll", found["time with it"].max(), 1.05),
        ("median time over the rival's, with the best unroll", found["time with it"].median(), 0.8),
        ("most memory over Equinox's checkpointed loop", found["memory / Equinox"].max(), 1.5),
        (
            "most waits with unroll=8 over Equinox's (H100)",
            waits.over[waits.unroll == 8].max(),
            0.25,
        ),
    ]
    yield _graded(goals, f"Times are {source(rows)}. The row marked H100 is compiled.")
    yield (
        "The rival is the fastest of Equinox's two loops and a scan under `cond` that is within "
        "twice our memory."
    )
    yield markdown(found, f"Our time over the rival's, {source(rows)}.")
    counts = waits.pivot_table("host_waits", ["loop", "share"], "variant").reset_index()
    yield markdown(
        counts,
        f"Waits for the host in one gradient, {source(waits)}. The trips were counted on a CPU.",
    )
    every = rows[["loop", "share", "variant"]].assign(
        time=[told(row) if row.ratio > 0 else row.status for _, row in rows.iterrows()],
        memory=rows.temp_bytes.map(format_bytes, na_action="ignore"),
    )
    yield markdown(every, "Every variant, with its time over that of Equinox's checkpointed loop.")


def settings(results: pd.DataFrame) -> Iterator[str]:
    """Every setting: `benchmark`"""
    rows = standings.scan_benchmark(results)
    yield (
        "Value and gradient, interleaved in one process for each workload. The first third of the "
        "rounds only choose a best setting, and the times here are from the rest. `memory=Equinox` "
        "is a limit of what Equinox's default holds, and `memory=ample` one that everything fits."
    )
    for name, case in rows.groupby("workload", sort=False):
        times = [
            told(row) if row.ratio > 0 else f"{row.status}: {row.detail}"
            for _, row in case.iterrows()
        ]
        memory = case.temp_bytes.map(format_bytes, na_action="ignore")
        shown = case[["variant"]].assign(time=times, memory=memory)
        yield markdown(shown, f"{plain(name)}: time over Equinox's, {source(case)}.")


def limits(results: pd.DataFrame) -> Iterator[str]:
    """The memory limit: `memory_limit`"""
    rows = _limits(results)
    shown = rows[["device", "loop", "share", "used", "passes", "detail"]]
    yield markdown(
        shown,
        "Compiled. The limit is a `share` of `lax.scan`'s memory, and `used` a share of the "
        "limit. Forward passes were counted by running on the CPU.",
    )


def builds(results: pd.DataFrame) -> Iterator[str]:
    """Tracing and compiling: `build_time`"""
    rows = _of(results, "build_time")
    seconds = rows.pivot_table("seconds", ["loop", "n"], "family").reset_index()
    yield markdown(
        seconds, f"Median seconds, {source(rows)}. The rows that have `lax.scan` are only traced."
    )


def tune(results: pd.DataFrame) -> Iterator[str]:
    """`tune`'s picks: `tuning`"""
    picks = _picks(results)
    yield (
        f"The target is a pick within 10% of the best in 13 of the 14 cases. Of the {len(picks)} "
        f"measured here, {(picks['pick / best'] <= 1.1).sum()} are."
    )
    yield markdown(
        picks,
        "With a budget of 60 s, against a grid timed afresh in one run, "
        f"{source(_of(results, 'tuning'))}. The limit is a quarter "
        "of `lax.scan`'s memory, except where checkpoints cannot save that.",
    )


def flags(results: pd.DataFrame) -> Iterator[str]:
    """XLA's flags: `flags`"""
    rows = _of(results, "flags")
    seconds = rows.assign(flag=rows.flag.str.replace(r".*xla_", "", regex=True)).pivot_table(
        "seconds", "flag", "variant"
    )
    if "" not in seconds.index:
        raise MissingError("the loops were not timed without a flag.")
    over = (seconds / seconds.loc[""]).drop(index="").reset_index()
    yield markdown(
        over,
        f"Time over that with no flag, {source(rows)}. Each row is a process of its own, so only "
        "large ratios mean anything.",
    )
    asked = rows[rows.flag.str.contains("WHILE")].reindex(columns=["variant", "flag", "captured"])
    for flag, loops in asked[asked.captured.eq(False)].groupby("flag"):
        yield (
            f"Under {plain(flag)}, XLA left a loop of {plain(', '.join(loops.variant))} outside "
            "its graphs. Those times say nothing of what a graph would gain."
        )


def harness(results: pd.DataFrame) -> Iterator[str]:
    """Can the intervals be trusted: `harness`"""
    rows = _of(results, "harness", "baseline")
    base, same, more = (
        rows[rows.variant == v].set_index("point") for v in ("baseline", "the same", "5% more work")
    )
    steady = results[
        (results.run == rows.run.iloc[0])
        & (results.ratio > 0)
        & ~results.experiment.isin(["harness", "flags", "build_time"])
    ]
    yield (
        f"Each of {len(base)} trials builds one loop twice, and once more with 5% more steps "
        f"({source(rows)}). "
        "The interval for equal work holds 1 in "
        f"{((same.low <= 1) & (same.high >= 1)).mean():.0%}, and the "
        f"extra work is detected in {(more.low > 1).mean():.0%}. Timing only a second call, as "
        "the first thread did, "
        f"ranks it rightly in {(more.second_call_s > base.second_call_s).mean():.0%}. In the "
        "study itself, "
        f"{steady.groupby(['experiment', 'point']).steady.all().mean():.0%} of the A/A controls "
        "held."
    )


def compare(results: pd.DataFrame) -> Iterator[str]:
    """`compare`, on a real regression and on none"""
    base, new = store.read_runs(*shipped.published_runs("upgrade"))
    upgrade = Comparison(base, new)
    yield f"Measured on a CPU, from JAX {base.jax} to {new.jax} it reports:"
    yield "\n".join(f"- {plain(line)}" for line in upgrade.regressions + upgrade.growth_changes)
    pairs = [
        Comparison(*pair) for pair in pairwise(store.read_runs(*shipped.published_runs("repeats")))
    ]
    largest = max(np.abs(np.log(pair.timed.ratio)).max() for pair in pairs)
    yield (
        f"Of {len(pairs)} pairs of consecutive runs on one version, it raised an alarm on "
        f"{sum(bool(pair.regressions) for pair in pairs)}, while single points moved by up to "
        f"{np.exp(largest):.1f}×."
    )


SECTIONS: list[Callable[[pd.DataFrame], Iterator[str]]] = [
    scan_targets,
    while_targets,
    limits,
    tune,
    builds,
    flags,
    harness,
    compare,
    settings,
]


def page(results: pd.DataFrame) -> str:
    """Each section's docstring is its heading."""
    parts = [INTRODUCTION]
    for section in SECTIONS:
        try:
            parts += [f"## {section.__doc__}", *section(results)]
        except MissingError as error:
            parts += [f"## {section.__doc__}", notice(error)]
    return "\n\n".join(parts) + "\n"
