"""What XLA can put in one CPU kernel, and how to ask it to.

Its `SmallWhileLoopHoistingPass` wraps a loop that it accepts in a call with the attribute below.
Any call with that attribute is compiled as one kernel. Before JAX 0.12.1 it then fails to compile
if it holds anything that needs the runtime.
What a loop costs outside a kernel is in https://github.com/jax-ml/jax/issues/36799.
"""

import math
from collections.abc import Callable
from itertools import compress

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from loopcost._jax import avals, kinds, lowered, versions
from loopcost._jax.leaves import Leaves, spread

ATTRIBUTE = "xla_cpu_small_call"

NEED_THE_RUNTIME = frozenset({
    "custom_call", "cholesky", "triangular_solve", "dot_general", "dot", "sort", "fft",
    "convolution", "scatter", "select_and_scatter", "rng", "rng_bit_generator", "composite",
    "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute",
    "collective_broadcast", "partition_id", "replica_id", "manual_computation", "send", "recv",
    "infeed", "outfeed",
})  # fmt: skip
"""StableHLO's libraries, sorts, transforms, convolutions and collectives."""
_SCATTERS = frozenset({"scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"})
_READ_A_PART = frozenset({"dynamic_slice", "gather", "slice"})
_WRITE_A_PART = _SCATTERS | {"dynamic_update_slice"}


def fits_in_a_kernel(eqn: core.JaxprEqn) -> bool:
    """Whether XLA can compile this equation inside a kernel, provided that its arrays are small."""
    if eqn.primitive.name in _SCATTERS:
        # XLA turns a scatter of one index into a dynamic_update_slice.
        indices = math.prod(avals.shape_of(eqn.invars[1].aval)[:-1])
        return versions.LOOPS_BECOME_ONE_KERNEL or indices == 1
    # XLA drops a product of empty arrays, as dynamax makes with no input.
    if kinds.is_product(eqn):
        return any(_holds_no_data(atom.aval) for atom in eqn.invars)
    # Under `vmap`, or with other sizes, `rbg` keys may be lowered in another way.
    if eqn.effects or kinds.is_callback(eqn) or kinds.uses_rbg(eqn):
        return False
    operations = lowered.operations_on_a_cpu(eqn)
    return operations is not None and not operations & NEED_THE_RUNTIME


def elements_touched(eqn: core.JaxprEqn) -> int:
    """The size of an equation's largest array. Of one that is indexed, only the part counts."""
    atoms = [*eqn.invars, *eqn.outvars]
    if eqn.primitive.name in _READ_A_PART:
        atoms = atoms[1:]
    elif eqn.primitive.name in _WRITE_A_PART:
        atoms = atoms[1:-1]
    shapes = (map(avals.counted_as, avals.shape_of(atom.aval)) for atom in atoms)
    return max(map(math.prod, shapes), default=0)


def can_be_requested(loop: core.JaxprEqn) -> bool:
    sizes = (size for atom in loop.invars for size in avals.shape_of(atom.aval))
    return not loop.effects and not any(map(jax.export.is_symbolic_dim, sizes))


def _holds_no_data(aval: jax.core.AbstractValue) -> bool:
    return 0 in avals.shape_of(aval) or avals.dtype_of(aval) == jax.dtypes.float0


def as_one_kernel(function: Callable[..., Leaves], args: Leaves) -> Leaves:
    """The result of `function`, from a call that XLA must compile as one kernel.

    Before JAX 0.12.1, XLA aborts the process if such a call has a parameter that nothing reads.
    Its own passes can bring that about, by simplifying the last use away or by copying a constant
    operand in. So the kernel also returns an element of each, and a barrier hides the constants.
    """

    types = list(map(jax.typeof, args))
    has_data = [not _holds_no_data(aval) for aval in types]

    def kernel(*given: jax.Array) -> tuple[Leaves, Leaves]:
        pairs = zip(spread(has_data, given), types, strict=True)
        operands = [avals.zeros(aval) if arg is None else arg for arg, aval in pairs]
        return function(*operands), [arg.ravel()[:1] for arg in given]

    out, _ = jax.jit(kernel)(*lax.optimization_barrier(list(compress(args, has_data))))
    # The attributes go on the operation that makes a value, which here is the call.
    return list(set_xla_metadata(out, **{ATTRIBUTE: "true", "inlineable": "false"}))
