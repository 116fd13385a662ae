"""`explain` for a GPU."""

import os
from collections.abc import Callable
from dataclasses import replace

import jax
from jax.extend import core

from loopcost._jax import avals
from loopcost.codegen.cards import card_named
from loopcost.codegen.compiler import compile_for
from loopcost.codegen.explanation import Explanation, Trips
from loopcost.codegen.next_step import Adviser
from loopcost.fusing.kernel import outcomes
from loopcost.measure.arguments import Arguments


def explain_for_a_card(
    function: Callable[..., object], *args: object, card: str, trips: Trips = None
) -> Explanation:
    arguments, target = Arguments(args), card_named(card)

    def explained(flat: Callable[..., object]) -> Explanation:
        with outcomes.recording() as fused_loops, avals.for_a_card(True):
            built = compile_for(target, flat, *arguments.data, donate=arguments.refs)
        flags = os.environ.get("XLA_FLAGS", "")
        return Explanation(target, **vars(built), fused_loops=fused_loops, xla_flags=flags)

    def traced(flat: Callable[..., object]) -> core.Jaxpr:
        with avals.for_a_card(True):
            return jax.make_jaxpr(flat)(*arguments.data).jaxpr

    flat = arguments.flat(function)
    return replace(explained(flat), adviser=Adviser(flat, explained, traced)).with_trips(trips)
