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
from loopcost.measure.units import format_bytes, format_seconds
from loopcost.study.analysis import fusing, real_cards, standings, stored
from loopcost.study.analysis.select import MissingError, on_cards, on_cpus, one
from loopcost.study.display import constants_table
from loopcost.study.display.show import markdown, notice, plain, source, told
from publishing import fitting, summaries
from publishing.summaries import rows_of

INTRODUCTION = """# Benchmarks

`make publish` generates this page from `results/`. `loopcost measure --profile full --only NAME`
measures an experiment again. For one in [`benchmarks/`](../benchmarks), give its file as the name.
[The report](index.html) explains the method."""


SIX_ROWS = ["RNN of 32", "RNN of 256", "ODE", *(f"transformer, n={n}" for n in (3, 12, 48))]


def _figures(found: list[tuple[str, float]], caption: str) -> str:
    rows = [(what, float(value)) for what, value in found]
    return markdown(pd.DataFrame(rows, columns=["what", "found"]), caption)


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
    yield markdown(found, f"Our time over the rival's, {source(rows)}.")
    on_a_card = standings.while_benchmark(on_cards(results))
    yield markdown(standings.of_while_loops(on_a_card), f"The same, {source(on_a_card)}.")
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
    rows = summaries.limits(results)
    shown = rows[["device", "loop", "share", "used", "passes", "detail"]]
    yield markdown(
        shown,
        "Compiled. The limit is a `share` of `lax.scan`'s memory, and `used` a share of the "
        "limit. Forward passes were counted by running on the CPU.",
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
    yield markdown(
        picks,
        "The limits are a fifth above the plain step's memory, a fifth above the least, and the "
        "geometric mean of those two sizes. A name gives the outer loop's setting first.",
    )


def fuse(results: pd.DataFrame) -> Iterator[str]:
    """`fuse`: `fusion` and `fuse_sizes`"""
    rows = fusing.on_each_version()
    short = {f"JAX {jax}": summaries.in_short(own) for jax, own in rows.groupby("jax", sort=False)}
    yield markdown(
        pd.DataFrame(short).reset_index(names="over stock JAX"),
        f"The tables below, in short, {source(rows)}.",
    )
    for jax, some in rows.query("experiment == 'fusion'").groupby("jax", sort=False):
        caption = (
            f"On JAX {jax}: time over stock JAX's at its best `unroll`, and the time to trace and "
            "compile over the plain loop's. A gradient is fused both before and after it is taken, "
            f"and the worse counts. Diffrax's step is a whole solve. All is {source(some)}."
        )
        yield markdown(fusing.beside_stock(some), caption)
    sized = rows.query("experiment == 'fuse_sizes' and variant == 'fuse'")
    sized = sized.assign(side=sized["size"].map("{:.0f}".format))
    ratios = sized.pivot_table("ratio", ["jax", "loop", "of"], "side", sort=False)
    yield markdown(
        ratios[sorted(ratios, key=int)].reset_index(),
        f"Time over that as written, by the size of the matrix, {source(sized)}. A histogram has "
        "as many bins as that matrix has elements, and a tridiagonal system as many unknowns.",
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
        f"mean is {gmean(fused.ratio):.2f}.",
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
        "row in view. Most rows are from one origin, so the constants that predict it rest on few."
    )
    yield _figures(list(real_cards.accuracy(rows).items()), f"Times are {source(code)}.")
    yield markdown(constants_table.fitted_and_measured(results), "The constants that it uses.")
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
    for _, own in rows.groupby("origin", sort=False):
        shown = own[["variant", "card", "jax"]].assign(
            card=own.card.mask(own.ran_on != "", own.ran_on + ", as the " + own.card),
            reported=own.seconds.map(format_seconds),
            **{"predicted / reported": own.predicted_s / own.seconds, "limited by": own.limit},
        )
        yield markdown(shown, f"Reported by {real_cards.credits(own)}.")


SECTIONS: list[Callable[[pd.DataFrame], Iterator[str]]] = [
    of_scan,
    of_while_loop,
    limits,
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
