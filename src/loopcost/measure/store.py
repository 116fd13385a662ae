"""A run on disk: `run.json` says where and how it was made, and `points.jsonl` holds its points.

docs/results.md describes both.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from loopcost.measure import version1
from loopcost.measure.records import Kind, Record, Status

FORMAT, VERSION = "loopcost run", 3
HARNESS = 1
"""The version of how programs are timed and counted. A point from another version is stale."""
HEADER, POINTS = "run.json", "points.jsonl"
LOCK, LOG = "loopcost.lock", "loopcost.log"
_AMOUNTS = (
    "trace_s",
    "compile_s",
    "temp_bytes",
    "first_call_s",
    "second_call_s",
    "calls_per_sample",
)

Identity = tuple[str, str, int]
"""A point's experiment, key and repeat."""


class StoreError(ValueError):
    """A folder cannot be read as a run, or added to."""


def point_key(params: Mapping[str, Any]) -> str:
    """The parameters that tell points apart. Those that are lists of variants are left out."""
    scalars = sorted((k, v) for k, v in params.items() if not isinstance(v, list | tuple))
    return ", ".join(f"{name}={value}" for name, value in scalars)


def name_of(identity: Identity) -> str:
    experiment, key, repeat = identity
    return f"{experiment} {key}, repeat {repeat}" if repeat else f"{experiment} {key}"


@dataclass(frozen=True)
class StoredPoint:
    """A finished point."""

    experiment: str
    params: dict[str, Any]
    repeat: int
    seconds: float
    commit: str | None
    records: list[Record]
    conditions: dict[str, str | int] = field(default_factory=dict)
    """A card's driver and clocks as the point ended."""
    finished: str | None = None
    """When it ended, in UTC. Before version 3 it is None, as is `harness`."""
    harness: int | None = None
    source: str | None = None
    """A digest of the code, which runs up to loopcost 0.5 hold. It is kept, and never read."""

    @property
    def identity(self) -> Identity:
        return self.experiment, point_key(self.params), self.repeat

    @property
    def worked(self) -> set[str]:
        return {record.variant for record in self.records if record.status == "ok"}

    def __str__(self) -> str:
        return name_of(self.identity)


def read_header(folder: Path) -> dict[str, Any]:
    path = folder / HEADER
    if not path.is_file():
        raise StoreError(f"{folder} is not a run: it has no {HEADER}")
    try:
        header = json.loads(path.read_bytes())
    except ValueError as error:
        raise StoreError(f"{path} is not JSON: {error}") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise StoreError(f"{path} was not written by loopcost")
    if header.get("version") not in (1, 2, VERSION):
        raise StoreError(
            f"{path} has format version {header.get('version')}, and this loopcost reads up to "
            f"{VERSION}; upgrade loopcost"
        )
    try:
        machine = header["machine"]
        header["profile"], header["seed"], header["started"], dict(header["experiments"])
        for text in (machine["platform"], machine["device"], machine["versions"]["jax"]):
            _require(isinstance(text, str), "machine", text)
    except (KeyError, TypeError, ValueError) as error:
        raise StoreError(f"{path} is incomplete: {error!r}") from None
    return header


def read_points(folder: Path) -> list[StoredPoint]:
    """The finished points. A last line that a kill cut short is not one of them."""
    path, version = folder / POINTS, read_header(folder)["version"]
    content = path.read_bytes() if path.exists() else b""
    points: dict[Identity, StoredPoint] = {}
    for number, line in enumerate(content[: intact_length(content)].splitlines(), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            fields = json.loads(text)
            point = _parse(version1.upgrade(fields) if version == 1 else fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StoreError(f"{path}, line {number}, is not a point: {error}") from None
        if points.setdefault(point.identity, point) is not point:
            raise StoreError(f"{path}, line {number}, repeats an earlier point")
    return list(points.values())


def _require(valid: bool, name: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{name} cannot be {value!r}")


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _parse(fields: dict[str, Any]) -> StoredPoint:
    fields["records"] = [Record(**record) for record in fields["records"]]
    point = StoredPoint(**fields)
    kinds = {"experiment": str, "params": dict, "repeat": int, "conditions": dict}
    for name, kind in kinds.items():
        _require(isinstance(getattr(point, name), kind), name, getattr(point, name))
    for name in ("commit", "finished", "source"):
        _require(isinstance(getattr(point, name), str | None), name, getattr(point, name))
    _require(_is_amount(point.seconds), "seconds", point.seconds)
    kinds = {"variant": str, "family": str, "detail": str, "facts": dict, "options": dict}
    for record in point.records:
        values = vars(record)
        for name, kind in (kinds | {"samples_s": list, "program": str}).items():
            _require(isinstance(values[name], kind), name, values[name])
        for name in _AMOUNTS:
            _require(values[name] is None or _is_amount(values[name]), name, values[name])
        _require(record.kind in get_args(Kind), "kind", record.kind)
        _require(record.status in get_args(Status), "status", record.status)
        for sample in record.samples_s:
            _require(_is_amount(sample) and sample > 0, "a sample", sample)
    return point


@dataclass(frozen=True)
class Run:
    name: str
    header: dict[str, Any]
    points: list[StoredPoint]
    folder: Path = Path()

    @property
    def platform(self) -> str:
        return str(self.header["machine"]["platform"])

    @property
    def jax(self) -> str:
        return str(self.header["machine"]["versions"]["jax"])


def read_runs(*folders: str | os.PathLike[str]) -> list[Run]:
    """Each run once, named by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Run("/".join(p.parts[-depth:]), read_header(p), read_points(p), p) for p in paths]


def intact_length(content: bytes) -> int:
    """All of `content`, less an unterminated last line that is only the start of a point."""
    start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    tail, opening = content[start:].rstrip(b"\0"), b'{"experiment":'
    try:
        json.loads(tail)
    except ValueError:
        if opening.startswith(tail[: len(opening)]):
            return start
    return len(content)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The entries that both have and that differ, at any depth."""
    found = []
    for name in (name for name in old if name in new):
        if isinstance(old[name], dict) and isinstance(new[name], dict):
            found += [f"{name}.{change}" for change in differences(old[name], new[name])]
        elif old[name] != new[name]:
            found.append(f"{name}: {old[name]!r} → {new[name]!r}")
    return found
