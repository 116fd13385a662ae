"""`explain` for a GPU."""

import os
from collections.abc import Callable

from loopcost._jax import avals
from loopcost.codegen.cards import card_named
from loopcost.codegen.compiler import compile_for
from loopcost.codegen.explanation import Explanation, Trips
from loopcost.fusing.kernel import outcomes
from loopcost.measure.arguments import Arguments


def explain_for_a_card(
    function: Callable[..., object], *args: object, card: str, trips: Trips = None
) -> Explanation:
    arguments, target = Arguments(args), card_named(card)
    flat, flags = arguments.flat(function), os.environ.get("XLA_FLAGS", "")
    with outcomes.recording() as fused_loops, avals.for_a_card(True):
        built = compile_for(target, flat, *arguments.data, donate=arguments.refs)
    found = Explanation(target, **vars(built), fused_loops=fused_loops, xla_flags=flags)
    return found.with_trips(trips)
