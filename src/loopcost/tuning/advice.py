"""What `tune` found, and how it is put into words."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Final

from loopcost.measure.records import Record
from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes, format_seconds
from loopcost.tuning.setting import Setting
from loopcost.tuning.step import Call

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

OVER_LIMIT: Final = "over the limit"
CLEAR_GAIN = 1.15


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    code: str
    """The line to paste."""
    status: str = "ok"
    detail: str = ""
    temp_bytes: int | None = None
    compile_s: float | None = None
    """Tracing and compiling."""
    seconds: float | None = None
    """Per call. With no `rounds`, it is a first look that was enough to rule the candidate out."""
    rounds: int = 0
    speedup: Ratio | None = None
    """Over the reference."""

    @classmethod
    def of(cls, setting: Setting, call: Call, record: Record) -> "Candidate":
        status = OVER_LIMIT if "cannot keep this gradient" in record.detail else record.status
        build_s = record.compile_s and record.compile_s + (record.trace_s or 0)
        code = setting.code(call.arguments)
        return cls(setting, code, status, record.detail, record.temp_bytes, build_s)

    @property
    def scan(self) -> Setting:
        """Called as the loop that was tuned is."""
        return self.setting

    def summary(self) -> str:
        outcome = self.status if self.seconds is None else format_seconds(self.seconds)
        size = "" if self.temp_bytes is None else f", {format_bytes(self.temp_bytes)}"
        return f"{self.setting.name}: {outcome}{size}"


@dataclass(frozen=True, repr=False)
class Advice:
    best: Candidate | None
    """The simplest of the fastest candidates. None when nothing fits."""
    candidates: list[Candidate]
    """In the order tried, so the plain loop is first."""
    limit_bytes: int | None
    length: int
    """Of the step's longest scan. A while loop's is unknown, and 0 here."""
    elapsed_s: float
    untried: list[Setting] = field(default_factory=list)
    needs_s: float | None = None
    """About the budget that would finish the search, if this one cut it short."""
    in_doubt: Candidate | None = None
    """One that looked faster than the best, but not beyond the noise."""
    card: str | None = None
    """If there is one, memory is compiled for it and times are predicted."""
    note: str = ""
    """What the model left out, or why no scan at all could fit."""

    @property
    def cut_short(self) -> bool:
        return self.needs_s is not None

    @property
    def reference(self) -> Candidate | None:
        """The first candidate that fitted. The others' outputs were checked against its own."""
        return next((c for c in self.candidates if c.status == "ok"), None)

    @property
    def break_even_calls(self) -> int | None:
        """The calls after which the best has made up for compiling longer than the reference."""
        best, reference = self.best, self.reference
        if self.card or not (
            best and reference and best.seconds and best.speedup and best.speedup.value > 1
        ):
            return None
        extra_s = max((best.compile_s or 0) - (reference.compile_s or 0), 0)
        return math.ceil(extra_s / (best.seconds * (best.speedup.value - 1)))

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate, fastest first."""
        import pandas as pd

        rows = [
            {"setting": c.setting.name, "best": c is self.best}
            | {"family": c.setting.family, "kind": "predicted" if self.card else "measured"}
            | {name: value for name, value in vars(c).items() if name not in ("setting", "speedup")}
            | dict(zip(("speedup", "low", "high"), c.speedup or [math.nan] * 3, strict=True))
            for c in self.candidates
        ]
        return pd.DataFrame(rows).sort_values(["seconds", "temp_bytes"], ignore_index=True)

    @property
    def verdict(self) -> str:
        best, reference = self.best, self.reference
        if best is None or reference is None:
            return self.note or self._why_nothing()
        name, is_plain = best.setting.name, best is self.candidates[0]
        if self.card:
            sentences = [*self._from_the_model(best), "Nothing was run or checked.", self.note]
        else:
            sentences = [
                f"Keep plain {name}: nothing tried was clearly faster."
                if is_plain
                else f"Use {name}.",
                f"It takes {format_seconds(best.seconds or 0)} a call in "
                f"{format_bytes(best.temp_bytes or 0)} of temporary memory, and "
                f"{format_seconds(best.compile_s or 0)} to compile.",
                *self._comparisons(best, reference),
            ]
        if self.cut_short:
            sentences.append("The budget ended before the search did.")
        return " ".join(filter(None, sentences))

    def _from_the_model(self, best: Candidate) -> list[str]:
        name = best.setting.name
        holds = (
            f"Compiled for the {self.card}, it holds {format_bytes(best.temp_bytes or 0)} of "
            "temporary memory"
        )
        if not best.seconds:
            return [
                "It could not tell which setting is fastest, since a loop of unknown length has no "
                f"predicted time; tune on the card itself. The simplest that fits is {name}.",
                f"{holds}.",
            ]
        return [
            f"Keep plain {name}." if best is self.candidates[0] else f"Use {name}.",
            f"{holds}, and is predicted to take {format_seconds(best.seconds)} a call.",
        ]

    def _comparisons(self, best: Candidate, reference: Candidate) -> list[str]:
        said, plain = [], self.candidates[0]
        if best is not reference and best.speedup:
            said.append(f"Its speed is {best.speedup} that of {reference.setting.name}.")
            if calls := self.break_even_calls:
                said.append(f"That repays the longer compile after {calls:,} calls.")
        if self.in_doubt:
            said.append(
                f"It could not tell whether {self.in_doubt.setting.name} is faster, since the "
                "interval includes a tie; a larger budget or a quieter machine may."
            )
        if reference is not plain:
            said.append(
                f"Plain {plain.setting.name} was not run, so outputs were checked against "
                f"{reference.setting.name}."
            )
        return said

    @property
    def coverage(self) -> str:
        """What was tried, what was not, and what it would take to finish."""
        tried = [candidate.setting for candidate in self.candidates]
        factors = sorted({setting.unroll for setting in tried})
        said = [
            f"It tried {len(tried)} of {len(tried) + len(self.untried)} settings, with unroll "
            f"{', '.join(map(str, factors))}."
        ]
        if self.untried:
            names = [setting.name for setting in self.untried]
            more = f", and {len(names) - 4} more" if len(names) > 4 else ""
            said.append(f"Not tried: {', '.join(names[:4])}{more}.")
        if self.needs_s:
            said.append(f"A budget of about {math.ceil(self.needs_s)} s would finish the search.")
        elif self.untried:
            said.append("The settings that lead up to those did not help.")
        return " ".join(said)

    def _why_nothing(self) -> str:
        over = [c for c in self.candidates if c.status == OVER_LIMIT and c.temp_bytes is not None]
        if not over:
            first = self.candidates[0]
            return f"No candidate tried worked. {first.setting.name}: {first.detail}"
        smallest = min(over, key=lambda c: c.temp_bytes or 0)
        needs = f"{format_bytes(smallest.temp_bytes or 0)} ({smallest.temp_bytes:,} bytes)"
        needs += f", compiled for the {self.card}" if self.card else ""
        failed = [c for c in self.candidates if c.status != OVER_LIMIT]
        outcome = "Nothing fits"
        if self.cut_short:
            outcome = "The budget ended before anything that fits was found, so give more"
        elif failed:
            outcome = f"Nothing that works fits ({failed[0].setting.name}: {failed[0].detail})"
        return f"{outcome}; the smallest tried, {smallest.setting.name}, needs {needs}."

    @property
    def diagnosis(self) -> str:
        """What limits the loop, judged by which changes made a difference."""
        plain, best = self.candidates[0], self.best
        if self.card:
            known = best and best.detail
            return (
                f"By the model it is limited by {known}." if known else "The model names no limit."
            )
        sizes = [c.temp_bytes for c in self.candidates if c.temp_bytes is not None]
        if len(sizes) < 2 or plain.temp_bytes is None:
            return "Too few candidates were compiled to say what limits the loop."
        name = plain.setting.name
        saved = f"plain {name} holds {format_bytes(plain.temp_bytes)}"
        if plain.status == OVER_LIMIT and min(sizes) * CLEAR_GAIN < plain.temp_bytes:
            return (
                f"Saved residuals limit it: {saved}, and checkpoints bring that to "
                f"{format_bytes(min(sizes))}."
            )
        if plain.status not in ("ok", OVER_LIMIT):
            return f"Plain {name} is recorded as {plain.status}: {plain.detail}"
        if best is None or plain.seconds is None:
            return f"The body limits it: {saved}, and the checkpoints tried save little of that."
        takes = f"plain {name} takes {format_seconds(plain.seconds)} a call"
        if self.length:
            takes = f"plain {name} takes {format_seconds(plain.seconds / self.length)} a step"
        return self._what_limits_the_time(best, takes, saved)

    def _what_limits_the_time(self, best: Candidate, takes: str, saved: str) -> str:
        plain = self.candidates[0]
        # Unrolling the whole loop is left out, since that also changes what is saved.
        unrolled = [
            c
            for c in self.candidates
            if c.seconds or c.speedup
            if c.setting == replace(plain.setting, unroll=c.setting.unroll)
            if c.setting.unroll not in (1, self.length)
        ]
        gain = best.speedup.value if best.speedup else 1
        if gain < CLEAR_GAIN and (not unrolled or self.in_doubt):
            return f"These timings do not show what limits it: {takes}."
        if gain < CLEAR_GAIN:
            factors = ", ".join(str(c.setting.unroll) for c in unrolled)
            return (
                f"The body limits it: {takes}, and neither unroll {factors} nor anything else "
                f"tried clearly gains {CLEAR_GAIN - 1:.0%}."
            )
        clear_gains = [c.speedup.value for c in unrolled if c.speedup and c.speedup.low > 1]
        if (by_unrolling := max(clear_gains, default=1)) >= max(CLEAR_GAIN, gain**0.5):
            return (
                f"Overhead per step limits it: {takes}, and unrolling alone makes it "
                f"{by_unrolling:.2f}× as fast."
            )
        held = best.temp_bytes or 0
        gained = f"{best.setting.name}, which holds {format_bytes(held)}, is {gain:.2f}× as fast"
        if held * CLEAR_GAIN < (plain.temp_bytes or 0):
            return f"Saved residuals limit it: {saved}, and {gained}."
        if best.setting.function == "loopcost.while_loop":
            return f"Recomputation limits it: {saved}, and {gained}."
        return f"The body limits it, as XLA compiles it: {saved}, yet {gained}."

    def __repr__(self) -> str:
        from loopcost.tuning import display

        return display.as_text(
            self.verdict,
            self.best.code if self.best else None,
            f"{self.diagnosis} {self.coverage}",
            self.table,
        )

    def _repr_html_(self) -> str:
        from loopcost.tuning import display

        code = self.best.code if self.best else None
        prose = f"{self.verdict} {self.diagnosis} {self.coverage}"
        return display.as_html(prose, code, self.plot(), self.table)

    def plot(self) -> "Figure":
        """Time against memory."""
        from loopcost.tuning import display

        return display.plot(self.table, self.limit_bytes)
