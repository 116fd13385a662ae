"""The sizes at which writing an operation out is faster than calling a library for it.

A CPU's come from the experiment `fuse_sizes`. A GPU's are not timed: they are sizes at which the
compiled step has fewer launches.
"""

from typing import Literal, NamedTuple

import jax

Name = Literal[
    "product",
    "product with a vector",
    "Cholesky",
    "triangular solve",
    "LU",
    "QR",
    "sort",
    "scatter",
]
PLATFORMS = ("cpu", "cuda")
MOST_WORK_ALONE = 16**3
"""In a batch with more, as of nine 8 by 8 matrices, a call is a small part of the time."""


class Operation(NamedTuple):
    name: Name
    size: int
    """The side of one matrix, or the length of a sort."""
    batch: int


class Largest(NamedTuple):
    alone: int
    in_a_batch: int


# From JAX 0.12.1, XLA makes one kernel of a loop of any of these sizes.
_CPU: dict[Name, Largest] = {
    "product": Largest(16, 8),
    "product with a vector": Largest(8, 8),
    "Cholesky": Largest(8, 6),
    "triangular solve": Largest(8, 6),
    "LU": Largest(8, 6),
    "QR": Largest(12, 6),
    "sort": Largest(8, 8),
    "scatter": Largest(8, 6),
}
# Before, it did so only if a step touched under 1 KiB. What is gained there is the library's call.
_OLDER_CPU: dict[Name, Largest] = dict.fromkeys(_CPU, Largest(4, 4)) | {"product": Largest(8, 4)}
_GPU: dict[Name, Largest] = dict.fromkeys(_CPU, Largest(4, 4))


def gains(operation: Operation, platform: str) -> bool:
    on_a_cpu = _CPU if jax.__version_info__ >= (0, 12, 1) else _OLDER_CPU
    largest = (on_a_cpu if platform == "cpu" else _GPU)[operation.name]
    is_alone = operation.batch * operation.size**3 <= MOST_WORK_ALONE
    return operation.size <= (largest.alone if is_alone else largest.in_a_batch)
