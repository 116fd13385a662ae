"""Moving what is the same at every step out of a scan, before its derivative is split in two.

The derivative of a Cholesky factorisation reads a triangular mask, and that of `a.T @ h` reads
`a.T`. Up to JAX 0.12.1 a scan saved such a value once. From 0.12.2 it stacks a copy for each step,
unless the value is computed before the loop.
"""

import math

import jax
from jax import lax
from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds, one_kernel, traced
from loopcost._jax.leaves import Leaves
from loopcost._jax.movable import is_a_narrowing_cast
from loopcost._jax.rewriting import Rewrite
from loopcost._jax.traced import TracedScan
from loopcost.fusing.sizes import MOST_ELEMENTS_IN_A_KERNEL


def hoisted(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jaxprs.retraced(_Hoisting().function(jaxpr), jaxpr)


def _may_move(eqn: core.JaxprEqn) -> bool:
    """A narrowing cast stays, so that a weight's gradient is still summed in its own type."""
    sizes = (math.prod(map(avals.counted_as, avals.shape_of(var.aval))) for var in eqn.outvars)
    is_small = max(sizes, default=0) <= MOST_ELEMENTS_IN_A_KERNEL
    return is_small and not is_a_narrowing_cast(eqn) and one_kernel.fits_in_a_kernel(eqn)


class _Hoisting(Rewrite):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Out of a scan of no steps, a `sqrt(0)` would bring a NaN that the gradient never had."""
        return kinds.is_scan(eqn) and TracedScan.of(eqn).length != 0

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        loop = TracedScan.of(eqn)
        consts, init, xs = loop.split(args)

        def inlined(eqn: core.JaxprEqn, args: Leaves) -> Leaves:
            return traced.inlining_jits(eqn, args, otherwise=self)

        flat = jaxprs.retraced(lambda *args: jaxprs.evaluate(loop.body, args, inlined), loop.body)
        body, own_consts = jaxprs.opened(flat)
        fixed, varying = [*body.constvars, *body.invars[: len(consts)]], body.invars[len(consts) :]
        env, inside = dict(zip(fixed, [*own_consts, *consts], strict=True)), []
        for part in body.eqns:
            if all(var in env for var in jaxprs.variables(part.invars)) and _may_move(part):
                out = jaxprs.bind(part, jaxprs.read(env, part.invars))
                env.update(zip(part.outvars, out, strict=True))
            else:
                inside.append(part)

        def step(carry: list[jax.Array], x: list[jax.Array]) -> tuple[Leaves, Leaves]:
            given = env | dict(zip(varying, [*carry, *x], strict=True))
            out = jaxprs.read(jaxprs.run(inside, given), body.outvars)
            return out[: len(init)], out[len(init) :]

        carry, ys = lax.scan(step, init, xs, loop.length, loop.reverse, traced.unroll_of(eqn))
        return [*carry, *ys]
