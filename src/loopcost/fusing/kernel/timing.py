"""The time that a kernel is predicted to take, from its statements.

A step is the longest chain of results that wait for each other, and then the time of whichever
unit is busiest. A card overlaps the two in part, so their sum errs towards too long.
"""

import math
from collections.abc import Collection, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from loopcost.fusing.kernel.barriers import Barrier
from loopcost.fusing.kernel.operands import FROM_THE_CARDS_CACHE
from loopcost.fusing.kernel.statements import Block, Buffer, Cost, Scalar, Statement
from loopcost.fusing.kernel.team import WARP

SCHEDULERS, RESIDENT_WARPS = 4, 16
"""Of one multiprocessor. It has registers for 16 such warps, and others wait their turn."""
TRIPS_THAT_OVERLAP = 4
"""A sweep is unrolled so often, and its trips do not wait for each other's loads."""

Efforts = Sequence[Sequence[float]]
"""A `Cost` for the work outside any loop of unknown length, one for a trip of such a loop, one for
a trip of such a loop inside that one, and so on."""


class Processor(NamedTuple):
    multiprocessors: int
    clock_ghz: float
    double_results_per_cycle: int


class Timing(NamedTuple):
    blocks: int
    warps_in_a_block: int
    efforts: Efforts

    @property
    def has_unknown_trips(self) -> bool:
        return len(self.efforts) > 1

    def seconds(self, processor: Processor, trips: float) -> float:
        """If each loop of unknown length takes so many trips."""
        total = Cost(*float(trips) ** np.arange(len(self.efforts)) @ np.array(self.efforts))
        warps = math.ceil(self.blocks / processor.multiprocessors) * self.warps_in_a_block
        busiest = max(
            total.instructions * math.ceil(warps / SCHEDULERS),
            total.transfers * warps,
            total.doubles * warps * WARP / processor.double_results_per_cycle,
        )
        cycles = total.latency * math.ceil(warps / RESIDENT_WARPS) + busiest
        return float(cycles / (1e9 * processor.clock_ghz))


def efforts_of(block: Block, spilled: Collection[Buffer], lanes: int) -> Efforts:
    """For one trip. Each of `lanes` threads of a warp has `spilled` buffers of its own."""
    own = np.zeros(len(Cost._fields))
    nested: list[Efforts] = []
    ready: dict[Scalar, float] = {}
    start = end = 0.0
    for is_a_branch, parts in groupby(
        block.body, lambda p: isinstance(p, Block) and p.kind == "branch"
    ):
        alternatives: list[Efforts] = []
        for part in parts:
            if isinstance(part, Block):
                start = end
                found = _over_its_trips(part, efforts_of(part, spilled, lanes))
                (alternatives if is_a_branch else nested).append(found)
                continue
            cost = _cost(part, spilled, lanes)
            own += cost
            if isinstance(part, Barrier):
                start = end = end + cost.latency
                continue
            done = max([start, *(ready.get(x, 0) for x in part.operands)]) + cost.latency
            end = max(end, done)
            if part.defines:
                ready[part.defines] = done
        nested.append([np.max(costs, axis=0).tolist() for costs in _by_depth(alternatives)])
    itself = Cost(*own)._replace(latency=end / (TRIPS_THAT_OVERLAP if block.kind == "sweep" else 1))
    return [np.sum(costs, axis=0).tolist() for costs in _by_depth([[itself], *nested])]


def _cost(statement: Statement, spilled: Collection[Buffer], lanes: int) -> Cost:
    cost = statement.cost
    if statement.reads in spilled:
        cost = cost._replace(latency=FROM_THE_CARDS_CACHE)
    if (statement.reads or statement.writes) in spilled:
        cost = cost._replace(transfers=cost.transfers * max(lanes, 4))
    return cost


def _over_its_trips(block: Block, efforts: Efforts) -> Efforts:
    if block.trips is None:
        return [Cost(0, 0), *efforts]
    return [[block.trips * part for part in cost] for cost in efforts]


def _by_depth(several: Sequence[Efforts]) -> list[Sequence[Sequence[float]]]:
    return list(zip_longest(*several, fillvalue=Cost(0, 0)))
