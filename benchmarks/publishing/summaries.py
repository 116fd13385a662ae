"""The tables of results that only docs/benchmarks.md shows."""

import numpy as np
import pandas as pd
from scipy.stats import gmean

from loopcost.measure import table
from loopcost.measure.units import format_bytes
from loopcost.study.analysis.fusing import OVER_THE_BEST_UNROLL, beside_stock
from loopcost.study.analysis.select import NotMeasuredError, leading
from loopcost.study.analysis.standings import EQUINOX_WHILE, LAX_SCAN, LOOPCOST_SCAN
from loopcost.workloads.filters import SIX


def rows_of(results: pd.DataFrame, experiment: str, baseline: str | None = None) -> pd.DataFrame:
    return leading(results[results.experiment == experiment], baseline)


def limits(results: pd.DataFrame) -> pd.DataFrame:
    rows = rows_of(results, "memory_limit").query("family == 'loopcost.scan'")
    return rows.assign(used=rows.temp_bytes / rows.limit_bytes)


def picks(results: pd.DataFrame) -> pd.DataFrame:
    found = []
    rows = rows_of(results, "tuning")
    for _, point in rows.groupby("point", sort=False):
        for _, advice in point[point.variant.str.startswith("advice, ")].iterrows():
            timed = point[(point.ratio > 0) & (point.temp_bytes <= advice.limit_bytes)]
            best = timed.variant[timed.ratio.idxmin()] if len(timed) else None
            pick = table.against(point, best or "").query("variant == @advice.pick")
            found.append(
                {"step": advice.loop, "limit": format_bytes(advice.limit_bytes)}
                | {"budget": advice.budget if advice.is_timed else 0, "compiles": advice.tried}
                | {
                    "seconds": advice.elapsed_s,
                    "held / limit": advice.temp_bytes / advice.limit_bytes,
                }
                | {"pick": advice.pick, "best that fits": best}
                | {"pick / best": pick.ratio.item() if len(pick) else np.nan}
            )
    if not found:
        raise NotMeasuredError
    return pd.DataFrame(found)


def over_rolled(rows: pd.DataFrame) -> pd.DataFrame:
    """Our settings, with `over`: the time over that with no `unroll` or `block`."""
    rows = rows[rows.family.isin([LOOPCOST_SCAN, LAX_SCAN])].sort_values("family")
    options = rows.reindex(columns=["memory", "hoist", "block"]).astype(object).fillna("")
    # With ample memory it is lax.scan, which every workload has, and which sorts first.
    memory = options.memory.mask(rows.family == LAX_SCAN, "ample")
    rolled = rows.ratio.where((rows.unroll == 1) & (options.block == ""))
    base = rolled.groupby([rows.workload, memory, options.hoist]).transform("first")
    return rows.assign(over=rows.ratio / base)[rows.ours]


def waits(results: pd.DataFrame) -> pd.DataFrame:
    """Compiled rows, with `over`: the waits for the host over Equinox's."""
    code = leading(results.query("experiment == 'early_stop_code'"))
    theirs = code.host_waits.where(code.variant == EQUINOX_WHILE)
    return code.assign(over=code.host_waits / theirs.groupby(code.point).transform("max"))


def in_short(rows: pd.DataFrame) -> dict[str, float]:
    """The figures that sum up `fuse` on one version of JAX, each a ratio to stock JAX."""
    loops = beside_stock(rows.query("experiment == 'fusion'")).set_index(["loop", "of"])
    six = [(build.__name__, "gradient") for build in SIX]
    sized = rows.query("experiment == 'fuse_sizes' and ratio > 0")
    fused = sized.query("variant == 'fuse'")
    many_sensors = fused[fused.loop.str.startswith("kalman, ")].set_index("size").ratio
    builds = sized.assign(build_s=sized.trace_s + sized.compile_s).query(
        "loop.str.contains('kalman')"
    )
    builds = builds.pivot_table("build_s", "point", "variant")
    over_the_best = loops[OVER_THE_BEST_UNROLL]
    return {
        "six gradients, geometric mean (best unroll)": gmean(over_the_best[six]),
        "dynamax's value (best unroll)": over_the_best["dynamax", "value"],
        "dynamax's gradient (best unroll)": over_the_best["dynamax", "gradient"],
        "a gradient with no algebra (best unroll)": over_the_best["orbits", "gradient"],
        "the worst of any loop (best unroll)": over_the_best.max(),
        **{f"Kalman gradient, {n:.0f} states and sensors": r for n, r in many_sensors.items()},
        "the worst of any loop and size": max(fused.ratio.max(), loops.fused.max()),
        "compiling with 4 states, median": loops["its compile"].median(),
        "compiling with 4 states, worst": loops["its compile"].max(),
        "compiling a Kalman filter of any size, worst": (builds.fuse / builds["lax.scan"]).max(),
    }
