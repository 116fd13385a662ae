"""What `fuse` would do with each loop of a program, for `explain` to report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, marks, sources, traced
from loopcost._jax.leaves import Leaves
from loopcost._jax.marks import Target
from loopcost._jax.rewriting import FinalRewrite
from loopcost.fusing import sizes
from loopcost.fusing.decision import Decision, Obstacle, decide
from loopcost.fusing.lowering import laid_open
from loopcost.fusing.marking import can_be_marked

SCOPE = "loopcost_number_"


class Forecast(NamedTuple):
    makes_one_kernel: bool
    removes_a_call: bool
    """Whether it writes out anything but a product."""
    lines_of_products: set[str]
    """Where it writes a product out. XLA may have kept that one in the kernel anyway."""
    staying: list[str]
    """What `fuse` leaves in the loop, in words."""
    splits_it: bool
    """Whether its stacks are so large that XLA may decline the kernel, unless `fuse` splits it."""


def of_each_loop(
    jaxpr: core.ClosedJaxpr, is_one_device: bool
) -> tuple[Callable[..., Leaves], list[Forecast]]:
    """The same program with each loop in a numbered scope, by which to find it in the HLO.

    Once that function has been traced, the list has the forecast for each number.
    """
    forecasts: list[Forecast] = []
    return _Numbering(Target("cpu", is_one_device), forecasts).function(jaxpr), forecasts


@dataclass(frozen=True)
class _Numbering(FinalRewrite):
    target: Target
    forecasts: list[Forecast]
    is_in_one_kernel: bool = False

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return kinds.is_loop(eqn) or kinds.has_custom_derivative(eqn) or marks.is_mark(eqn)

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        if marks.is_mark(eqn):  # It has been fused already, so fusing it again gains nothing.
            return jaxprs.bind(eqn, args)
        if not kinds.is_loop(eqn):
            return self.function(traced.primal_program(eqn, args))()
        eqns = [eqn]
        if not kinds.unrepeatable(eqn):  # One with a ref cannot be traced again from its types.
            alone = jax.make_jaxpr(lambda *operands: jaxprs.bind(eqn, operands))(*args)
            eqns = laid_open(alone).eqns
        found = list(filter(kinds.is_loop, eqns))
        if not found:
            return jaxprs.bind(eqn, args)
        decision = decide(found[0], self.target)
        changes_it = bool(decision.removed or decision.asks_xla) and can_be_marked(eqn)
        is_one_kernel = self.is_in_one_kernel or (decision.makes_one_kernel and changes_it)
        staying = [] if is_one_kernel else _in_words(decision)
        products = [found for found in decision.removed if kinds.is_product(found.eqn)]
        splits_it = bool(decision.steps_in_a_chunk)
        removes_a_call = len(products) < len(decision.removed)
        self.forecasts.append(
            Forecast(is_one_kernel, removes_a_call, {*map(_line, products)}, staying, splits_it)
        )
        with jax.named_scope(f"{SCOPE}{len(self.forecasts) - 1}"):
            return _Numbering(self.target, self.forecasts, is_one_kernel).inside(eqn, args)


def _in_words(decision: Decision) -> list[str]:
    said = list(dict.fromkeys(map(_why_it_stays, decision.staying)))
    if said and decision.most_elements > (most := sizes.MOST_ELEMENTS_IN_A_KERNEL):
        said.append(
            f"an array of {decision.most_elements:,} elements, where a kernel takes {most:,}"
        )
    return said


def _line(obstacle: Obstacle) -> str:
    lines = map(sources.calling_line, (obstacle.eqn, *obstacle.around))
    return next(filter(None, lines), "")


def _why_it_stays(obstacle: Obstacle) -> str:
    operation, line = obstacle.operation, _line(obstacle)
    place = f" at {line}" if line else ""
    if operation is None:
        return f"the {kinds.name_of(obstacle.eqn)}{place}, which it has no plain form for"
    # A larger one may gain too, but only if the rest of the step then makes the loop one kernel.
    gaining = sizes.largest_by_itself(operation, "cpu")
    would_gain = f"up to size {gaining} would gain" if gaining else "it gains only in one kernel"
    return f"the {operation.kind} of size {operation.size}{place}, where {would_gain}"
