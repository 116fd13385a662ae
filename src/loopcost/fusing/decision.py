"""What `fuse` does with one loop. `explain` asks the same function, so the two cannot disagree.

On a CPU, what pays is that the whole loop becomes one kernel. A 10 by 10 Cholesky factorisation is
slower written out than in LAPACK, and is yet worth writing out if it is all that keeps a long step
with the runtime. So the question is asked of the loop, and not of each operation.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import core

from loopcost._jax import kinds, one_kernel, traced, versions
from loopcost._jax.marks import Target
from loopcost.fusing import chunks, sizes
from loopcost.fusing.operations import Operation, operation_of

WORK_SAVED_BY_AN_EQUATION, WORK_SAVED_BY_AN_OBSTACLE = 32, 384
"""What the runtime takes to start each, in written-out multiplications of about 0.3 ns. XLA fuses
most equations with their neighbours, so that several share one start."""
ELEMENTS_FOR_A_MULTIPLICATION = 16
"""A requested kernel has slower code. It loses a multiplication's time for this many elements."""
LARGEST_PRODUCT_XLA_KEEPS = 3
"""XLA hands a larger product of two matrices to a library, on at least one supported version."""
_MORE_LIBRARY_FUSIONS = re.compile(r"xla_cpu_\w*(ynn|xnn|onednn)")
"""Such a flag may hand any operation to a library, which a requested kernel cannot hold."""


class Obstacle(NamedTuple):
    """An equation that keeps a loop out of one kernel."""

    eqn: core.JaxprEqn
    operation: Operation | None
    """None if `fuse` has no plain form for it."""
    around: tuple[core.JaxprEqn, ...]
    """The calls and loops that hold it, from the innermost out."""


class Decision(NamedTuple):
    makes_one_kernel: bool
    """If not, only the operations that gain by themselves are written out."""
    asks_xla: bool
    """Whether the kernel has to be requested, since XLA would find the loop too large."""
    removed: list[Obstacle]
    staying: list[Obstacle]
    steps_in_a_chunk: int | None = None
    """For a scan whose stacks are so large that XLA declines the kernel unless it is split."""
    most_elements: int = 0
    """In one array that a step computes on, if it stays out of one kernel."""


def decide(loop: core.JaxprEqn, target: Target) -> Decision:
    """The loop must hold no custom derivative rule, so that all of its work can be seen."""
    placed = list(_equations_of_a_step(target.platform, loop))
    step = [eqn for eqn, _ in placed]
    obstacles = [Obstacle(e, operation_of(e), around) for e, around in placed if _is_an_obstacle(e)]
    asks_xla = not versions.LOOPS_BECOME_ONE_KERNEL
    most_elements = max(map(one_kernel.elements_touched, step), default=0)
    can_be_one_kernel = (
        target.platform == "cpu"
        and most_elements <= sizes.MOST_ELEMENTS_IN_A_KERNEL
        and all(found.operation and sizes.suits_a_kernel(found.operation) for found in obstacles)
        and (not asks_xla or _may_ask_xla(loop, target))
    )
    if can_be_one_kernel and _pays(step, obstacles, asks_xla):
        steps = chunks.steps_in_a_chunk(loop) if target.is_one_device else None
        return Decision(True, asks_xla, obstacles, [], steps)
    removed: list[Obstacle] = []
    staying: list[Obstacle] = []
    for obstacle in obstacles:
        gains = obstacle.operation and sizes.gains_by_itself(obstacle.operation, target.platform)
        (removed if gains else staying).append(obstacle)
    return Decision(False, False, removed, staying, most_elements=most_elements)


def _equations_of_a_step(
    platform: str, *around: core.JaxprEqn
) -> Iterator[tuple[core.JaxprEqn, tuple[core.JaxprEqn, ...]]]:
    """Each equation that does work, at any depth, with the loops, calls and branches around it."""
    for inner in traced.parts_run_on(platform, around[0]):
        for eqn in inner.eqns:
            if kinds.only_holds_others(eqn):
                yield from _equations_of_a_step(platform, eqn, *around)
            else:
                yield eqn, around


def _is_an_obstacle(eqn: core.JaxprEqn) -> bool:
    """A newer XLA keeps the smallest products in a kernel. An older one is not trusted with any."""
    operation = operation_of(eqn)
    if versions.LOOPS_BECOME_ONE_KERNEL and operation and not kinds.has_a_batch_or_odd_type(eqn):
        is_tiny = operation.kind == "product" and operation.work <= LARGEST_PRODUCT_XLA_KEEPS**3
        if is_tiny or operation.is_an_outer_product or operation.kind == "product with a vector":
            return False
    return not one_kernel.fits_in_a_kernel(eqn)


def _pays(step: list[core.JaxprEqn], obstacles: list[Obstacle], asks_xla: bool) -> bool:
    saved = WORK_SAVED_BY_AN_EQUATION * len(step) + WORK_SAVED_BY_AN_OBSTACLE * len(obstacles)
    lost = sum(sizes.extra_work(found.operation) for found in obstacles if found.operation)
    if asks_xla:
        lost += sum(map(one_kernel.elements_touched, step)) // ELEMENTS_FOR_A_MULTIPLICATION
    return lost <= saved


def _may_ask_xla(loop: core.JaxprEqn, target: Target) -> bool:
    """With several devices, XLA's partitioner might put a collective in the kernel."""
    has_odd_flags = _MORE_LIBRARY_FUSIONS.search(os.environ.get("XLA_FLAGS", ""))
    return target.is_one_device and not has_odd_flags and one_kernel.can_be_requested(loop)
