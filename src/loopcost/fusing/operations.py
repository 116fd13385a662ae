"""An equation that `algebra/` can write out: its kind, its size, and the function that does it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from loopcost._jax import algebra
from loopcost._jax.algebra import Name, TracedAlgebra
from loopcost._jax.leaves import Leaves
from loopcost.fusing.algebra import (
    cholesky,
    lu,
    product,
    qr,
    scatter,
    sort,
    triangular,
    tridiagonal,
)
from loopcost.fusing.algebra.columns import ColumnLoop

Kind = Name | Literal["product with a vector"]

WORK_OF_A_GAMMA_FUNCTION = 128
_OF_ONE_MATRIX: dict[Name, Callable[..., Leaves]] = {
    "Cholesky": cholesky.cholesky,
    "triangular solve": triangular.triangular_solve,
    "LU": lu.lu,
    "QR": qr.qr,
}


class Operation(NamedTuple):
    kind: Kind
    size: int
    """The side of one matrix, or the length of a sort."""
    work: int
    """About how many multiplications or comparisons it takes written out, over its whole batch."""
    write_out: Callable[..., Leaves]
    """It takes a `ColumnLoop`, and then the equation's operands."""
    elements_summed: int = 0
    """The size of the largest array that its written-out form reduces, over its whole batch."""
    is_complex: bool = False
    longest_side: int = 0
    """Of a product's result."""
    is_an_outer_product: bool = False


def operation_of(eqn: core.JaxprEqn) -> Operation | None:
    traced = algebra.read(eqn)
    if traced is None:
        return None
    readers = {
        "product": _product,
        "sort": _sort,
        "scatter": _scatter,
        "gamma function": _gamma_function,
        "tridiagonal solve": _tridiagonal_solve,
    }
    return readers.get(traced.name, _factorisation)(traced)._replace(is_complex=traced.is_complex)


def written_out(operation: Operation, loop: ColumnLoop, operands: Sequence[jax.Array]) -> Leaves:
    # A user's stricter rules of promotion are for their own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return operation.write_out(loop, *map(jnp.asarray, operands))


def _over_a_batch(function: Callable[..., Leaves], batch_axes: int) -> Callable[..., Leaves]:
    def batched(loop: ColumnLoop, *operands: jax.Array) -> Leaves:
        one = partial(function, loop)
        for _ in range(batch_axes):
            one = jax.vmap(one)
        return one(*operands)

    return batched


def _factorisation(traced: TracedAlgebra) -> Operation:
    """A factorisation, or a triangular solve, whose last operand is its right-hand side."""
    matrix, last = traced.shapes[0], traced.shapes[-1]
    size, function = max(matrix[-2:]), partial(_OF_ONE_MATRIX[traced.name], **traced.options)
    work, write_out = size * math.prod(last), _over_a_batch(function, len(matrix) - 2)
    return Operation(traced.name, size, work, write_out, math.prod(matrix[:-2]) * size**2)


def _tridiagonal_solve(traced: TracedAlgebra) -> Operation:
    diagonal, right_side = traced.shapes[1], traced.shapes[3]
    write_out = _over_a_batch(tridiagonal.tridiagonal_solve, len(diagonal) - 1)
    return Operation(traced.name, diagonal[-1], math.prod(right_side), write_out)


def _product(traced: TracedAlgebra) -> Operation:
    left, right = traced.shapes
    sizes = product.sizes(left, right, traced.options["summed"], traced.options["batch"])
    fewer, more = sorted([sizes.rows, sizes.columns])

    def write_out(_: ColumnLoop, left: jax.Array, right: jax.Array) -> Leaves:
        return product.product(left, right, **traced.options)

    # `vmap` makes a batch into more rows or columns, if the other operand is shared.
    kind: Kind = "product with a vector" if fewer == 1 else "product"
    size, work = max(more if fewer == 1 else fewer, sizes.summed), math.prod(sizes)
    is_outer = sizes.summed == 1
    return Operation(kind, size, work, write_out, longest_side=more, is_an_outer_product=is_outer)


def _gamma_function(traced: TracedAlgebra) -> Operation:
    work = WORK_OF_A_GAMMA_FUNCTION * math.prod(traced.shapes[0])

    def write_out(_: ColumnLoop, x: jax.Array) -> Leaves:
        """XLA takes the result for cheap, and would compute it anew for each of its readers."""
        return [jax.lax.optimization_barrier(traced.options["function"](x))]

    return Operation(traced.name, 1, work, write_out)


def _sort(traced: TracedAlgebra) -> Operation:
    shape, axis = traced.shapes[0], traced.options["axis"]
    along_last = _over_a_batch(
        lambda _, *operands: sort.sort(*operands, num_keys=traced.options["num_keys"]),
        len(shape) - 1,
    )

    def write_out(loop: ColumnLoop, *operands: jax.Array) -> Leaves:
        found = along_last(loop, *(jnp.moveaxis(x, axis, -1) for x in operands))
        return [jnp.moveaxis(x, -1, axis) for x in found]

    comparisons = shape[axis] * math.prod(shape)
    return Operation("sort", shape[axis], comparisons, write_out, elements_summed=comparisons)


def _scatter(traced: TracedAlgebra) -> Operation:
    operand, _, updates = traced.shapes
    batch = math.prod(operand[axis] for axis in traced.options["numbers"].operand_batching_dims)
    side = math.isqrt(max(math.prod(operand), math.prod(updates)) // batch)
    return Operation(
        "scatter", side, math.prod(updates), partial(scatter.scatter, **traced.options)
    )
