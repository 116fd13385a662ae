"""What launching and waiting cost on a card: measured where a run has them, and else assumed."""

import json
from dataclasses import dataclass, replace
from functools import cache

from loopcost import shipped
from loopcost.codegen.cards import Card

FEWEST_IN_A_GRAPH = 5
"""XLA's `xla_gpu_graph_min_graph_size`."""


@dataclass(frozen=True)
class Constants:
    """The defaults are round assumptions, made before any run on a card."""

    bytes_per_s: float
    tensor_flops_per_s: float
    launch_s: float = 5e-6
    """The least that a kernel takes when it is launched by itself."""
    graph_launch_s: float = 5e-6
    graph_kernel_s: float = 2e-6
    """The least that a kernel takes inside a graph."""
    wait_s: float = 10e-6
    """A round trip to the host."""
    measured: frozenset[str] = frozenset()

    @classmethod
    def assumed(cls, card: Card) -> "Constants":
        return cls(card.bandwidth_gb_s * 1e9, card.tensor_tflops * 1e12)


NAMES = {
    "launch_s": "a launch",
    "graph_launch_s": "a graph's launch",
    "graph_kernel_s": "a kernel in a graph",
    "wait_s": "a wait for the host",
    "bytes_per_s": "bandwidth",
    "tensor_flops_per_s": "the rate of products",
}


@cache
def for_card(card: Card) -> Constants:
    """With what the published runs measured on this kind of card."""
    found = json.loads(shipped.CONSTANTS.read_bytes()).get(card.name, {})
    return replace(Constants.assumed(card), measured=frozenset(found), **found)
