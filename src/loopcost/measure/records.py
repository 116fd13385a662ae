"""What is known about one variant at one point. docs/results.md describes each field."""

from dataclasses import dataclass, field
from typing import Any, Literal

from loopcost.measure.variant import Option, Variant

Kind = Literal["measured", "compiled"]
Status = Literal[
    "ok",
    "wrong",
    "undecided",
    "out of memory",
    "over the limit",
    "unsupported",
    "timed out",
    "crashed",
    "failed",
]

CONTROL = "A/A"
"""The name under which a comparison's first variant is timed a second time."""
WHOLE_POINT = "(all)"
"""The variant of a record that stands for a failure outside any one variant."""
SEVERAL = "(several)"
"""What is announced while variants are built side by side, when a crash could be any one's."""


@dataclass(frozen=True)
class Record:
    variant: str
    kind: Kind = "measured"
    status: Status = "ok"
    detail: str = ""
    trace_s: float | None = None
    compile_s: float | None = None
    temp_bytes: int | None = None
    first_call_s: float | None = None
    second_call_s: float | None = None
    calls_per_sample: int | None = None
    samples_s: list[float] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    family: str = ""
    """The variant's family, such as "lax.scan". It is empty for a variant that has only a name."""
    options: dict[str, Option] = field(default_factory=dict)
    program: str = ""
    """The digest of what was traced."""
    shared_build: bool | None = None
    """True if it was built beside others, so that `trace_s` and `compile_s` mean little."""

    @classmethod
    def of(cls, variant: Variant | str) -> "Record":
        if isinstance(variant, Variant):
            return cls(str(variant), family=variant.family, options=variant.options)
        return cls(str(variant))


class WrongAnswerError(Exception):
    """A variant's output is not what it should be."""


class UndecidedError(Exception):
    """A variant's output differs, and rounding alone could have made it so."""


def status_of(error: Exception) -> Status:
    if isinstance(error, UndecidedError):
        return "undecided"
    if isinstance(error, WrongAnswerError):
        return "wrong"
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory"
    if isinstance(error, NotImplementedError) or "UNIMPLEMENTED" in str(error):
        return "unsupported"
    return "failed"


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
