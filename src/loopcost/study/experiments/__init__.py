"""One experiment a file, found by its name, and the values that they return.

Each has `points(plan)`, which yields what to measure without starting a device, and
`work(plan, **params)`, which returns what one point is. That value builds and runs nothing, so the
runner can also start its builds early, or only trace it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic

from loopcost.measure.bench import Entry, Name
from loopcost.measure.records import Kind, Record


@dataclass(frozen=True)
class Timings(Generic[Name]):
    """Variants to check, and then to time against the first."""

    entries: Mapping[Name, Entry]
    timed: bool = True
    """Whether to time them. A time means nothing in an interpreter that simulates each thread."""
    more_rounds: float = 1
    """A factor on the fewest rounds that the profile takes."""
    control: bool = True
    """Whether to keep the record of the first variant, timed against itself."""


@dataclass(frozen=True)
class BuildTimes(Generic[Name]):
    """Variants whose samples are each one whole build from cold caches, or its tracing alone."""

    entries: Mapping[Name, Entry]
    rounds: int
    compiling: bool = True


@dataclass(frozen=True)
class Job:
    """Work that is not a timing, such as compiling or training, and the program it is about."""

    run: Callable[[], Record]
    function: Callable[..., object] | None = None
    args: tuple[object, ...] = ()


@dataclass(frozen=True)
class Jobs(Generic[Name]):
    jobs: Mapping[Name, Job]
    kind: Kind = "measured"
    alone: bool = False
    """Whether they must take turns, because they time something."""


@dataclass(frozen=True)
class Staged:
    """Work that is sized by what some jobs find. Its records replace theirs of the same label.

    To check a stored point, `then` is given that point's records. So what it reads from a job's
    record must also be in the one that replaces it.
    """

    first: Jobs
    then: Callable[[Mapping[str, Record]], "Work"]


Work = Timings | BuildTimes | Jobs | Staged
