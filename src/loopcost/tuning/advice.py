"""What `tune` found, and how it is put into words."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from loopcost.measure.units import format_bytes, format_seconds
from loopcost.tuning.candidate import OVER_LIMIT, Candidate
from loopcost.tuning.plan import Plan

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CLEAR_GAIN = 1.15


@dataclass(frozen=True, repr=False)
class Advice:
    best: Candidate | None
    """The simplest of the fastest candidates. None when nothing fits."""
    candidates: list[Candidate]
    """The candidates in the order tried, so that the plain loop is first."""
    limit_bytes: int | None
    elapsed_s: float
    is_timed: bool = True
    untried: list[Plan] = field(default_factory=list)
    needs_s: float | None = None
    """About the budget that would finish the search, if this one cut it short."""
    in_doubt: Candidate | None = None
    """A candidate that looked faster than the best, but not beyond the noise."""
    card: str | None = None
    """The card that the advice is for, if any. Memory is then compiled for it, and times are
    predicted."""
    caveat: str = ""
    """What the card's model left out."""
    held_bytes: int = 0
    """What the arguments and results take on one device."""
    busiest_loop: str = ""
    """Where the loss as it is written has most of its launches, if those limit it on a card."""
    beyond_any_setting: str = ""
    """What most of the smallest candidate's memory is, if no setting can save it."""

    @property
    def reference(self) -> Candidate | None:
        """The first candidate that fitted. The others' outputs were checked against its own."""
        return next((c for c in self.candidates if c.status == "ok"), None)

    @property
    def break_even_calls(self) -> int | None:
        """The calls after which the best has made up for compiling longer than the reference."""
        best, reference = self.best, self.reference
        if not self.is_timed or not (
            best and reference and best.seconds and best.speedup and best.speedup.value > 1
        ):
            return None
        extra_s = max((best.compile_s or 0) - (reference.compile_s or 0), 0)
        return math.ceil(extra_s / (best.seconds * (best.speedup.value - 1)))

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate, fastest first."""
        import pandas as pd

        figures = ("code", "status", "detail", "temp_bytes", "compile_s", "seconds", "rounds")
        rows = [
            {"setting": c.plan.name, "best": c is self.best}
            | {"family": next((setting.family for setting in c.plan.settings), "as written")}
            | {"kind": "measured" if self.is_timed else "predicted"}
            | {name: getattr(c, name) for name in figures}
            | dict(zip(("speedup", "low", "high"), c.speedup or [math.nan] * 3, strict=True))
            for c in self.candidates
        ]
        table = pd.DataFrame(rows).astype({"seconds": float})
        return table.sort_values(["seconds", "temp_bytes"], ignore_index=True)

    @property
    def _plain(self) -> str:
        plan = self.candidates[0].plan
        return f"plain {plan.name}" if plan.rewrites else "the loss as it is written"

    @property
    def verdict(self) -> str:
        best, reference = self.best, self.reference
        if best is None or reference is None:
            return self._why_nothing()
        name, is_plain = best.plan.name, best is self.candidates[0]
        if not self.is_timed:
            sentences = [*self._from_the_model(best), self.caveat]
        else:
            sentences = [
                f"Keep {self._plain}: nothing tried was clearly faster."
                if is_plain
                else f"Use {name}.",
                f"It takes {format_seconds(best.seconds or 0)} a call in "
                f"{format_bytes(best.temp_bytes or 0)} of temporary memory, and "
                f"{format_seconds(best.compile_s or 0)} to compile.",
                *self._comparisons(best, reference),
            ]
        if self.untried:
            sentences.append("The budget ended before the search did.")
        return " ".join(filter(None, sentences))

    def _from_the_model(self, best: Candidate) -> list[str]:
        name, target = best.plan.name, f"the {self.card}" if self.card else "this device"
        takes = f", and is predicted to take {format_seconds(best.seconds)}" if best.seconds else ""
        opening = f"Keep {self._plain}." if best is self.candidates[0] else f"Use {name}."
        if self.card and best.seconds is None:
            holds = f"holds {format_bytes(best.temp_bytes or 0)} of temporary memory"
            return [f"Compiled for {target}, {name} fits, and {holds}."]
        return [
            opening,
            f"Compiled for {target}, it holds {format_bytes(best.temp_bytes or 0)} of temporary "
            f"memory{takes}.",
            "Nothing was run or checked, so that it is the fastest is only predicted"
            + ("." if best.seconds else ", from the work that each candidate does."),
        ]

    def _comparisons(self, best: Candidate, reference: Candidate) -> list[str]:
        said, plain = [], self.candidates[0]
        if best is not reference and best.speedup:
            said.append(f"Its speed is {best.speedup} that of {reference.plan.name}.")
            if calls := self.break_even_calls:
                said.append(f"That repays the longer compile after {calls:,} calls.")
        if self.in_doubt:
            said.append(
                f"It could not tell whether {self.in_doubt.plan.name} is faster, but a "
                "larger budget or a quieter machine may."
            )
        if reference is not plain:
            said.append(
                f"Plain {plain.plan.name} was not run, so outputs were checked against "
                f"{reference.plan.name}."
            )
        return said

    @property
    def coverage(self) -> str:
        """What was tried, what was not, and what it would take to finish."""
        compiled = len(self.candidates)
        said = [f"It compiled {compiled} of {compiled + len(self.untried)} candidates."]
        if self.untried:
            names = [plan.name for plan in self.untried]
            more = f", and {len(names) - 4} more" if len(names) > 4 else ""
            said.append(f"Not tried: {'; '.join(names[:4])}{more}.")
        if self.needs_s:
            said.append(f"A budget of about {math.ceil(self.needs_s)} s would finish the search.")
        return " ".join(said)

    def _why_nothing(self) -> str:
        if (self.limit_bytes or 0) < 0:
            device = f"the {self.card}" if self.card else "this device"
            held, usable = self.held_bytes, self.held_bytes + (self.limit_bytes or 0)
            return (
                f"Nothing fits: the arguments and results alone take {format_bytes(held)}, and JAX "
                f"can use {format_bytes(usable)} of {device}."
            )
        over = [c for c in self.candidates if c.status == OVER_LIMIT and c.temp_bytes is not None]
        if not over:
            first = self.candidates[0]
            return f"No candidate tried worked. {first.plan.name}: {first.detail}"
        smallest = min(over, key=lambda c: c.temp_bytes or 0)
        needs = f"{format_bytes(smallest.temp_bytes or 0)} ({smallest.temp_bytes:,} bytes)"
        needs += f", compiled for the {self.card}" if self.card else ""
        failed = [c for c in self.candidates if c.status != OVER_LIMIT]
        outcome = "Nothing fits"
        if failed:
            outcome = f"Nothing that works fits ({failed[0].plan.name}: {failed[0].detail})"
        said = f"{outcome}; the smallest found, {smallest.plan.name}, needs {needs}."
        return f"{said} {self.beyond_any_setting}".strip()

    @property
    def diagnosis(self) -> str:
        """What limits the loop, judged by which changes made a difference."""
        plain, best = self.candidates[0], self.best
        if self.card:
            busiest = f"As written, most launches and waits are in {self.busiest_loop}. "
            limit = (
                f"By the model the best is limited by {best.detail}."
                if best and best.detail
                else ""
            )
            return f"{busiest * bool(self.busiest_loop)}{limit}".strip()
        if plain.temp_bytes is None or plain.status not in ("ok", OVER_LIMIT):
            return f"Plain {plain.plan.name} is recorded as {plain.status}: {plain.detail}"
        holds = f"{self._plain} holds {format_bytes(plain.temp_bytes)}"
        if plain.status == "ok" and best:
            return self._what_limits_the_time(plain, best, holds)
        least = min(c.temp_bytes for c in self.candidates if c.temp_bytes is not None)
        if best is None and self.beyond_any_setting:
            return f"No setting of a loop helps enough: {holds}."
        if least * CLEAR_GAIN < plain.temp_bytes:
            saved = f"checkpoints bring that to {format_bytes(least)}"
            return f"Saved residuals limit it: {holds}, and {saved}."
        return f"The body limits it: {holds}, and no setting tried saves much of that."

    def _what_limits_the_time(self, plain: Candidate, best: Candidate, holds: str) -> str:
        if plain.seconds is None:
            return f"Only timing can say what limits it: {holds}."
        takes = f"{self._plain} takes {format_seconds(plain.seconds)} a call"
        gain = best.speedup.value if best.speedup else 1
        if gain < CLEAR_GAIN:
            was_unrolled = any(c.speedup and "unroll" in c.plan.name for c in self.candidates[1:])
            if self.in_doubt or not was_unrolled:
                return f"These timings do not show what limits it: {takes}."
            return f"The body limits it: {takes}, and nothing tried gains {CLEAR_GAIN - 1:.0%}."
        gained = f"{best.plan.name} is {gain:.2f}× as fast"
        only_unrolls = [replace(s, unroll=1) for s in best.plan.settings] == [
            replace(s, unroll=1) for s in plain.plan.settings
        ]
        if best.plan.is_fused or only_unrolls:
            return f"Overhead per step limits it: {takes}, and {gained}."
        held, plain_bytes = best.temp_bytes or 0, plain.temp_bytes or 0
        if held * CLEAR_GAIN < plain_bytes:
            return f"Saved residuals limit it: {holds}, and in {format_bytes(held)} {gained}."
        if held > CLEAR_GAIN * plain_bytes and best.plan.has_a_limit:
            return f"Recomputation limits it: {holds}, and in {format_bytes(held)} {gained}."
        return f"The body limits it, as XLA compiles it: {takes}, yet {gained}."

    def _how_to_apply(self) -> str | None:
        if not (self.best and self.best.code):
            return None
        return f"loss = advice.best.loss\n\n# Or, by hand:\n{self.best.code}"

    def __repr__(self) -> str:
        from loopcost.tuning import display

        return display.as_text(
            self.verdict,
            self._how_to_apply(),
            f"{self.diagnosis} {self.coverage}".strip(),
            self.table,
        )

    def _repr_html_(self) -> str:
        from loopcost.tuning import display

        code = self._how_to_apply()
        prose = f"{self.verdict} {self.diagnosis} {self.coverage}"
        return display.as_html(prose, code, self.plot(), self.table)

    def plot(self) -> "Figure":
        """A figure of each candidate's time against its memory."""
        from loopcost.tuning import display

        return display.plot(self.table, self.limit_bytes)
