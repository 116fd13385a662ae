"""Adding to a run. A point is appended and synced, so a kill costs at most the point in hand."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from loopcost.measure.files import write_through, write_whole
from loopcost.measure.privacy import is_a_path, without_home, without_paths
from loopcost.measure.store import (
    FORMAT,
    HEADER,
    LOCK,
    POINTS,
    VERSION,
    StoredPoint,
    StoreError,
    differences,
    intact_length,
    read_header,
    read_points,
)


class MadeOtherwiseError(StoreError):
    """A run cannot be resumed, because its times belong to another machine or other code."""

    def __init__(self, folder: Path, difference: str) -> None:
        self.cause = f"{folder} holds a run made otherwise ({difference})"
        super().__init__(f"{self.cause}. Choose another folder.")


def _compact(value: Any) -> Any:
    """A value as it is stored. A float keeps five significant digits, and a path its last part."""
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: _compact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_compact(item) for item in value]
    return without_paths(str(value)) if is_a_path(value) else value


class Writer:
    """The one process that may add to a run. Get one from `writing`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def begin(self, header: dict[str, Any]) -> list[StoredPoint]:
        """Start the run, or resume it if nothing has changed. Returns its finished points."""
        header, finished = json.loads(json.dumps(header)), []
        if (self.folder / HEADER).exists():
            stored, finished = read_header(self.folder), read_points(self.folder)
            if changes := _obstacles(stored, header):
                raise MadeOtherwiseError(self.folder, "; ".join(changes))
            header = stored | {"experiments": header["experiments"] | stored["experiments"]}
        else:
            started = datetime.now(UTC).isoformat(timespec="seconds")
            header = {"format": FORMAT, "version": VERSION, "started": started, **header}
        self._replace(HEADER, json.dumps(header, indent=2).encode() + b"\n")
        return finished

    def amend(self, **fields: object) -> None:
        header = read_header(self.folder) | fields
        self._replace(HEADER, json.dumps(header, indent=2).encode() + b"\n")

    def set_aside(self) -> Path:
        """Move the run into a new folder within its own, so that another can begin."""
        places = (self.folder / "earlier" / str(number) for number in count(1))
        kept = next(place for place in places if not place.exists())
        kept.mkdir(parents=True)
        for name in (POINTS, HEADER):
            if (self.folder / name).exists():
                (self.folder / name).rename(kept / name)
        return kept

    def replace(self, point: StoredPoint) -> None:
        """Store a point in place of its earlier try, which is kept until this one is safe."""
        stored = read_points(self.folder)
        lines = [_line(point if old.identity == point.identity else old) for old in stored]
        self._replace(POINTS, b"".join(lines))

    def _replace(self, name: str, content: bytes) -> None:
        write_whole({self.folder / name: content})

    def append(self, point: StoredPoint) -> None:
        line = _line(point)
        with (self.folder / POINTS).open("a+b") as file:
            file.seek(0)
            content = file.read()
            intact = content[: intact_length(content)]
            file.truncate(len(intact))
            write_through(file, line if intact[-1:] in (b"", b"\n", b"\r") else b"\n" + line)


def _line(point: StoredPoint) -> bytes:
    left_out = [name for name in ("conditions", "source") if not getattr(point, name)]
    fields = {name: value for name, value in vars(point).items() if name not in left_out}
    records = (replace(record, detail=without_paths(record.detail)) for record in point.records)
    fields["records"] = [
        {name: v for name, v in _compact(asdict(record)).items() if v not in (None, "", [], {})}
        for record in records
    ]
    return without_home(json.dumps(fields, separators=(",", ":"), default=str)).encode() + b"\n"


def _obstacles(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Why new points may not join a stored run."""
    if stored["version"] != VERSION:
        return ["an earlier loopcost measured it, and did not record which programs it timed"]

    def essentials(header: Mapping[str, Any]) -> dict[str, Any]:
        machine = {"environment": []} | header["machine"]
        machine["driver"] = re.sub(r"\..*", "", machine.get("driver") or "")
        machine["xla_flags"] = without_paths(machine.get("xla_flags", ""))
        kept = {name: header[name] for name in ("profile", "seed", "experiments")}
        return kept | {"machine": machine}

    before, now = essentials(stored), essentials(wanted)
    # A parameter that is newer than the run was not set in it.
    before["experiments"] = {
        name: dict.fromkeys(now["experiments"].get(name, ())) | chosen
        for name, chosen in before["experiments"].items()
    }
    return differences(before, now)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Hold the folder's lock, which the system releases however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / POINTS).exists() or (folder / HEADER).exists():
            read_header(folder)
        with filelock.FileLock(folder / LOCK, blocking=False):
            yield Writer(folder)
    except filelock.Timeout:
        raise StoreError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise StoreError(
            f"cannot write to {folder}: {error.strerror or error}. Finished points are kept."
        ) from error
