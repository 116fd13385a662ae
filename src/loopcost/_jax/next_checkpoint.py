"""A derivative rule that keeps the checkpoints of `jax_remat3`.

That `jax.checkpoint` dissolves under `jax.jvp`. Under `jax.linearize` its recomputation depends on
no tangent, so JAX would move it into the forward pass. It survives only `jax.vjp`.
"""

from collections.abc import Callable
from itertools import compress

import jax
from jax.interpreters import ad

from loopcost._jax import autodiff
from loopcost._jax.leaves import Leaves, fill, keep_only, present, spread
from loopcost._jax.linear import Operands, linear_map


def jvp(
    checkpointed: Callable[[Leaves], tuple[Leaves, Leaves]],
    plain: Callable[[Leaves], Leaves],
    operands: Leaves,
    tangents: Leaves,
) -> tuple[Leaves, Leaves]:
    """A checkpointed loop's outputs and their tangents, with None for a zero.

    `checkpointed` takes the operands that vary, and returns the outputs that do, and then all of
    them. `plain` computes the same from all the operands, and closes over no array.
    """
    count, varying = len(operands), present(tangents)
    some, vjp, outputs = jax.vjp(checkpointed, keep_only(varying, operands), has_aux=True)
    leaves, structure = jax.tree.flatten(vjp)
    is_array = [isinstance(leaf, jax.Array) for leaf in leaves]
    static = keep_only([not flag for flag in is_array], leaves)
    varying_outputs = present(some)
    zeros = [ad.Zero(jax.typeof(leaf).to_ct_aval()) for leaf in compress(some, varying_outputs)]

    def forward(saved: Leaves, given: Leaves) -> Leaves:
        out, found = autodiff.jvp(plain, saved[:count], spread(varying, given))
        return list(compress(autodiff.or_zeros(found, out), varying_outputs))

    def transpose(saved: Leaves, given: Leaves) -> Leaves:
        vjp = jax.tree.unflatten(structure, fill(spread(is_array, saved[count:]), static))
        (found,) = vjp(spread(varying_outputs, fill(given, zeros)))
        return list(compress(found, varying))

    linear = Operands(
        [*operands, *compress(leaves, is_array)],
        list(compress(operands, varying)),
        list(compress(outputs, varying_outputs)),
        list(compress(tangents, varying)),
    )
    return outputs, spread(varying_outputs, linear_map(forward, transpose, linear))
