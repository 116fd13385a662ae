"""Moving the sums that a scan only adds to out of it.

The backward pass of `h @ w` adds `outer(h, g)` to the gradient of `w` at each step. No step reads
that sum. So the steps can stack `g`, and one product of the two stacks gives it afterwards. The
loop then carries no large matrix, and no longer mixes the instances that share `w`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from operator import add
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives as p

from loopcost._jax import avals, jaxprs, traced
from loopcost._jax.jaxprs import Atom
from loopcost._jax.leaves import Leaves
from loopcost._jax.traced import TracedScan

LARGEST_SUM_THAT_STAYS, MOST_TERMS_THAT_STAY = 64, 15
"""A thread adds to a small matrix sooner than it stores the factors."""
SPARE_BYTES = 16 << 20
"""The new stacks may take this much, or twice what the scan's own take."""

_ADDS = (p.add_p, p.add_jaxvals_p)
_LINEAR = (
    *_ADDS, p.neg_p, p.reduce_sum_p, p.transpose_p, p.reshape_p, p.squeeze_p, p.broadcast_in_dim_p,
    p.slice_p,
)  # fmt: skip
"""The sum of any of these over the steps is the same operation on the sum."""


def summing_afterwards(scan: core.JaxprEqn, args: Leaves) -> Callable[[], Leaves] | None:
    """A function with one scan, that gives this one's outputs. None if nothing is worth moving."""
    loop = TracedScan.of(scan)
    step = _Step(loop)
    consts, init, xs = loop.split(args)
    moved = {place: terms for place in range(loop.carries) if (terms := step.terms_added_to(place))}
    ends = [(t, end) for terms in moved.values() for t in terms for end in step.ends_of(t)]
    factors = jaxprs.variables(atom for _, end in ends for atom in step.factors_of(end))
    rows = dict(zip(step.arguments.xs, xs, strict=True))
    stacked = [var for var in factors if var not in rows]
    own_stacks = (*loop.split(scan.invars).xs, *scan.outvars[loop.carries :])
    room = max(SPARE_BYTES, 2 * sum(avals.device_bytes(atom.aval) for atom in own_stacks))
    fits = loop.length * sum(avals.device_bytes(var.aval) for var in stacked) <= room
    if not (fits and any(step.is_large(*pair) for pair in ends)):
        return None
    kept = [place for place in range(loop.carries) if place not in moved]

    def body(carry: Leaves, x: Leaves) -> tuple[Leaves, tuple[Leaves, Leaves]]:
        whole = dict(enumerate(init)) | dict(zip(kept, carry, strict=True))
        env = step.run([*consts, *whole.values(), *x])
        out = jaxprs.read(env, step.jaxpr.outvars)
        return [out[place] for place in kept], (out[loop.carries :], jaxprs.read(env, stacked))

    def outputs() -> Leaves:
        start = [init[place] for place in kept]
        stacked_outputs: tuple[Leaves, Leaves]
        carry, stacked_outputs = lax.scan(body, start, xs, loop.length, loop.reverse)
        ys, stacks = stacked_outputs
        over_time = rows | dict(zip(stacked, stacks, strict=True))
        finals = dict(zip(kept, carry, strict=True))
        for place, terms in moved.items():
            finals[place] = reduce(add, (step.summed(t, over_time) for t in terms), init[place])
        return [*(finals[place] for place in range(loop.carries)), *ys]

    return outputs


class _Step:
    def __init__(self, loop: TracedScan) -> None:
        self.jaxpr, self._consts = jaxprs.opened(traced.with_jits_inlined(loop.body))
        self.arguments = loop.split(self.jaxpr.invars)
        self._makers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}
        atoms = [*(atom for eqn in self.jaxpr.eqns for atom in eqn.invars), *self.jaxpr.outvars]
        self._uses = Counter(atom for atom in atoms if isinstance(atom, core.Var))

    def run(self, args: Leaves) -> dict[core.Var, jax.Array]:
        inputs = [*self.jaxpr.constvars, *self.jaxpr.invars]
        return jaxprs.run(self.jaxpr.eqns, dict(zip(inputs, [*self._consts, *args], strict=True)))

    def _maker(self, atom: Atom) -> core.JaxprEqn | None:
        """The equation that gives this from variables alone, and broadcasts none of them to add.

        A value that is read twice is not looked into, or a stencil's terms would double each time.
        """
        is_read_once = isinstance(atom, core.Var) and self._uses[atom] == 1
        eqn = self._makers.get(cast(core.Var, atom)) if is_read_once else None
        if eqn is None or not all(isinstance(operand, core.Var) for operand in eqn.invars):
            return None
        shapes = {avals.shape_of(operand.aval) for operand in eqn.invars}
        return None if eqn.primitive in _ADDS and len(shapes) > 1 else eqn

    def terms_added_to(self, place: int) -> list[Atom]:
        """What a step adds to a carry of floats, if nothing else reads that, new or old."""
        old, new = self.arguments.carry[place], self.jaxpr.outvars[place]

        def addends(atom: Atom) -> list[Atom]:
            eqn = self._maker(atom)
            if eqn and eqn.primitive in _ADDS:
                return [addend for operand in eqn.invars for addend in addends(operand)]
            return [atom]

        found = addends(new)
        terms = [atom for atom in found if atom is not old]
        is_only_added_to = len(terms) == len(found) - 1 and self._uses[old] == 1
        return terms if is_only_added_to and avals.differentiable(old.aval) else []

    def ends_of(self, term: Atom) -> Iterator[Atom]:
        """The values that a term is linear in: products, and whatever is not looked into."""
        eqn = self._maker(term)
        if eqn and eqn.primitive in _LINEAR:
            for operand in eqn.invars:
                yield from self.ends_of(operand)
        else:
            yield term

    def _product(self, end: Atom) -> core.JaxprEqn | None:
        eqn = self._maker(end)
        return eqn if eqn and eqn.primitive is p.dot_general_p else None

    def factors_of(self, end: Atom) -> list[Atom]:
        return list(product.invars) if (product := self._product(end)) else [end]

    def is_large(self, term: Atom, end: Atom) -> bool:
        """Whether it is a large product for each of its batch, or sums over what may be a batch."""
        shape, size = avals.shape_of(end.aval), 0
        terms = math.prod(shape) / max(math.prod(avals.shape_of(term.aval)), 1)
        if product := self._product(end):
            (summed, _), (batch, _) = product.params["dimension_numbers"]
            terms *= math.prod(avals.shape_of(product.invars[0].aval)[axis] for axis in summed)
            size = math.prod(shape[len(batch) :])
        return size > LARGEST_SUM_THAT_STAYS or terms > MOST_TERMS_THAT_STAY

    def summed(self, term: Atom, stacks: dict[core.Var, jax.Array]) -> jax.Array:
        """A term's sum over the steps, from the stacks of its factors."""
        eqn = self._maker(term)
        if eqn and eqn.primitive in _LINEAR:
            return jaxprs.bind(eqn, [self.summed(operand, stacks) for operand in eqn.invars])[0]
        factors, dtype = jaxprs.read(stacks, self.factors_of(term)), avals.dtype_of(term.aval)
        if not (product := self._product(term)):
            return jnp.sum(factors[0], 0).astype(dtype)
        summed, batch = jax.tree.map(lambda axis: axis + 1, product.params["dimension_numbers"])
        numbers = ((0, *summed[0]), (0, *summed[1])), batch
        return lax.dot_general(factors[0], factors[1], numbers, "highest", dtype)
