"""Whether an instance gets one thread or one block, and whether that beats the loop as it is."""

import math
from collections.abc import Callable, Iterator

from loopcost.fusing.kernel import moves
from loopcost.fusing.kernel.instances import Instances, instances_of
from loopcost.fusing.kernel.program import DeclinedError, Loop, Op
from loopcost.fusing.kernel.reductions import MOST_TERMS_WRITTEN_OUT
from loopcost.fusing.kernel.source import Kernel, kernel_for
from loopcost.fusing.kernel.team import MOST_FOR_A_LONE_THREAD, WARP
from loopcost.fusing.kernel.timing import Processor

MODEST_CARD = Processor(multiprocessors=40, clock_ghz=1.5, double_results_per_cycle=2)
"""A T4. The card is not known when a loop is lowered, so the kernel must gain even on this one."""
MARGIN = 1.25
"""By how much the kernel must be predicted to gain."""
LAUNCH_S = 3e-6
FEW_TRIPS, MANY_TRIPS = 4, 1000
"""It must gain whichever of these its loops of unknown length take."""
MOST_THREADS = 512
"""A block of so many leaves each thread 128 registers."""
MOST_WORK_FOR_A_LONE_THREAD = 8000
LEAST_SIZE_TO_SHARE, LEAST_WORK_TO_SHARE = 17, 128
"""With no array or operation so large, as with 4 by 4 matrices, a block would mostly wait."""
MOST_PARAMETERS = 256
"""A kernel's parameters may take 4 KB."""
MOST_SCRATCH_BYTES = 256 << 20
TOO_LARGE = "a step is too large for one block of threads to gain"


def best_kernel(loop: Loop, least_seconds_as_it_is: Callable[[int], float]) -> Kernel:
    """Of the kernels that are tried, the fastest. The loop is declined unless that gains."""
    if len(loop.step.arguments) + len(loop.step.results) > MOST_PARAMETERS:
        raise DeclinedError(f"it has over {MOST_PARAMETERS} operands and results")
    instances = instances_of(loop)
    if max(instances.total, loop.length) >= 2**30:
        raise DeclinedError("it has over 2**30 steps or instances")
    kernels, problems = [], []
    for threads in _teams(loop, instances):
        try:
            kernels.append(kernel_for(loop, instances, threads))
        except DeclinedError as declined:
            problems.append(declined)
    if not kernels:
        raise problems[-1]

    def share_of_the_time(kernel: Kernel) -> float:
        return max(
            (LAUNCH_S + MARGIN * kernel.timing.seconds(MODEST_CARD, trips))
            / least_seconds_as_it_is(trips)
            for trips in (FEW_TRIPS, MANY_TRIPS)
        )

    best = min(kernels, key=share_of_the_time)
    if share_of_the_time(best) > 1 or best.scratch_bytes > MOST_SCRATCH_BYTES:
        raise DeclinedError(TOO_LARGE)
    return best


def _teams(loop: Loop, instances: Instances) -> Iterator[int]:
    """The numbers of threads for an instance that are worth trying."""
    ops = [op for op in loop.step.all_ops() if moves.RULES.get(op.name) is not moves.renumbered]
    sizes = [math.prod(instances.shape_in_one(var)) for op in ops for var in op.results]
    sizes += [math.prod(instances.shape_in_one(var)) for var in loop.step.results]
    work = [_work(op, instances) for op in ops]
    # A lone thread sweeps over a larger array in a loop, which is quick to write, if slow to run.
    written_out = sum(min(each, MOST_FOR_A_LONE_THREAD * MOST_TERMS_WRITTEN_OUT) for each in work)
    suits_a_lone_thread = written_out <= MOST_WORK_FOR_A_LONE_THREAD
    if suits_a_lone_thread:
        yield 1
    can_be_shared = max(sizes) >= LEAST_SIZE_TO_SHARE or max(work, default=0) >= LEAST_WORK_TO_SHARE
    if can_be_shared or not suits_a_lone_thread:
        wanted = max([1, *sizes, *(each // MOST_TERMS_WRITTEN_OUT for each in work)])
        yield min(WARP * math.ceil(wanted / WARP), MOST_THREADS)


def _work(op: Op, instances: Instances) -> int:
    """About how many operations on elements it is, for one instance."""
    shapes = [instances.shape_in_one(var) for var in (*op.results, *op.operands)]
    if op.name == "dot_general":
        summed = op.numbers["lhs_contracting_dimensions"]
        return math.prod(shapes[0]) * math.prod(shapes[1][axis] for axis in summed)
    return max(map(math.prod, shapes if op.name == "reduce" else shapes[:1]), default=0)
