"""What loops cost in JAX, and loops that cost less.

Names are imported when first used, so that a reader's file can still configure JAX.
"""

import importlib
import logging
import shutil
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopcost import pallas
    from loopcost.codegen.explain import explain
    from loopcost.fusing.fuse import fuse
    from loopcost.loops.scan import scan
    from loopcost.loops.while_loop import while_loop
    from loopcost.loops.with_scan import with_scan
    from loopcost.measure.race import race
    from loopcost.study.analysis.results import results
    from loopcost.tuning.search import tune

__version__ = "0.6.0"
__all__ = [
    "explain",
    "fuse",
    "pallas",
    "race",
    "results",
    "scan",
    "tune",
    "while_loop",
    "with_scan",
]

_HOMES = {
    "explain": "codegen.explain",
    "fuse": "fusing.fuse",
    "race": "measure.race",
    "results": "study.analysis.results",
    "scan": "loops.scan",
    "tune": "tuning.search",
    "while_loop": "loops.while_loop",
    "with_scan": "loops.with_scan",
}
_STARTED = time.monotonic()
"""When a command's budget began."""


def _worth_logging(record: logging.LogRecord) -> bool:
    """The codegen extra brings a CUDA plugin, which is not meant to start without a driver."""
    about_plugin = bool(record.exc_info) and "jax_plugins.xla_cuda" in record.getMessage()
    return not about_plugin or shutil.which("nvidia-smi") is not None


logging.getLogger("jax._src.xla_bridge").addFilter(_worth_logging)


def __getattr__(name: str) -> object:
    if name == "pallas":
        return importlib.import_module("loopcost.pallas")
    if name not in _HOMES:
        raise AttributeError(f"module 'loopcost' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"loopcost.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
