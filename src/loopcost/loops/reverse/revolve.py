"""The optimal order in which to reverse a loop with few checkpoints, as a table.

Griewank and Walther, "Algorithm 799: revolve", ACM TOMS 26(1), 2000. With s checkpoints, and no
step advanced more than r times, at most C(s + r, s) steps can be reversed.
"""

import bisect
import math
from typing import Any, NamedTuple

MOST_MOVES = 200_000
"""The most rows in the table of moves, which is built while tracing and becomes a constant."""


class Move(NamedTuple):
    """Load a checkpoint and advance from it, then reverse the newest `reverse` states held.

    Checkpoints form a stack. The last `keep` states reached go into the slots above `slot`.
    """

    start: Any
    slot: Any
    advance: Any
    keep: Any
    reverse: Any


def _reach(slots: int, repeats: int) -> int:
    return math.comb(slots + repeats, slots)


def default_slots(count: int) -> int:
    """The fewest checkpoints with which no step is advanced more than twice: about sqrt(2n)."""
    slots = max(math.isqrt(2 * count) - 2, 1)
    while _reach(slots, 2) < count:
        slots += 1
    return slots


def _repeats(count: int, slots: int) -> int:
    """The most times that any step is advanced."""
    high = 2
    while _reach(slots, high) < count:
        high *= 2
    return bisect.bisect_left(range(high + 1), count, 2, key=lambda r: _reach(slots, r))


def fewest_slots(count: int) -> int:
    """The fewest slots that keep the table within `MOST_MOVES`.

    It has two moves for each run of reversed steps.
    """

    def small_enough(slots: int) -> bool:
        repeats = _repeats(count, slots)
        return 2 * count * repeats // (slots + repeats) <= MOST_MOVES

    return bisect.bisect_left(range(default_slots(count)), True, 1, key=small_enough)


def _first_advance(count: int, slots: int) -> int:
    if slots == 1:
        return count - 1
    repeats = _repeats(count, slots)
    return min(_reach(slots, repeats - 1), count - _reach(slots - 1, repeats - 1))


def moves(count: int, slots: int) -> list[Move]:
    """The table of moves that reverses `count` steps.

    Slot number `slots`, one past the last, is the working state.
    """
    table = []
    pending = [(0, count, 0)]
    while pending:
        start, steps, slot = pending.pop()
        if steps <= slots - slot + 1:
            table.append(Move(start, slot, steps - 1, steps - 1, steps))
        else:
            advance = _first_advance(steps, slots - slot)
            table.append(Move(start, slot, advance, 1, 0))
            pending += [(start, advance, slot), (start + advance, steps - advance, slot + 1)]
    return table


def split_at_turn(table: list[Move]) -> tuple[list[int], list[Move]]:
    """The steps whose states the forward pass keeps, and the moves left for the backward pass."""
    turn = next(i for i, move in enumerate(table) if move.reverse)
    last = table[turn]
    kept = [move.start for move in table[:turn]] + [last.start + i for i in range(last.reverse)]
    top = Move(kept[-1], len(kept) - 1, 0, 0, last.reverse)
    return kept, [top, *table[turn + 1 :]]
