"""docs/benchmarks.md: the library's measurements and trials, from the published runs."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.stats import gmean

from loopcost import shipped
from loopcost.codegen import constants
from loopcost.measure import store
from loopcost.measure.comparison import Thresholds
from loopcost.study.analysis import fusing, real_cards, standings, stored
from loopcost.study.analysis.select import MissingError, on_cpus, one
from loopcost.study.display.show import markdown, named_figures, notice, plain, source
from publishing import fitting, summaries
from publishing.summaries import rows_of

INTRODUCTION = """# Benchmarks

`make publish` generates this page from `results/`. `loopcost measure --profile full --only NAME`
measures an experiment again. For one in `benchmarks/`, give its file as the name.
[The report](index.html) explains the method.

This page sums up each trial, and gives the line for its whole table. In a checkout, begin with:

```python
from glob import glob

import pandas as pd

import loopcost

rows = loopcost.results().set_index("experiment")
```"""

SIX_ROWS = ["RNN of 32", "RNN of 256", "ODE", *(f"transformer, n={n}" for n in (3, 12, 48))]


def _figures(found: list[tuple[str, float]], caption: str) -> str:
    return markdown(named_figures(dict(found)), caption)


def _left_to_the_reader(words: str, line: str) -> str:
    return f"{words}\n\n```python\n{line}\n```"


def _whole_table(words: str, experiment: str, *columns: str) -> str:
    listed = ", ".join(f'"{column}"' for column in columns)
    return _left_to_the_reader(words, f'rows.loc["{experiment}", [{listed}]]')


def of_scan(results: pd.DataFrame) -> Iterator[str]:
    """`scan`"""
    rows, limits = standings.scan_benchmark(results), summaries.limits(results)
    gru, tracing = (
        rows_of(results, "loop_code"),
        rows_of(results, "build_time").query("sweep == 'tracing'"),
    )
    ours, found = summaries.over_rolled(rows), standings.of_scans(rows)

    def hoisted(rows: pd.DataFrame, loop: str, column: str) -> float:
        names = "loopcost.scan hoist=True", "lax.scan"
        with_it, plain = (one(rows, loop=loop, variant=name)[column] for name in names)
        return with_it / plain

    def traced(loop: str, family: str = "loopcost.scan") -> float:
        return one(tracing, loop=loop, family=family).ratio

    figures = [
        ("default: worst time over jax.checkpoint's", found.over_line.max()),
        ("default: most memory over jax.checkpoint's", found.memory.max()),
        ("unroll up to 8: worst time over none", ours.over[ours.unroll > 1].max()),
        ("block up to 8: worst time over none", ours.over[ours.block > 1].max()),
        (
            "best within Equinox's memory, six rows",
            gmean(found.within_equinox.reindex(SIX_ROWS)),
        ),
        ("rivals beyond our frontier", len(standings.beyond_our_frontier(rows))),
        ("tracing 1,000 leaves, over lax.scan", traced("1,000 leaves")),
        ("tracing five scans deep, over lax.scan", traced("five scans deep")),
        ("memory: most held over the limit (compiled)", limits.used.max()),
        ("memory: limits refused as too low", (limits.status != "ok").sum()),
        ("memory: forward passes with room for all", limits.passes[limits.share > 1].max()),
        ("memory: forward passes at one half", limits.passes[limits.share == 0.5].max()),
        ("hoist, GRU: launches over lax.scan's (H100)", hoisted(gru, "GRU", "launches")),
        ("hoist, GRU: memory over lax.scan's (H100)", hoisted(gru, "GRU", "temp_bytes")),
        ("hoist, RNN of 512: time over lax.scan's", hoisted(rows, "RNN of 512", "ratio")),
        (
            "hoist, RNN of 512: memory over lax.scan's",
            hoisted(rows, "RNN of 512", "temp_bytes"),
        ),
    ]
    yield _figures(figures, f"Times are {source(rows)}. Rows marked H100 are compiled.")
    yield (
        f"The six rows are {', '.join(SIX_ROWS[:3])} and the three transformers, and their figure "
        "is a geometric mean of times over Equinox's."
    )
    yield (
        "JAX traces a checkpointed loop again at each level around it. Five deep, a two-level scan "
        f"in stock JAX takes {traced('five scans deep', standings.TWO_LEVELS):.1f} times as long "
        f"to trace as `lax.scan` ({source(tracing)})."
    )
    yield _whole_table(
        "[The report](index.html#checkpointed_scan-loopcost.scan-against-stock-JAX-and-Equinox) "
        "has each workload, and a figure of every setting. Below are their times over all rounds. "
        "`memory=Equinox` is a limit of what Equinox holds, and `memory=ample` fits everything.",
        "benchmark",
        *("loop", "n", "variant", "baseline", "ratio", "temp_bytes"),
    )
    yield _whole_table(
        "Each memory limit is a `share` of `lax.scan`'s memory. The forward `passes` were counted "
        "by running on a CPU.",
        "memory_limit",
        *("device", "loop", "share", "limit_bytes", "temp_bytes", "passes"),
    )


def of_while_loop(results: pd.DataFrame) -> Iterator[str]:
    """`while_loop`: `early_stop`, `halting` and `early_stop_code`"""
    rows, waits = standings.while_benchmark(on_cpus(results)), summaries.waits(results)
    found = standings.of_while_loops(rows)
    figures = [
        ("worst time over the rival's, by default", found.time.max()),
        ("worst time over the rival's, with the best unroll", found["time with it"].max()),
        ("median time over the rival's, with the best unroll", found["time with it"].median()),
        ("most memory over Equinox's checkpointed loop", found["memory / Equinox"].max()),
        (
            "most waits with unroll=8 over Equinox's (H100)",
            waits.over[waits.unroll == 8].max(),
        ),
    ]
    yield _figures(figures, f"Times are {source(rows)}. The row marked H100 is compiled.")
    yield (
        "The rival is the fastest of Equinox's two loops and a scan under `cond` that is within "
        "twice our memory."
    )
    yield _whole_table(
        "[The report](index.html#halting) has a card's times. For each variant on each device, "
        "take `early_stop` or `halting`.",
        "early_stop",
        *("device", "loop", "share", "variant", "ratio", "temp_bytes"),
    )
    yield _whole_table(
        "The waits are for one gradient, and its trips were counted on a CPU.",
        "early_stop_code",
        *("loop", "share", "variant", "host_waits"),
    )


def builds(results: pd.DataFrame) -> Iterator[str]:
    """Tracing and compiling: `build_time`"""
    rows = rows_of(results, "build_time")
    seconds = rows.pivot_table("seconds", ["loop", "n"], "family").reset_index()
    yield markdown(
        seconds, f"Median seconds, {source(rows)}. The rows that have `lax.scan` are only traced."
    )


def tune(results: pd.DataFrame) -> Iterator[str]:
    """`tune`'s picks: `tuning`"""
    picks = summaries.picks(results)
    summary = picks.groupby("budget").agg(
        **{"most compiles": ("compiles", "max"), "most held / limit": ("held / limit", "max")},
        **{"refused": ("pick", lambda picked: picked.isna().sum())},
        **{"median": ("pick / best", "median"), "worst": ("pick / best", "max")},
    )
    yield markdown(
        summary.reset_index(),
        "The pick's time over that of the best that fits, among every candidate timed afresh in "
        f"one run, {source(rows_of(results, 'tuning'))}.",
    )
    yield _whole_table(
        "A step has three limits: a fifth above the plain step's memory, a fifth above the least, "
        "and the geometric mean of those sizes. A pick names the outer loop's setting first.",
        "tuning",
        *("loop", "variant", "limit_bytes", "pick", "temp_bytes", "ratio"),
    )


