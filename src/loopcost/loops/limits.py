"""`memory=`: the error for a limit that is too low, and how loops inside one another share one.

Left to itself an inner loop would take the whole of its limit, and leave the outer loop none. So
a limited loop stays in the trace as a call that the outer one can find, and call again with less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend import core

from loopcost.loops import compat, jaxprs
from loopcost.loops.jaxprs import Leaves
from loopcost.loops.rewriting import Rewrite


class LimitTooLowError(ValueError):
    def __init__(self, function: str, limit: float, least: int, remark: str = "") -> None:
        super().__init__(
            f"{function} cannot keep this gradient within memory={limit:,} bytes{remark}; "
            f"the least that it can meet is {least:,} bytes"
        )


class Limit(NamedTuple):
    bytes: float
    above_least: float = math.inf
    """What an outer loop allows beyond the least that this one can meet."""

    def given(self, least: int) -> int:
        return int(min(self.bytes, least + self.above_least))


Limited = Callable[..., Leaves]
"""A jitted function of a `Limit`, and then of the loop's operands."""

_CALLS: WeakKeyDictionary[core.ClosedJaxpr, tuple[Limited, Limit]] = WeakKeyDictionary()


def call(loop: Limited, limit: Limit, operands: Leaves) -> Leaves:
    """`loop(limit, *operands)`, in a form that an outer loop will recognize."""
    traced = jax.make_jaxpr(lambda: loop(limit, *operands))()
    for eqn in traced.jaxpr.eqns:
        if eqn.primitive.name == "jit":
            _CALLS[eqn.params["jaxpr"]] = loop, limit
    return jaxprs.evaluate(traced, [])


@dataclass(frozen=True)
class _Tightening(Rewrite):
    outer: Limit
    above_least: float

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name == "jit" and eqn.params["jaxpr"] in _CALLS

    def rebuild_jit(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if not self.wants(eqn):
            return super().rebuild_jit(eqn, args)
        loop, own = _CALLS[eqn.params["jaxpr"]]
        # Unless its own limit is the tighter, it is for the outer loop to refuse, and to say how
        # much they need together.
        is_tighter = own.bytes < self.outer.bytes < math.inf
        return loop(Limit(own.bytes if is_tighter else math.inf, self.above_least), *args)


def has_limited_loops(body: core.ClosedJaxpr) -> bool:
    return _Tightening(Limit(0), 0).finds_any(body.jaxpr)


def tightened(body: core.ClosedJaxpr, outer: Limit, above_least: int) -> core.ClosedJaxpr:
    """The body, with each limited loop in it allowed so much more than the least that it needs."""
    if not has_limited_loops(body):
        return body
    return compat.retraced(_Tightening(outer, above_least).function(body), body)


def shares(body: core.ClosedJaxpr, spare: int) -> list[int]:
    """What to try allowing the body's limited loops, of the bytes that a limit leaves spare."""
    return sorted({spare // 2, spare // 8, 0}, reverse=True) if has_limited_loops(body) else [0]
