"""A long scan as a loop over chunks, each of which XLA accepts as one kernel.

JAX 0.12.2 takes a step's slicing of large stacks for heavy work that its threads could share. It
then leaves the loop to the runtime, and logs that the body "executes independent kernels
concurrently". That happens from about 1 MB of stacks, which a gradient's residuals soon are.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds, traced, versions
from loopcost._jax.leaves import Leaves
from loopcost._jax.traced import TracedScan
from loopcost.fusing.algebra.columns import index_in

BYTES_IN_A_CHUNK = 256 << 10
FEWEST_STEPS_IN_A_CHUNK = 8
MOST_BYTES_FOR_AN_EQUATION = 64
"""Each chunk is copied. A step that stacks more than this loses more by that than it gains."""


def steps_in_a_chunk(eqn: core.JaxprEqn) -> int | None:
    """None for a loop that need not be split, or cannot be."""
    if not (versions.DECLINES_LARGE_STACKS and kinds.is_scan(eqn)) or traced.unroll_of(eqn) != 1:
        return None
    loop = TracedScan.of(eqn)
    stacks = [atom.aval for atom in (*loop.split(eqn.invars).xs, *eqn.outvars[loop.carries :])]
    dtypes = map(avals.dtype_of, stacks)
    are_numbers = all(jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool for dtype in dtypes)
    total = sum(map(avals.device_bytes, stacks))
    if not (are_numbers and isinstance(loop.length, int) and total > 2 * BYTES_IN_A_CHUNK):
        return None
    steps = loop.length * BYTES_IN_A_CHUNK // total
    equations = sum(1 for _ in jaxprs.equations([eqn]))
    pays = total / loop.length <= MOST_BYTES_FOR_AN_EQUATION * equations
    return steps if pays and steps >= FEWEST_STEPS_IN_A_CHUNK else None


def scan_in_chunks(
    eqn: core.JaxprEqn, args: Leaves, body: Callable[..., Leaves], size: int
) -> Leaves:
    """The outputs of a scan, whose step is `body`.

    With 10 steps in chunks of 4, the chunks start at 0, 4 and 6. The last takes only its steps 8
    and 9. So one copy of the body serves any length.
    """
    loop = TracedScan.of(eqn)
    consts, init, xs = loop.split(args)
    count = -(-loop.length // size)

    def chunk(number: jax.Array, held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        number = count - 1 - number if loop.reverse else number
        start = jnp.minimum(number * size, loop.length - size)
        first = number * size - start
        own_xs, own_ys = (
            [lax.dynamic_slice_in_dim(x, start, size) for x in s] for s in (xs, held[1])
        )

        def step(i: jax.Array, held: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            i = first + size - 1 - i if loop.reverse else i
            out = body(*consts, *held[0], *(index_in(x, i) for x in own_xs))
            rows = zip(held[1], out[len(init) :], strict=True)
            update = lax.dynamic_update_index_in_dim
            return out[: len(init)], [
                update(*row, i, 0, allow_negative_indices=False) for row in rows
            ]

        carry, own_ys = lax.fori_loop(first, size, step, (held[0], own_ys))
        pairs = zip(held[1], own_ys, strict=True)
        return carry, [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs]

    ys = [avals.zeros(var.aval) for var in eqn.outvars[loop.carries :]]
    carry, ys = lax.fori_loop(0, count, chunk, (init, ys))
    return [*carry, *ys]
