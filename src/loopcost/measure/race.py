"""`loopcost.race`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from loopcost.measure.arguments import Arguments
from loopcost.measure.attempts import Attempts
from loopcost.measure.bench import Bench
from loopcost.measure.contest import Contest
from loopcost.measure.progress import reporter
from loopcost.measure.records import CONTROL
from loopcost.measure.timing import Effort
from loopcost.measure.units import require_seconds

if TYPE_CHECKING:
    import pandas as pd


def race(
    functions: Mapping[str, Callable[..., object]],
    *args: object,
    seconds: float = 0.3,
    progress: bool = True,
) -> "pd.DataFrame":
    """Compile each function, check its output against the first's, and time those that agree.

    Args:
        functions: By name. One that is wrong or fails says so in its row, and is not timed.
        args: Pytrees, modules and refs. Each call gets them as they are, and none changes them.
        seconds: About how long to sample each function for.
        progress: Whether to show progress on standard error.

    Returns:
        A row for each function, with the columns of docs/results.md.
    """
    from loopcost.measure import table

    if not (
        isinstance(functions, Mapping) and functions and all(map(callable, functions.values()))
    ):
        raise TypeError("race takes a dict from names to functions, and then their arguments")
    if len({CONTROL, *map(str, functions)}) <= len(functions):
        raise ValueError(f"the names must differ from one another, and from {CONTROL!r}")
    require_seconds("seconds", seconds)
    arguments, say = Arguments(args), reporter(progress)
    contest = Contest(arguments)

    def announce(label: str | None) -> None:
        if label:
            say(f"building {label}")

    bench = Bench(Effort(seconds, 6, 100), attempts=Attempts(announce))
    entries = {name: contest.entry(arguments.flat(f)) for name, f in functions.items()}
    return table.of_records(bench.compare(entries))
