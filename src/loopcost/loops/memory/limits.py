"""`memory=`: the fastest plan within a limit, which loops inside one another share.

Left to itself an inner loop would take the whole of its limit, and leave the outer loop none. So
the outer loop finds it in the body, and calls it again with less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar, runtime_checkable

from jax.extend import core

from loopcost._jax import jaxprs, loop_call
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import Rewrite

Plan = TypeVar("Plan", covariant=True)

INNER_SHARES = (1 / 2, 1 / 8, 0)
"""The shares of a limit's spare bytes that are offered to the loops in the body, in turn."""


class LimitTooLowError(ValueError):
    least: int
    """The lowest limit that would be accepted."""


@dataclass(frozen=True)
class Limit:
    bytes: float
    """The limit as the user gave it, for one element of any `vmap` around the loop."""
    batch: int = 1
    """How many elements the `vmap`s around the loop have in all."""
    above_least: float = math.inf
    """What an outer loop allows beyond the least that this one can meet."""

    def allowed(self, least: int) -> int:
        return int(min(self.bytes * self.batch, least + self.above_least))

    def for_one(self, total: int) -> int:
        return math.ceil(total / self.batch)

    def too_low(self, function: str, least: int, remark: str = "") -> LimitTooLowError:
        error = LimitTooLowError(
            f"{function} cannot keep this gradient within memory={self.bytes:,} bytes{remark}; "
            f"the least that it can meet is {self.for_one(least):,} bytes"
        )
        error.least = self.for_one(least)
        return error


class Plans(Protocol[Plan]):
    """The ways to differentiate a loop that has a given body."""

    @property
    def least(self) -> int: ...

    def within(self, limit: int) -> Plan | None:
        """The fastest way to differentiate the loop that fits the limit."""


def shared(
    limit: Limit, body: core.ClosedJaxpr, smallest: Plans[Plan], plans: Callable[..., Plans[Plan]]
) -> Plan:
    """The fastest way to differentiate a loop that shares its limit with the limited loops in its
    body. `plans(body)` is tried with ever less for those.

    `smallest` are the plans for `tightened(body, limit, 0)`, and the limit must allow their least.
    """
    allowed = limit.allowed(smallest.least)
    has_limited_loops = _Tightening(limit, 0).finds_any(body.jaxpr)
    for share in INNER_SHARES if has_limited_loops else [0]:
        extra = int(share * (allowed - smallest.least))
        offered = plans(tightened(body, limit, extra)) if extra else smallest
        if (plan := offered.within(allowed)) is not None:
            return plan
    raise AssertionError("the least that a loop offers must fit")


def tightened(body: core.ClosedJaxpr, outer: Limit, above_least: int) -> core.ClosedJaxpr:
    """The body, with each limited loop in it allowed `above_least` bytes more than its least."""
    tightening = _Tightening(outer, above_least)
    if not tightening.finds_any(body.jaxpr):
        return body
    return jaxprs.retraced(tightening.function(body), body)


@runtime_checkable
class Limited(Protocol):
    @property
    def limit(self) -> Limit | None: ...

    def under(self, limit: Limit, operands: Leaves) -> Leaves: ...


@dataclass(frozen=True)
class _Tightening(Rewrite):
    outer: Limit
    above_least: float

    def wants(self, eqn: core.JaxprEqn) -> bool:
        loop = loop_call.callee(eqn)
        return isinstance(loop, Limited) and loop.limit is not None

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        loop = loop_call.callee(eqn)
        assert isinstance(loop, Limited) and loop.limit
        # Unless its own limit is the tighter, it is for the outer loop to refuse, and to say how
        # much they need together.
        is_tighter = loop.limit.bytes < self.outer.bytes < math.inf
        own = loop.limit.bytes if is_tighter else math.inf
        return loop.under(replace(loop.limit, bytes=own, above_least=self.above_least), args)
