"""What to try next for a program on a card: the loop that costs, and the change that gains most.

A change is made to the traced program, which is then compiled and counted like the first.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from jax.extend import core

from loopcost._jax import affine, jaxprs, kinds, sources, traced, wrapping
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import FinalRewrite
from loopcost._jax.traced import TracedScan
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.traffic import Part
from loopcost.fusing.fuse import fuse
from loopcost.measure.units import format_seconds

ASSUMED_TRIPS, UNROLL, LONGEST_SEARCH = 10, 8, 32
LEAST_GAIN = 1.2
"""The model's ratios are not trusted to less."""
Function = Callable[..., object]


class Step(NamedTuple):
    words: str
    seconds: float


class Adviser:
    def __init__(
        self,
        function: Function,
        explain: Callable[[Function], Explanation],
        trace: Callable[[Function], core.Jaxpr],
    ) -> None:
        self._function, self._explain, self._trace = function, explain, trace
        self._changed = cache(self._compiled_with)

    def __call__(self, found: Explanation) -> str:
        # A changed program has other loops, so one count must serve for all of unknown length.
        given = found.trips.values() if isinstance(found.trips, Mapping) else [found.trips or 0]
        trips = max(given, default=0) or ASSUMED_TRIPS
        said = []
        if found.seconds is None:
            found = found.with_trips(trips)
            said.append(f"Suppose that each loop of unknown length takes {trips:,} trips.")
        if not (loop := found.busiest_loop):
            said.append(
                f"It is limited by {found.limit}, so neither fuse nor unroll will help much."
            )
            return " ".join(said)
        assert found.seconds
        said.append(f"Most launches and waits are in {loop.place}.")
        best = min(self._steps(found, loop, trips), key=lambda step: step.seconds, default=None)
        if best and found.seconds > LEAST_GAIN * best.seconds:
            gain, seconds = found.seconds / best.seconds, format_seconds(best.seconds)
            said.append(f"Try {best.words}: predicted {seconds}, or {gain:.1f} times as fast.")
        else:
            said.append("Neither fuse nor unroll is predicted to help.")
        if self._is_affine(loop):
            said.append("Its carry is affine, so lax.associative_scan could do without the loop.")
        return " ".join(said)

    def _steps(self, found: Explanation, loop: Part, trips: int) -> Iterator[Step]:
        fused = None if found.fused_loops else self._changed(None)
        if fused and (fused := fused.with_trips(trips)).seconds:
            yield Step("loopcost.fuse around the function", fused.seconds)
            if not fused.busiest_loop:  # No loop is left that another change could gain more on.
                return
        if loop.per_trip and loop.per_trip.host_waits and not loop.has_a_known_length:
            assert found.seconds and loop.trips_in_a_call
            saved = loop.trips_in_a_call * found.constants.wait_s
            yield Step("a length for it that the compiler knows", found.seconds - saved)
            return
        is_a_search = loop.made_by == "searchsorted"
        unrolled = self._changed(_Unrolling(loop.name, is_a_search))
        if unrolled and (seconds := unrolled.with_trips(trips).seconds):
            words = (
                'method="scan_unrolled" there' if is_a_search else f"unroll={UNROLL} on that loop"
            )
            yield Step(words, seconds)

    def _compiled_with(self, unrolling: "_Unrolling | None") -> Explanation | None:
        """With no unrolling, it is fused."""
        changed = fuse(self._function)
        if unrolling:
            changed = wrapping.rewritten(
                self._function, "explain", lambda _: unrolling, _no_warning
            )
        try:
            return self._explain(changed)
        except (
            Exception
        ):  # Whatever JAX refuses of the change is no reason to lose the first count.
            return None

    def _is_affine(self, loop: Part) -> bool:
        """A backward loop always is, and is not the user's to rewrite."""
        scans = filter(kinds.is_scan, jaxprs.equations(self._trace(self._function).eqns))
        own = [scan for scan in scans if _is_at(loop.name, scan)]
        forward = [scan for scan in own if "transpose" not in sources.scopes(scan)]
        return bool(forward) and not loop.made_by and all(map(affine.is_affine, forward))


def _no_warning(*_: object) -> None:
    return None


def _is_at(name: str, eqn: core.JaxprEqn) -> bool:
    users = (frame for frame in sources.callers(eqn) if not sources.is_a_librarys(frame.file))
    return str(next(users, None)) in name


@dataclass(frozen=True)
class _Unrolling(FinalRewrite):
    """Unrolls the scans of one line, in both passes. Or it writes out every short search."""

    name: str
    is_a_search: bool

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if not kinds.is_scan(eqn):
            return self.is_a_search and kinds.is_high_level_numpy(eqn)
        if not self.is_a_search:
            return _is_at(self.name, eqn)
        is_a_search = any("searchsorted" in frame.function for frame in sources.callers(eqn))
        return is_a_search and TracedScan.of(eqn).length <= LONGEST_SEARCH

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if not kinds.is_scan(eqn):
            return self.function(traced.primal_program(eqn, args))()
        unroll = LONGEST_SEARCH if self.is_a_search else UNROLL
        return self.rebuild_scan(traced.with_unroll(eqn, unroll), args)
