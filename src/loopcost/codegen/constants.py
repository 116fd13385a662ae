"""What a card reaches of its rated speeds, and what launching and waiting cost.

`make publish` fits these to the times that other people have reported, and writes them to
results/model.json with the model's errors. The host's costs are measured instead, on a card that
`ceilings` has run on.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from loopcost import shipped
from loopcost.codegen.cards import Card
from loopcost.measure.units import format_seconds

NAMES = {
    "call_s": "a call",
    "launch_s": "a launch",
    "graph_launch_s": "a graph's launch",
    "graph_kernel_s": "a kernel's start",
    "wait_s": "a wait for the host",
    "bandwidth_share": "the share of the rated bandwidth",
    "arithmetic_share": "the share of the rated arithmetic",
}
OF_THE_HOST = ("call_s", "launch_s", "graph_launch_s", "wait_s")
"""The constants that a measurement replaces. The others are averages over real kernels, of which
`ceilings` sees only the best case: an empty kernel, a plain copy, a square product."""
ANY_LIMIT = "any"


@dataclass(frozen=True)
class Constants:
    call_s: float
    """The time from Python to the card and back, for a call that is waited for."""
    launch_s: float
    """What the host takes to launch a kernel by itself. The card works in the meantime."""
    graph_launch_s: float
    graph_kernel_s: float
    """What the card takes to start and end a kernel. Inside a graph, nothing else is paid."""
    bandwidth_share: float
    """The share of the card's rated bandwidth that kernels reach."""
    arithmetic_share: float
    """The share of the card's rated arithmetic that kernels reach, in products and other
    instructions."""
    wait_s: float = 10e-6
    """A round trip to the host, to decide a branch or whether a loop goes on.

    It is a round assumption, since too few reported programs wait for it to be fitted. The two
    loops of jax-ml/jax#30245 differ by a wait and a launch, and by 7 µs a step.
    """
    measured: frozenset[str] = frozenset()
    """The names of the constants that were measured on this kind of card, and not fitted."""


def source_of(name: str, constants: Constants) -> str:
    if name in constants.measured:
        return "Measured"
    return "Assumed" if name == "wait_s" else "Fitted to reported times"


def written(name: str, value: float) -> str:
    return f"{value:.0%}" if name.endswith("_share") else format_seconds(value)


def as_shares(card: Card, found: Mapping[str, float]) -> dict[str, float]:
    """What `ceilings` measured, with its two rates as shares of the card's rated ones."""
    rates = {
        "bytes_per_s": ("bandwidth_share", card.bandwidth_gb_s * 1e9),
        "tensor_flops_per_s": ("arithmetic_share", card.tensor_tflops * 1e12),
    }
    shares = {share: found[rate] / rated for rate, (share, rated) in rates.items() if rate in found}
    return {name: value for name, value in found.items() if name not in rates} | shares


@dataclass(frozen=True)
class Errors:
    """How far reported times fell from predictions whose constants were fitted without them."""

    ranges: Mapping[str, tuple[float, float]]
    """The factors on a prediction between which nine in ten fell, by what limits the program."""
    ratio: float
    """The median factor by which the ratio of two variants of one program was off."""

    def range_of(self, seconds: float, limit: str) -> tuple[float, float]:
        low, high = self.ranges.get(limit, self.ranges[ANY_LIMIT])
        return low * seconds, high * seconds


def fitted() -> Constants:
    return Constants(**json.loads(shipped.MODEL.read_bytes())["constants"])


@cache
def errors() -> Errors:
    return Errors(**json.loads(shipped.MODEL.read_bytes())["errors"])


def measured_on(card: Card) -> dict[str, float]:
    """Every constant that the published runs measured on this kind of card."""
    return as_shares(card, json.loads(shipped.CONSTANTS.read_bytes()).get(card.name, {}))


@cache
def for_card(card: Card) -> Constants:
    """The fitted constants, with the host's costs as measured on this kind of card."""
    measured = {name: s for name, s in measured_on(card).items() if name in OF_THE_HOST}
    return replace(fitted(), **measured, measured=frozenset(measured))
