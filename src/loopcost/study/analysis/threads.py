"""What the two threads reported, as rows to set beside our own."""

import pandas as pd

from loopcost.study.analysis import select

_OUR_LABELS = {"python loop": "Python loop", "equinox checkpointed scan": "Equinox"}


def first() -> pd.DataFrame:
    """The milliseconds of a call, by T and by loop."""
    return select.reported("pallas_a6000").pivot(index="T", columns="loop", values="call_ms")


def first_ratios() -> pd.DataFrame:
    """`fori_loop`'s time over the Python loop's."""
    label, ratios = "fori_loop in the thread, on an A6000", first().fori_loop / first().python
    rows = ratios.reset_index(name="ratio")
    return rows.assign(variant=label, family=label, unroll=1, kind="reported")


def second_ratios() -> pd.DataFrame:
    """The time for a token over `lax.scan`'s. The thread ran each at a batch of its own."""
    thread = select.reported("universal_transformer")
    variant = thread.strategy.replace(_OUR_LABELS)
    return thread.assign(
        variant=variant,
        family=variant.str.removesuffix(" unroll=2"),
        unroll=variant.str.endswith("unroll=2").map({True: 2, False: 1}),
        ratio=thread.tokens_per_s[variant == "lax.scan"].item() / thread.tokens_per_s,
        kind="reported",
    )