def fuse(results: pd.DataFrame) -> Iterator[str]:
    """`fuse`: `fusion` and `fuse_sizes`"""
    rows = fusing.on_each_version()
    short = {f"JAX {jax}": summaries.in_short(own) for jax, own in rows.groupby("jax", sort=False)}
    yield markdown(
        pd.DataFrame(short).reset_index(names="over stock JAX"),
        f"Time, {source(rows)}. Stock JAX is as written, or at its best `unroll` where a row says "
        "so. `fuse` never unrolls, so it loses to that on a loop that it leaves alone.",
    )
    sized = rows_of(on_cpus(results), "fuse_sizes", "lax.scan").query("variant == 'fuse'")
    sized = sized.assign(side=sized["size"].map("{:.0f}".format))
    ratios = sized.pivot_table("ratio", ["loop", "of"], "side", sort=False)
    yield markdown(
        ratios[sorted(ratios, key=int)].reset_index(),
        f"Time over that as written, by the size of the matrix, {source(sized)}. A histogram has "
        "as many bins as that matrix has elements, and a tridiagonal system as many unknowns.",
    )
    yield _left_to_the_reader(
        "[The report](index.html#small_loops) has each loop of `fusion`. These are both "
        "experiments on the other versions of JAX.",
        'loopcost.results(*glob("results/versions/jax-*"))'
        '[["jax", "loop", "size", "variant", "ratio"]]',
    )


