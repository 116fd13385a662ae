"""A step's equations, split by whether they must run in the loop.

Work on `xs` alone runs batched before the loop, and work that only feeds `ys` batched after it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend import core

from loopcost._jax import jaxprs
from loopcost._jax.jaxprs import Rule, variables
from loopcost._jax.leaves import Leaves
from loopcost._jax.movable import is_movable
from loopcost._jax.traced import inlining_jits

Step = Callable[[Leaves, Leaves], tuple[Leaves, Leaves]]


def _inputs(eqns: Sequence[core.JaxprEqn], outputs: Iterable[Any] = ()) -> list[core.Var]:
    return variables([*(atom for eqn in eqns for atom in eqn.invars), *outputs])


def _results(eqns: Sequence[core.JaxprEqn]) -> set[core.Var]:
    return {var for eqn in eqns for var in eqn.outvars}


@dataclass(frozen=True)
class Split:
    """A step's equations, sorted by whether they run before the loop, inside it or after it."""

    jaxpr: core.Jaxpr
    consts: Leaves
    carries: int
    once: list[core.JaxprEqn]
    before: list[core.JaxprEqn]
    inside: list[core.JaxprEqn]
    after: list[core.JaxprEqn]
    inside_can_be_batched: bool
    """Whether, given each step's carry, what is inside could run for all the steps at once."""

    @classmethod
    def of(cls, step: Step, init: Leaves, xs: Leaves) -> "Split":
        first = [lax.index_in_dim(x, 0, keepdims=False) for x in xs]
        nested = jax.make_jaxpr(step)(init, first)
        flat = jax.make_jaxpr(lambda *args: jaxprs.evaluate(nested, args, inlining_jits))(
            *init, *first
        )
        jaxpr, consts = jaxprs.opened(flat)
        fixed, early = set(jaxpr.constvars), {*jaxpr.constvars, *jaxpr.invars[len(init) :]}
        # Weights that had to stay in the loop. What reads one stays too, or each step would have
        # to hand out a copy of it.
        held_back: set[core.Var] = set()
        once, before, rest, must_stay = [], [], [], set()
        for eqn in jaxpr.eqns:
            reads = set(variables(eqn.invars))
            if reads & held_back or not is_movable(eqn, fixed):
                must_stay.add(id(eqn))
                rest.append(eqn)
                if reads <= fixed | held_back:
                    held_back.update(eqn.outvars)
            elif reads <= fixed:
                once.append(eqn)
                fixed.update(eqn.outvars)
                early.update(eqn.outvars)
            elif reads <= early:
                before.append(eqn)
                early.update(eqn.outvars)
            else:
                rest.append(eqn)
        needed, inside, after = set(variables(jaxpr.outvars[: len(init)])), [], []
        for eqn in reversed(rest):
            if needed.intersection(eqn.outvars) or id(eqn) in must_stay:
                needed.update(variables(eqn.invars))
                inside.append(eqn)
            else:
                after.append(eqn)
        return cls(jaxpr, consts, len(init), once, before, inside[::-1], after[::-1], not must_stay)

    def run(
        self, init: Leaves, xs: Leaves, loop: Callable[..., Leaves], length: int
    ) -> tuple[Leaves, Leaves]:
        """The final carry and the outputs.

        The equations that stay inside are run by `loop(step, weights, init, rows)`, which returns
        the carries and the rows that they make.
        """
        carry_in, carry_out = self.jaxpr.invars[: self.carries], self.jaxpr.outvars[: self.carries]
        ys = self.jaxpr.outvars[self.carries :]
        fixed = jaxprs.run(self.once, dict(zip(self.jaxpr.constvars, self.consts, strict=True)))
        rows = dict(zip(self.jaxpr.invars[self.carries :], xs, strict=True))

        def batched(eqns: list[core.JaxprEqn], wanted: Sequence[Any]) -> Leaves:
            def one(values: Leaves) -> Leaves:
                return jaxprs.read(
                    jaxprs.run(eqns, fixed | dict(zip(rows, values, strict=True))), wanted
                )

            return jax.vmap(one, axis_size=length)(list(rows.values()))

        read_inside, read_after = _inputs(self.inside, carry_out), _inputs(self.after, ys)
        ready = _results(self.before)
        early = [v for v in variables(read_inside + read_after) if v in ready]
        rows |= zip(early, batched(self.before, early), strict=True)
        weights, given = ([v for v in read_inside if v in place] for place in (fixed, rows))
        made = _results(self.inside).union(carry_in)
        passed_on = [v for v in read_after if v in made]

        def step(*values: Leaves, rule: Rule = jaxprs.bind) -> Leaves:
            flat = [leaf for group in values for leaf in group]
            env = jaxprs.run(
                self.inside, dict(zip([*weights, *carry_in, *given], flat, strict=True)), rule
            )
            return jaxprs.read(env, [*carry_out, *passed_on])

        out = loop(step, jaxprs.read(fixed, weights), init, jaxprs.read(rows, given))
        rows |= zip(passed_on, out[self.carries :], strict=True)
        return out[: self.carries], batched(self.after, ys)
