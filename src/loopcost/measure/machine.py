"""The machine that a run was made on."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

PACKAGES = ("jax", "jaxlib", "equinox", "optax", "numpy", "nvidia-cuda-nvcc")


def describe() -> dict[str, Any]:
    """Everything that must be the same for two timings to belong to one run. Starts the device."""
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    driver = _nvidia("driver_version")
    return {
        "platform": device.platform,
        "device": _processor() if on_cpu else device.device_kind,
        "devices": jax.device_count(),
        "device_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "driver": driver if device.platform == "gpu" else None,
        "capability": getattr(device, "compute_capability", None),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": {name: _version(name) for name in PACKAGES},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def conditions() -> dict[str, str | int]:
    """What may change within a run: the card's driver, and its clocks just now."""
    if jax.default_backend() != "gpu":
        return {}
    fields = (_nvidia("driver_version,clocks.sm,clocks.mem") or "").split(", ")
    found = zip(("driver", "clock_mhz", "memory_clock_mhz"), fields, strict=False)
    return {name: int(text) if text.isdigit() else text for name, text in found if text}


def unused_card() -> str | None:
    """The NVIDIA card that the driver sees, if JAX has fallen back to the CPU."""
    return _nvidia("name") if jax.default_backend() == "cpu" else None


def require_capability(least: float, what: str) -> None:
    """On a GPU, that it is new enough. Elsewhere kernels are interpreted, so any device will do."""
    device = jax.devices()[0]
    if device.platform == "gpu" and float(device.compute_capability) < least:
        raise NotImplementedError(
            f"{what} needs compute capability {least}, and the {device.device_kind} has "
            f"{device.compute_capability}"
        )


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
    edited = _output("git", "-C", str(root), "status", "--porcelain", "-uno", "src")
    return head and head + ("-edited" if edited else "")


def free_bytes(args: object = ()) -> int | None:
    """What the device that holds `args` has free, or None where the system does not say."""
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    devices = (device for array in arrays for device in array.sharding.addressable_devices)
    stats = next(devices, jax.devices()[0]).memory_stats() or {}
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    return host_free_bytes()


def host_free_bytes() -> int | None:
    available = _field("/proc/meminfo", "MemAvailable")
    limits = [int(available.split()[0]) * 1024] if available else []
    container = _read("/sys/fs/cgroup/memory.max").strip()
    return min(limits + ([int(container)] if container.isdigit() else []), default=None)


def require_room(needed: int, what: str, args: object = ()) -> None:
    free = free_bytes(args)
    if free is not None and needed > free:
        raise MemoryError(f"{what} needs {needed:,} bytes, and the device has {free:,} free")


def _processor() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


def _field(path: str, name: str) -> str | None:
    lines = (line for line in _read(path).splitlines() if line.startswith(name))
    return next((line.partition(":")[2].strip() for line in lines), None)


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
