"""Making a step plain before it is lowered, so that it holds only what `reading` knows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from loopcost._jax import avals, kinds, traced
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import FinalRewrite
from loopcost._jax.traced import TracedWhile
from loopcost.fusing import sizes
from loopcost.fusing.algebra import columns, lu
from loopcost.fusing.kernel.reading import ANY_INSTANCE
from loopcost.fusing.operations import Operation, operation_of, written_out

_READ_AS_THEY_ARE = ("product", "product with a vector", "scatter")


def library_call_of(eqn: core.JaxprEqn) -> Operation | None:
    operation = operation_of(eqn)
    return operation if operation and operation.kind not in _READ_AS_THEY_ARE else None


class WritingOut(FinalRewrite):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        is_batched = kinds.is_while(eqn) and TracedWhile.of(eqn).is_batched
        is_unrolled = kinds.is_scan(eqn) and traced.unroll_of(eqn) != 1
        is_small_algebra = bool(library_call_of(eqn)) and sizes.is_small_algebra(eqn)
        return (
            is_batched
            or is_unrolled
            or is_small_algebra
            or kinds.turns_pivots_to_a_permutation(eqn)
        )

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if kinds.is_while(eqn):
            return self._each_stops_by_itself(TracedWhile.of(eqn), args)
        if kinds.is_scan(eqn):
            return self.rebuild_scan(traced.with_unroll(eqn, 1), args)
        if kinds.turns_pivots_to_a_permutation(eqn):  # On a GPU alone, that is a library's call.
            return [lu.permutation(args[0], avals.shape_of(eqn.outvars[0].aval)[-1])]
        operation = library_call_of(eqn)
        assert operation
        return written_out(operation, columns.rolled, args)

    def _each_stops_by_itself(self, loop: TracedWhile, args: Leaves) -> Leaves:
        """JAX would go on while any of the batch does, which would tie all instances together."""
        cond, body, init = loop.as_functions(args, self)
        any_instance = jax.ffi.ffi_call(ANY_INSTANCE, jax.ShapeDtypeStruct((), jnp.bool))

        def step(state: tuple[jax.Array, Leaves]) -> tuple[jax.Array, Leaves]:
            goes_on, carry = state
            along = range(goes_on.ndim)
            carry = [
                lax.select(lax.broadcast_in_dim(goes_on, jnp.shape(old), along), new, old)
                for new, old in zip(body(carry), carry, strict=True)
            ]
            return cond(carry), carry

        return lax.while_loop(lambda state: any_instance(state[0]), step, (cond(init), init))[1]
