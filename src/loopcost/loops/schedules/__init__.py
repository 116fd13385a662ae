"""The ways to checkpoint a scan. To add one, subclass `Schedule` in a file, and import it here."""

from loopcost.loops.schedules import binomial, chunks, everything, nested, stock  # noqa: F401
from loopcost.loops.schedules.base import Schedule


def kinds() -> list[type[Schedule]]:
    """Fastest first."""
    return sorted(Schedule.__subclasses__(), key=lambda kind: kind.extra_passes)


def names() -> tuple[str, ...]:
    """The values of `checkpoint=`."""
    return tuple(dict.fromkeys(name for kind in kinds() for name in kind.names))
