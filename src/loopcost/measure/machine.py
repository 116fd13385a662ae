"""The machine that a run was made on."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NotRequired, TypedDict

import jax

from loopcost.measure import autotuning
from loopcost.measure.privacy import without_paths

PACKAGES = ("jax", "jaxlib", "equinox", "optax", "numpy", "nvidia-cuda-nvcc")
EDITED = "-edited"
"""It follows a commit if the code differed from that commit's."""
RESERVED_SHARE = 0.75
"""The share of a card's memory that JAX's allocator reserves at the start, by default."""
ALLOCATOR_GROWS = jax.__version_info__ >= (0, 12, 1)
"""Whether the allocator may take the rest of the card once its share is full."""
_CHANGES_NO_PROGRAM = re.compile(
    r"platform|visible_devices|num_cpu_devices|cache|log|dump|traceback|explain|warn|color|pprint"
)
"""Words in the names of those of JAX's options that change no program."""


class Machine(TypedDict):
    platform: str
    device: str
    devices: int
    device_bytes: int | None
    driver: str | None
    capability: str | None
    cores: int
    system: str
    python: str
    versions: dict[str, str | None]
    xla_flags: str
    environment: NotRequired[list[str]]


def describe() -> Machine:
    """Everything that must be the same for two timings to belong to one run. Starts the device."""
    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    flags = autotuning.without_the_flag(os.environ.get("XLA_FLAGS", ""))
    return {
        "platform": device.platform,
        "device": processor() if device.platform == "cpu" else device.device_kind,
        "devices": jax.device_count(),
        "device_bytes": _device_bytes(device),
        "driver": _nvidia("driver_version") if on_gpu else None,
        "capability": getattr(device, "compute_capability", None),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": {name: _version(name) for name in PACKAGES},
        "xla_flags": without_paths(" ".join(flags.split())),
        "environment": environment(),
    }


def _is_setting(variable: str) -> bool:
    """Whether an environment variable can change a program, or what a call of it costs."""
    if variable.startswith("JAX_"):
        return variable.lower() in jax.config.values and not _CHANGES_NO_PROGRAM.search(
            variable.lower()
        )
    return variable.startswith("EQX_") or variable == "XLA_PYTHON_CLIENT_ALLOCATOR"


def environment() -> list[str]:
    """The variables that are settings, as NAME=VALUE. JAX's are as it read them, so that "1" and
    "true" are one."""
    found = {
        name: jax.config.values.get(name.lower(), text)
        for name, text in os.environ.items()
        if _is_setting(name) and name != "JAX_ENABLE_X64"
    }
    if jax.config.jax_enable_x64:  # A reader's own file may have turned it on.
        found["JAX_ENABLE_X64"] = True
    return sorted(
        without_paths(f"{name}={getattr(value, 'value', value)}") for name, value in found.items()
    )


def _device_bytes(device: jax.Device) -> int | None:
    """What JAX may allocate on an accelerator. The `platform` allocator keeps no statistics."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    total = _card_bytes("memory.total") if device.platform == "gpu" else None
    return total and int(RESERVED_SHARE * total)


def _card_bytes(field: str) -> int | None:
    mib = _nvidia(field) or ""
    return int(mib) << 20 if mib.isdigit() else None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def conditions() -> dict[str, str | int]:
    """What may change within a run: the card's driver, and its clocks just now."""
    if jax.default_backend() != "gpu":
        return {}
    fields = (_nvidia("driver_version,clocks.sm,clocks.mem") or "").split(", ")
    found = zip(("driver", "clock_mhz", "memory_clock_mhz"), fields, strict=False)
    return {name: int(text) if text.isdigit() else text for name, text in found if text}


def card_is_busy() -> bool:
    percent = _nvidia("utilization.gpu") or ""
    return percent.isdigit() and int(percent) > 0


def unused_card() -> str | None:
    """The NVIDIA card that the driver sees, if JAX has fallen back to the CPU."""
    return _nvidia("name") if jax.default_backend() == "cpu" else None


def cuda_plugin() -> int | None:
    """The CUDA version of JAX's plugin, which must be the only one and of JAX's own version."""
    found = {cuda: v for cuda in (12, 13) if (v := _version(f"jax-cuda{cuda}-plugin"))}
    if len(found) > 1:
        raise ValueError(
            "JAX's plugins for CUDA 12 and 13 are both installed, and which one loads varies; "
            "uninstall one, such as jax-cuda13-plugin and jax-cuda13-pjrt"
        )
    for cuda, version in found.items():
        if version != (wanted := _version("jaxlib")):
            raise ValueError(
                f"jaxlib {wanted} is installed with the plugin of {version}; run "
                f"pip install jax-cuda{cuda}-plugin=={wanted}"
            )
    return next(iter(found), None)


def _nvidia(fields: str) -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    card = [f"--id={visible}"] if visible else []
    return _output("nvidia-smi", *card, f"--query-gpu={fields}", "--format=csv,noheader,nounits")


def commit() -> str | None:
    """The checkout's commit, or None for an installed package or a host without git."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    head = _output("git", "-C", str(root), "rev-parse", "--short", "HEAD")
    edited = _output("git", "-C", str(root), "status", "--porcelain", "src", "benchmarks")
    return head and head + (EDITED if edited else "")


def free_bytes(args: object = ()) -> int | None:
    """What the device that holds `args` has free, or None where the system does not say."""
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    devices = (device for array in arrays for device in array.sharding.addressable_devices)
    device = next(devices, jax.devices()[0])
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    return _card_bytes("memory.free") if device.platform == "gpu" else host_free_bytes()


def host_free_bytes() -> int:
    """The host's free memory. psutil reports the whole host's, even in a container that may use
    only part."""
    import psutil  # `import loopcost` loads nothing but JAX.

    available, container = psutil.virtual_memory().available, _read("/sys/fs/cgroup/memory.max")
    if not container.strip().isdigit():
        return available
    return min(available, int(container) - psutil.Process().memory_info().rss)


def require_room(needed: int, what: str, args: object = ()) -> None:
    free = free_bytes(args)
    if free is not None and needed > free:
        raise MemoryError(f"{what} needs {needed:,} bytes, and the device has {free:,} free")


def processor() -> str:
    named = re.search(r"^model name\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    return named[1].strip() if named else platform.processor() or platform.machine()


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().partition("\n")[0] or None
