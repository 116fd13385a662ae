"""Facts about the cards that code can be compiled for. Rates are per multiprocessor."""

import re
from dataclasses import dataclass

from loopcost._jax import versions

XLA_SPECS = "https://github.com/openxla/xla/tree/main/xla/backends/gpu/target_config/specs"
RATES_SOURCE = "https://docs.nvidia.com/cuda/cuda-c-programming-guide/#arithmetic-instructions"
CUDA_VERSION = "13.0.0"
"""What a card reports under the oldest driver that `jax[cuda13]` takes."""
CUB_VERSION = "3.1.2"
"""One for which XLA has a table of the memory that a sort needs."""


@dataclass(frozen=True)
class Card:
    name: str
    pallas_name: str
    """A device name that Pallas knows, of the same architecture."""
    capability: tuple[int, int]
    multiprocessors: int
    clock_ghz: float
    bandwidth_gb_s: float
    memory_gib: int
    l2_mib: int
    shared_kib: int
    threads: int
    float_results_per_cycle: int
    conversions_per_cycle: int
    """Conversions between types in a cycle. It is NVIDIA's figure for compute capability 8.6, and
    is assumed to hold for the others."""
    tensor_tflops: float
    """The whole card's rate for dense products of 16-bit floats, summed in 32 bits."""
    source: str

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability) + ("a" if self.capability >= (9, 0) else "")

    @property
    def is_for_data_centres(self) -> bool:
        """Whether it is a data-centre part. Only those have more than a token float64 unit."""
        return self.capability in ((8, 0), (9, 0), (10, 0))

    @property
    def double_results_per_cycle(self) -> int:
        return self.float_results_per_cycle // 2 if self.is_for_data_centres else 2

    def target_config(self) -> str:
        """The card as XLA's `GpuTargetConfigProto`, in text form."""
        major, minor = self.capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        facts = {
            "core_count": self.multiprocessors,
            "fpus_per_core": self.float_results_per_cycle,
            "clock_rate_ghz": self.clock_ghz,
            "memory_bandwidth": int(self.bandwidth_gb_s * 1e9),
            "device_memory_size": self.memory_gib << 30,
            "l2_cache_size": self.l2_mib << 20,
            "shared_memory_per_core": self.shared_kib << 10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) << 10,
            "shared_memory_per_block": 48 << 10,
            "threads_per_core_limit": self.threads,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "registers_per_core_limit": 1 << 16,
            "registers_per_block_limit": 1 << 16,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
        }
        # Without versions, XLA would put no library call and no conditional in a CUDA graph.
        for version in ("driver_version", "runtime_version", "compile_time_toolkit_version"):
            facts[version] = f'"{CUDA_VERSION}"'
        # Without these, it would sort long rows by itself, where on a card it calls CUB.
        if versions.SIZES_CUB_WITH_NO_CARD:
            facts |= {"name": f'"{self.pallas_name}"', "cub_version": f'"{CUB_VERSION}"'}
        for axis, blocks, threads in zip(
            "xyz", (2**31 - 1, 65535, 65535), (1024, 1024, 64), strict=True
        ):
            facts |= {f"block_dim_limit_{axis}": blocks, f"thread_dim_limit_{axis}": threads}
        device = " ".join(f"{name}: {value}" for name, value in facts.items())
        return (
            f'gpu_device_info {{ {device} }} device_description_str: "{self.pallas_name}" '
            'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }'
        )


A6000_SHEET = "https://www.nvidia.com/en-us/design-visualization/rtx-a6000/"
A5000_SHEET = "https://www.nvidia.com/en-us/design-visualization/rtx-a5000/"
A100_SHEET = "https://www.nvidia.com/en-us/data-center/a100/"
H200_SHEET = "https://www.nvidia.com/en-us/data-center/h200/"
T4_SHEET = "https://www.nvidia.com/en-us/data-center/tesla-t4/"
L4_SHEET = "https://www.nvidia.com/en-us/data-center/l4/"
L40S_SHEET = "https://www.nvidia.com/en-us/data-center/l40s/"
RTX_4090_SHEET = "https://www.nvidia.com/en-us/geforce/graphics-cards/40-series/rtx-4090/"

CARDS = {
    card.name: card
    for card in (
        # capability SMs  GHz   GB/s  GiB  L2  shared threads float conversions tensor
        Card("T4", "Tesla T4",
             (7, 5), 40,  1.59, 320,  15,  4,  64,    1024,   64,   16, 65,  T4_SHEET),
        Card("L4", "NVIDIA L4",
             (8, 9), 58,  2.04, 300,  22,  48, 100,   1536,   128,  16, 121, L4_SHEET),
        Card("L40S", "NVIDIA L4",
             (8, 9), 142, 2.52, 864,  44,  96, 100,   1536,   128,  16, 362, L40S_SHEET),
        Card("RTX 4090", "NVIDIA L4",
             (8, 9), 128, 2.52, 1008, 23,  72, 100,   1536,   128,  16, 165, RTX_4090_SHEET),
        Card("RTX A6000", "NVIDIA A10",
             (8, 6), 84,  1.8,  768,  47,  6,  100,   1536,   128,  16, 155, A6000_SHEET),
        Card("RTX A5000", "NVIDIA A10",
             (8, 6), 64,  1.695, 768, 23,  6,  100,   1536,   128,  16, 111, A5000_SHEET),
        Card("A100 40GB", "NVIDIA A100-SXM4-40GB",
             (8, 0), 108, 1.41, 1555, 39,  40, 164,   2048,   64,   16, 312, A100_SHEET),
        Card("A100", "NVIDIA A100-SXM4-80GB",
             (8, 0), 108, 1.41, 2039, 79,  40, 164,   2048,   64,   16, 312, XLA_SPECS),
        Card("H100", "NVIDIA H100 80GB HBM3",
             (9, 0), 132, 1.98, 3352, 79,  50, 228,   2048,   128,  16, 989, XLA_SPECS),
        Card("H200", "NVIDIA H200",
             (9, 0), 132, 1.98, 4800, 139, 60, 228,   2048,   128,  16, 989, H200_SHEET),
        Card("B200", "NVIDIA B200",
             (10, 0), 148, 1.965, 7672, 178, 126, 228, 2048,  128,  16, 2225, XLA_SPECS),
    )
}  # fmt: skip


def card_named(name: str) -> Card:
    """The card with this name as people type it, such as "h100" or "NVIDIA GeForce RTX 4090"."""
    if card := card_of(re.sub(r"(?i)rtx(?=\w)", "RTX ", str(name))):
        return card
    raise ValueError(f"no facts about a card named {name!r}; choose from {', '.join(CARDS)}")


def card_of(device: str) -> Card | None:
    """The card that a device's name refers to. PCIe and NVL editions have other rates."""
    words = set(re.split(r"[-_\s]+", re.sub(r"(\d)\s*GI?B", r"\1GB", device.upper())))
    if {"PCIE", "NVL", "MIG", "LAPTOP"} & words:
        return None
    named = [card for card in CARDS.values() if set(card.name.split()) - {"RTX"} <= words]
    return max(named, key=lambda card: len(card.name), default=None)
