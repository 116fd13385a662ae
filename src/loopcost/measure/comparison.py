"""What `compare` found, as a table for a terminal, as Markdown and as JSON."""

import json
import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from rich.text import Text
from tabulate import tabulate

from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds, without_markup

ABSENT = "absent"
MOST_UNSEEN_SLOWDOWN = 1.25
"""A case whose interval allows more time than this is never passed as unchanged."""
COLUMNS = ["case", "base", "new", "new / base (95%)", "memory", "compile", "changed"]
COLUMN_WIDTHS = (8, 8, 20, 19, 17)


@dataclass(frozen=True)
class Thresholds:
    """What counts as a regression. `slower` and `memory` are in per cent."""

    slower: float = 5
    memory: float = 1
    accepts_other_answers: bool = False

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < math.inf:
                raise ValueError(f"--{name} must be a percentage of at least 0, not {value}")

    def is_slower(self, ratio: Ratio) -> bool:
        """Whether a case takes more time than is allowed, and is beyond doubt slower at all."""
        return ratio.value > 1 + self.slower / 100 and ratio.low > 1

    def cannot_tell(self, ratio: Ratio | None) -> bool:
        """Whether a case that is not beyond doubt slower may yet be much slower."""
        allowed = max(MOST_UNSEEN_SLOWDOWN, 1 + self.slower / 100)
        return bool(ratio and ratio.high > allowed and not self.is_slower(ratio))


@dataclass(frozen=True)
class Side:
    """One case, in one of the two runs or environments."""

    status: str = ABSENT
    detail: str = ""
    seconds: float | None = None
    temp_bytes: int | None = None
    build_s: float | None = None


@dataclass(frozen=True)
class Finding:
    case: str
    base: Side
    new: Side
    ratio: Ratio | None = None
    changed: list[str] = field(default_factory=list)
    """What differs between the sides: any of "program", "compiled code" and "output"."""
    wrong_answer: str = ""
    """Which output differs by more than rounding, and by how much."""
    doubt: str = ""
    """Which output differs in a way that cannot be told from rounding."""

    def regressions(self, thresholds: Thresholds) -> Iterator[str]:
        base, new = self.base, self.new
        if base.status == "ok" and new.status != "ok":
            cause = f" ({new.detail})" if new.detail else ""
            yield f"{self.case} worked before, and is now: {new.status}{cause}"
        if self.wrong_answer and not thresholds.accepts_other_answers:
            yield f"{self.case} gives another answer: {self.wrong_answer}"
        if self.ratio and thresholds.is_slower(self.ratio):
            yield f"{self.case} takes {self.ratio} the time"
        if base.temp_bytes is None or new.temp_bytes is None:
            return
        if new.temp_bytes > (1 + thresholds.memory / 100) * base.temp_bytes:
            yield f"{self.case} needs {new.temp_bytes:,} bytes, up from {base.temp_bytes:,}"

    def doubts(self, thresholds: Thresholds) -> Iterator[str]:
        if thresholds.cannot_tell(self.ratio):
            yield f"{self.case} takes {self.ratio} the time"
        if self.doubt and not thresholds.accepts_other_answers:
            yield f"{self.case} may give another answer: {self.doubt}"

    def cells(self) -> list[str]:
        sides = self.base, self.new
        times = [format_seconds(s.seconds) if s.seconds else s.status for s in sides]
        sizes = [format_bytes(s.temp_bytes) for s in sides if s.temp_bytes is not None]
        builds = [format_seconds(s.build_s) for s in sides if s.build_s]
        memory, ratio = " → ".join(dict.fromkeys(sizes)), str(self.ratio or "")
        return [self.case, *times, ratio, memory, " → ".join(builds), ", ".join(self.changed)]


@dataclass(frozen=True)
class Comparison:
    base: str
    new: str
    """Each side's machine and version of JAX, in words."""
    findings: list[Finding]
    thresholds: Thresholds
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Further lists to show, by their titles."""

    @property
    def regressions(self) -> list[str]:
        return [said for finding in self.findings for said in finding.regressions(self.thresholds)]

    @property
    def undecided(self) -> list[str]:
        return [said for finding in self.findings for said in finding.doubts(self.thresholds)]

    @property
    def _lists(self) -> dict[str, list[str]]:
        lists = self.notes | {"Regressions": self.regressions}
        if not self.undecided:
            return lists
        return {k: v for k, v in lists.items() if v} | {"Could not tell": self.undecided}

    def as_json(self) -> str:
        def written(finding: Finding) -> dict[str, object]:
            is_bounded = finding.ratio is not None and finding.ratio.high < math.inf
            ratio = finding.ratio._asdict() if finding.ratio and is_bounded else None
            is_slower = bool(finding.ratio and self.thresholds.is_slower(finding.ratio))
            return asdict(finding) | {"ratio": ratio, "slower": is_slower}

        found = {"findings": list(map(written, self.findings)), "regressions": self.regressions}
        return json.dumps(asdict(self) | found | {"undecided": self.undecided}, indent=1)

    def as_markdown(self) -> str:
        count = len(self.regressions)
        outcome = f"{count} regression{'s' * (count != 1)}" if count else "No regression"
        if self.undecided and not count:
            outcome = "Could not tell whether there is a regression"
        rows = [list(map(without_markup, finding.cells())) for finding in self.findings]
        parts = [
            f"**{outcome}** from {without_markup(self.base)} to {without_markup(self.new)}.",
            tabulate(rows, COLUMNS, "pipe", disable_numparse=True),
        ]
        for title, items in self._lists.items():
            bullets = "\n".join(f"- {without_markup(item)}" for item in items)
            parts += [f"{without_markup(title)}:", bullets] if items else []
        return "\n\n".join(parts)

    def __rich_console__(self, *_: object) -> Iterator[Text]:
        """The text for a terminal.

        A case's name has a line of its own, so that 80 columns hold its figures.
        """

        def figures(cells: list[str]) -> str:
            pairs = zip(cells, COLUMN_WIDTHS, strict=True)
            return "  " + " ".join(cell.ljust(width) for cell, width in pairs).rstrip()

        def wrapped(text: str, indent: str = "") -> str:
            return textwrap.fill(text, 80, initial_indent=indent, subsequent_indent=indent + "  ")

        yield Text(wrapped(f"From {self.base} to {self.new}"))
        yield Text("\n" + figures(COLUMNS[1:-1]), style="bold")
        for finding in self.findings:
            case, *cells, changed = finding.cells()
            name = wrapped(f"{case} (changed: {changed})" if changed else case)
            style = "red" if any(finding.regressions(self.thresholds)) else ""
            yield Text(f"{name}\n{figures(cells)}", style=style)
        for title, items in self._lists.items():
            yield Text(f"\n{title}:" + ("" if items else " none"), style="bold")
            yield from (Text(wrapped(item, "  ")) for item in items)
