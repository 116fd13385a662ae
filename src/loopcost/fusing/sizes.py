"""The sizes at which writing an operation out is faster than calling a library for it.

A CPU's come from the experiment `fuse_sizes`. A GPU's, for a loop that does not become one kernel,
are sizes at which the compiled step has fewer launches.
"""

from typing import NamedTuple

from jax.extend import core

from loopcost._jax import versions
from loopcost.fusing.operations import Kind, Operation, operation_of

MOST_WORK_ALONE = 16**3
"""A batch with more work, such as nine 8 by 8 matrices, spends little of its time on the call."""
LONGEST_SIDE_ALONE = 24
"""A library multiplies rows that are longer at its full speed."""
MOST_ELEMENTS_IN_A_KERNEL = 1024
"""A step with larger arrays loses little to the runtime, and may gain from its threads."""
SMALLEST_REDUCTION_FOR_A_LIBRARY = 4096
"""XLA hands a reduction of so many elements to YNNPACK, which no kernel can hold."""


class Largest(NamedTuple):
    """The largest size of one kind of operation that is written out, in each of four situations."""

    in_a_long_step: int
    """It makes the loop one kernel, and the rest of the step saves more than it loses."""
    in_a_kernel: int
    """It makes the loop one kernel, and is no slower there than the library's call."""
    alone: int
    """The loop stays with the runtime, so that only the library's call is saved."""
    in_a_batch: int
    """The same as either of the last two, for a batch with more than `MOST_WORK_ALONE`."""


_CPU: dict[Kind, Largest] = {
    "product": Largest(20, 20, 8, 8),
    "product with a vector": Largest(32, 32, 8, 8),
    "Cholesky": Largest(20, 7, 7, 6),
    "triangular solve": Largest(20, 10, 8, 6),
    "tridiagonal solve": Largest(256, 64, 0, 0),
    "LU": Largest(16, 7, 7, 6),
    "QR": Largest(16, 12, 12, 6),
    "sort": Largest(16, 8, 8, 8),
    "scatter": Largest(32, 2, 0, 0),
    "gamma function": Largest(1, 0, 0, 0),
}
LARGEST_ON_A_GPU = 4
_LARGEST_ON_AN_OLDER_CPU = 4
"""For a loop that stays with the runtime, which there drives the loop over the columns too."""
_LONGEST_ON_AN_OLDER_CPU = 8
"""A tridiagonal system that is no slower in a requested kernel."""
_SLOWNESS: dict[Kind, float] = {
    "triangular solve": 1 / 4, "LU": 4, "QR": 2, "sort": 4, "scatter": 16, "tridiagonal solve": 16,
}  # fmt: skip
"""How much longer a unit of work takes than in a product, mostly for finding and moving pivots."""
_CHOLESKYS_WORK_AN_ELEMENT = 12
"""Up to size 20 its time goes with the elements, since a column takes only a few vectors."""
_LARGEST_COMPLEX, _SLOWNESS_OF_COMPLEX = 8, 4
"""XLA's code for complex numbers is hardly vectorised, where LAPACK's is."""
_SLOWER_ON_AN_OLDER_CPU: dict[Kind, int] = {"LU": 2, "QR": 2, "tridiagonal solve": 2, "scatter": 4}
"""By how much an older CPU back end makes slower code of these."""


def is_small(operation: Operation) -> bool:
    return operation.size <= _CPU[operation.kind].in_a_long_step


def is_small_algebra(eqn: core.JaxprEqn) -> bool:
    operation = operation_of(eqn)
    return bool(operation and is_small(operation))


def _has_long_rows(operation: Operation) -> bool:
    return operation.kind == "product" and operation.longest_side > LONGEST_SIDE_ALONE


def suits_a_kernel(operation: Operation) -> bool:
    if _has_long_rows(operation) and not versions.BARRIERS_HOLD:  # It would recompute its operands.
        return False
    return is_small(operation) and operation.elements_summed < SMALLEST_REDUCTION_FOR_A_LIBRARY


def largest_by_itself(operation: Operation, platform: str) -> int:
    limits, is_alone = _CPU[operation.kind], operation.work <= MOST_WORK_ALONE
    largest = limits.alone if is_alone else limits.in_a_batch
    if operation.is_complex:
        largest = min(largest, _LARGEST_COMPLEX)
    if platform != "cpu":
        return 0 if operation.kind == "tridiagonal solve" else LARGEST_ON_A_GPU
    if _has_long_rows(operation) and not (is_alone and versions.BARRIERS_HOLD):
        return 0
    has_no_columns = operation.kind == "product" and is_alone
    if versions.LOOPS_BECOME_ONE_KERNEL or has_no_columns:
        return largest
    return min(largest, _LARGEST_ON_AN_OLDER_CPU)


def gains_by_itself(operation: Operation, platform: str) -> bool:
    return operation.size <= largest_by_itself(operation, platform)


def extra_work(operation: Operation) -> int:
    """What writing it out costs inside one kernel, in multiplications, if the library is faster."""
    limits = _CPU[operation.kind]
    largest = limits.in_a_kernel if operation.work <= MOST_WORK_ALONE else limits.in_a_batch
    slowness = _SLOWNESS.get(operation.kind, 1)
    if operation.kind == "Cholesky":
        slowness = _CHOLESKYS_WORK_AN_ELEMENT / operation.size
    if operation.is_complex:
        largest, slowness = min(largest, _LARGEST_COMPLEX), _SLOWNESS_OF_COMPLEX * max(slowness, 1)
    if not versions.LOOPS_BECOME_ONE_KERNEL:
        slowness = max(slowness, 1)
        if operation.kind in _SLOWER_ON_AN_OLDER_CPU:
            largest = limits.in_a_batch or min(largest, _LONGEST_ON_AN_OLDER_CPU)
            slowness *= _SLOWER_ON_AN_OLDER_CPU[operation.kind]
    return 0 if operation.size <= largest else round(operation.work * slowness)