def numba(results: pd.DataFrame) -> Iterator[str]:
    """`fuse` beside numba: `numba_kalman`"""
    rows = rows_of(results, "numba_kalman", "numba").query("ratio > 0")
    steps = rows.assign(step=1e6 * rows.seconds / rows.n, states=rows["size"].astype(int))
    steps = steps.astype({"sensors": int})
    shown = steps.pivot_table("step", ["states", "sensors"], "variant")[
        ["lax.scan", "fuse", "numba"]
    ]
    shown["fuse / numba"] = steps.query("variant == 'fuse'").set_index(["states", "sensors"]).ratio
    yield markdown(
        shown.reset_index(),
        f"Microseconds for a step of a Kalman filter's likelihood in float32, {source(rows)}. The "
        "numba filter has constant sizes, uses symmetry, allocates nothing, and has no gradient.",
    )


def random_steps(results: pd.DataFrame) -> Iterator[str]:
    """Where `fuse` loses: `random_steps`"""
    rows = rows_of(results, "random_steps", "lax.scan")
    fused = rows.query("variant == 'fuse' and ratio > 0").sort_values("ratio", ascending=False)
    worst = fused[["loop", "size", "columns", "batch", "dtype", "of", "ratio"]].head(3)
    yield markdown(
        worst.rename(columns={"loop": "step", "size": "rows", "ratio": "over stock JAX"}),
        f"The worst of {len(fused)} random steps, {source(rows)}. Over all of them, the geometric "
        f"mean is {gmean(fused.ratio):.2f}. `fuse`'s sizes were chosen with the first 80 in view.",
    )


def flags(results: pd.DataFrame) -> Iterator[str]:
    """XLA's flags: `flags`"""
    rows = rows_of(results, "flags")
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
    rows = rows_of(results, "harness", "baseline")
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


def judge(results: pd.DataFrame) -> Iterator[str]:
    """The judge of answers: `verdicts`"""
    rows = rows_of(results, "verdicts")
    trials = (
        rows.query("status == 'ok'")
        .groupby("dtype")
        .agg(
            programs=("alarm", "size"),
            **{"right, and not passed": ("alarm", lambda flags: flags.eq(True).sum())},
            **{"wrong, and passed": ("missed", lambda flags: flags.eq(True).sum())},
        )
    )
    yield markdown(
        trials.reset_index(),
        "A right variant takes its sums in another order. A wrong one is also off by 1% in float32 "
        "or 30% in bfloat16, or by three times that in one row, or by ten times in one value. "
        f"All is {source(rows)}.",
    )
    if crashed := (rows.status == "crashed").sum():
        yield f"XLA's compiler aborted on {crashed} more of the programs."


