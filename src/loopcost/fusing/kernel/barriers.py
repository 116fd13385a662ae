"""Dropping the statements that nothing needs, and then finding where threads must wait."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from loopcost.fusing.kernel.statements import Block, Buffer, Cost, Scalar, Statement
from loopcost.fusing.kernel.team import WARP


def prune(block: Block, needed: set[Scalar | Buffer]) -> None:
    """Going backwards, keep what has an effect, and what that reads."""
    kept: list[Statement | Block] = []
    for part in reversed(block.body):
        if isinstance(part, Block):
            prune(part, needed)
        elif (part.defines and part.defines not in needed) or _is_never_read(part.writes, needed):
            continue
        elif part.reads:
            needed.add(part.reads)
        needed.update(part.operands)
        kept.append(part)
    block.body = kept[::-1]


def _is_never_read(buffer: Buffer | None, needed: set[Scalar | Buffer]) -> bool:
    return bool(buffer and not buffer.is_rewritten and buffer not in needed)


class Barrier(Statement):
    def __init__(self, threads: int) -> None:
        is_one_warp = threads == WARP
        text = "__syncwarp();" if is_one_warp else "__syncthreads();"
        super().__init__(text, cost=Cost(1, 10 if is_one_warp else 40))


class _Accesses(NamedTuple):
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    @classmethod
    def of(cls, parts: Iterable[Statement | Block]) -> "_Accesses":
        all_of_them = list(Block("kernel", body=list(parts)).statements())
        reads = frozenset(s.reads for s in all_of_them if s.reads)
        return cls(reads, frozenset(s.writes for s in all_of_them if s.writes))

    def joined(self, other: "_Accesses") -> "_Accesses":
        return _Accesses(self.reads | other.reads, self.writes | other.writes)

    def must_precede(self, later: "_Accesses") -> bool:
        return bool(self.writes & (later.reads | later.writes) or self.reads & later.writes)


def add_barriers(block: Block, threads: int) -> None:
    """Put a barrier between any two accesses to one buffer, of which either is a store.

    All threads of a block take the same branches and trips, so each reaches every barrier.
    """
    since_the_last = _Accesses()
    body: list[Statement | Block] = []
    for part in block.body:
        if isinstance(part, Block) and part.kind != "sweep":
            add_barriers(part, threads)
        if isinstance(part, Block) or part.reads or part.writes:
            accesses = _Accesses.of([part])
            if since_the_last.must_precede(accesses):
                body.append(Barrier(threads))
                since_the_last = _Accesses()
            since_the_last = since_the_last.joined(accesses)
        body.append(part)
    # A quick thread must not start the next trip's stores while a slow one still reads this one's.
    opening = _Accesses.of(takewhile(lambda part: not isinstance(part, Barrier), body))
    if block.kind == "loop" and since_the_last.must_precede(opening):
        body.append(Barrier(threads))
    block.body = body
