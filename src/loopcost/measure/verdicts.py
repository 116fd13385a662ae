"""`verdicts.json`: which of a run's points were found to be of today's programs.

A verdict names the digest of the source that it was reached for, and says nothing of any other.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args

from loopcost.measure.store import HARNESS, VERDICTS, StoredPoint

Verdict = Literal["same", "lacking", "outdated", "changed", "unchecked"]
"""A point that is "lacking" has today's programs, but not all of today's variants. One that is
"outdated" has them too, but the code that counted or ran them has been edited since."""

_ENTRY = re.compile(r"(same|lacking|outdated|changed) in [0-9a-f]+")


def _name(point: StoredPoint) -> str:
    return f"{point} at {point.finished}"


def entry(point: StoredPoint, verdict: Verdict, source: str) -> dict[str, str]:
    return {_name(point): f"{verdict} in {source}"}


def read(folder: Path) -> dict[str, str] | None:
    """The verdicts in a run's folder.

    None if the file is somebody else's, and so must be left alone.
    """
    path = folder / VERDICTS
    if not path.exists():
        return {}
    try:
        kept = dict(json.loads(path.read_bytes()))
        return kept if kept and all(map(_ENTRY.fullmatch, kept.values())) else None
    except (OSError, ValueError, TypeError):
        return None


def encode(entries: Mapping[str, str]) -> bytes:
    return json.dumps(entries, indent=0, sort_keys=True).encode() + b"\n"


def look_up(entries: Mapping[str, str] | None, point: StoredPoint, source: str | None) -> Verdict:
    if point.harness not in (None, HARNESS):
        return "changed"
    kept = (entries or {}).get(_name(point))
    return next((v for v in get_args(Verdict) if kept == f"{v} in {source}"), "unchecked")