def guard(results: pd.DataFrame) -> Iterator[str]:
    """`compare --python`: `guard`"""
    rows = rows_of(results, "guard").query("status == 'ok'")
    trials = rows.groupby("variant", sort=False).agg(
        trials=("alarm", "size"),
        alarms=("alarm", lambda alarms: alarms.eq(True).sum()),
        **{"could not tell": ("undecided", lambda flags: flags.eq(True).sum())},
        **{"least ratio": ("found", "min"), "most ratio": ("found", "max")},
        **{"median seconds": ("elapsed_s", "median"), "most seconds": ("elapsed_s", "max")},
    )
    caption = f"Each trial is one of the six small loops, in turn, {source(rows)}."
    yield markdown(trials.reset_index(names="the second environment has"), caption)


def stored_runs(results: pd.DataFrame) -> Iterator[str]:
    """`compare` of stored runs, on a real regression and on none"""
    base, new = store.read_runs(*shipped.published_runs("upgrade"))
    upgrade = stored.compare([base], [new], Thresholds())
    yield f"Measured on a CPU, from JAX {base.jax} to {new.jax} it reports:"
    lines = upgrade.regressions + upgrade.notes["Changes in growth"]
    yield "\n".join(f"- {plain(line)}" for line in lines)
    repeats = store.read_runs(*shipped.published_runs("repeats"))
    pairs = [stored.compare([old], [now], Thresholds()) for old, now in pairwise(repeats)]
    ratios = [finding.ratio.value for pair in pairs for finding in pair.findings if finding.ratio]
    yield (
        f"Of {len(pairs)} pairs of consecutive runs on one version, it raised an alarm on "
        f"{sum(bool(pair.regressions) for pair in pairs)}, while single points moved by up to "
        f"{np.exp(np.abs(np.log(ratios)).max()):.1f}×. Its noise is read from these same runs."
    )


def gpu_model(results: pd.DataFrame) -> Iterator[str]:
    """`explain`'s times on real cards: `real_cards`"""
    rows, code = (
        real_cards.scored(),
        rows_of(results, real_cards.EXPERIMENT).assign(kind="predicted"),
    )
    yield (
        "Other people reported these times, and their programs were written again from their "
        "sources. Each origin is predicted with constants that were fitted to the other origins, "
        "and its ranges come from the others' errors. The form of the model was chosen with every "
        "row in view. Most rows are from one origin, so the constants that predict it rest on few. "
        "[The report](index.html#methods-Predictions-of-other-people's-times) has the constants, "
        "and links each origin."
    )
    yield _figures(list(real_cards.accuracy(rows).items()), f"Times are {source(code)}.")
    counted = fitting.with_counts(store.read_runs(*shipped.published_runs()))
    yield markdown(
        fitting.with_measured_constants(counted),
        "The factor by which reported times are missed, on each card whose constants we measured. "
        "The fitted constants have seen those times, and the measured ones have not.",
    )
    ranges = pd.DataFrame(constants.errors().ranges, ["low", "high"]).T
    yield markdown(
        ranges.reset_index(names="limited by"),
        "`seconds_range` is `seconds` times these. A limit with few rows takes the range of `any`.",
    )
    wrong = real_cards.pairs(rows).query("is_wrong")
    yield markdown(
        wrong[["first", "second", "reported", "predicted"]].assign(
            **{"the faster's reported ms": 1e3 * wrong.shortest_s}
        ),
        "The pairs that it puts in the wrong order, with the first's time over the second's.",
    )
    yield _left_to_the_reader(
        "These are the predictions. The reported times are in "
        "`src/loopcost/study/reported/gpu_times.csv`.",
        'pd.read_csv("results/left_out.csv")',
    )


SECTIONS: list[Callable[[pd.DataFrame], Iterator[str]]] = [
    of_scan,
    of_while_loop,
    fuse,
    numba,
    random_steps,
    tune,
    gpu_model,
    builds,
    flags,
    harness,
    judge,
    guard,
    stored_runs,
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
