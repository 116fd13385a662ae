"""What a user may ask of a loop, checked once."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

Policy = Callable[..., bool] | None

CHECKPOINTS = ("none", "step", "nested", "binomial")
MOST_WRITTEN_OUT = 10_000
"""The most steps in one trip of a loop. More take minutes to compile."""
_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b|bytes?)?")


def parse_bytes(size: str | float) -> int:
    """Read "2GB" as decimal, and "1.5 GiB" or "512m" as binary. A number counts bytes."""
    count = math.nan
    if isinstance(size, Real) and not isinstance(size, bool):
        count = float(size)
    elif match := isinstance(size, str) and _SIZE.fullmatch(size.strip().lower().replace("_", "")):
        number, prefix, suffix = match.groups()
        count = float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " ")
    if 0 < count < 1:
        raise ValueError(f"memory={size!r} is less than a byte; give a size, not a share")
    if not 0 <= count < math.inf:
        raise ValueError(f"memory must be bytes, or text like '2GB' or '1.5 GiB', not {size!r}")
    return int(count)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int known while tracing, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def unroll_factor(unroll: int | bool, length: int | None) -> int:
    """The steps in one trip. As in `lax.scan`, True and 0 are all of them, and False is one.

    `length` is None if it is not known while tracing.
    """
    if not isinstance(unroll, Integral):
        raise TypeError(f"unroll must be an int or a bool, not {unroll!r}")
    if unroll < 0:
        raise ValueError(f"unroll must be at least 1, or True for the whole loop, not {unroll}")
    if unroll is False:
        return 1
    is_whole = unroll is True or unroll == 0
    if length is not None:
        return max(length if is_whole else min(int(unroll), length), 1)
    if is_whole:
        raise ValueError(
            f"unroll={unroll} is the whole loop, whose length must then be known while tracing; "
            "give a number of at least 1 instead"
        )
    return int(unroll)


def require_compilable(function: str, written_out: int) -> None:
    if written_out > MOST_WRITTEN_OUT:
        raise ValueError(
            f"{function} would write out {written_out:,} steps, which takes too long to compile; "
            f"it allows {MOST_WRITTEN_OUT:,}"
        )


@dataclass(frozen=True)
class ScanOptions:
    """The options of `loopcost.scan`, whose docstring describes them."""

    checkpoint: str | None = None
    unroll: int = 1
    block: int = 1
    slots: int | None = None
    policy: Policy = None
    hoist: bool = False

    def __post_init__(self) -> None:
        if self.checkpoint not in (None, *CHECKPOINTS):
            raise ValueError(f"checkpoint must be one of {CHECKPOINTS}, not {self.checkpoint!r}")
        require_count("block", self.block)
        if self.slots is not None:
            require_count("slots", self.slots)
            if self.checkpoint in ("none", "step"):
                raise ValueError(
                    f"slots applies to 'nested' and 'binomial', not checkpoint={self.checkpoint!r}"
                )
        if self.policy is not None and not callable(self.policy):
            raise TypeError(f"policy must be one of jax.checkpoint_policies, not {self.policy!r}")
        if self.policy is not None and self.checkpoint == "none":
            raise ValueError("policy has no effect with checkpoint='none'; use checkpoint='step'")
        if self.hoist not in (True, False):
            raise TypeError(f"hoist must be True or False, not {self.hoist!r}")

    @property
    def say_what_to_save(self) -> bool:
        return self.slots is not None or self.policy is not None
