"""The environment variables with which a worker starts."""

import os
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from loopcost.measure import machine
from loopcost.study.parameters import PLATFORMS


def of_worker(device: str, of_point: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    platforms = {"JAX_PLATFORMS": PLATFORMS[device]} if device in PLATFORMS else {}
    variables = {**base, **platforms, **of_point}
    flags = f"{base.get('XLA_FLAGS', '')} {of_point.get('XLA_FLAGS', '')}"
    may_use_a_card = variables.get("JAX_PLATFORMS") != "cpu" and shutil.which("nvidia-smi")
    if may_use_a_card and machine.AUTOTUNE_FLAG not in flags:
        flags += f' {machine.AUTOTUNE_FLAG}="{_autotuning_folder()}"'
    return variables | {"XLA_FLAGS": flags.strip()}


def _autotuning_folder() -> Path:
    """Where XLA keeps each product's best kernel, for later workers and for resumed runs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "loopcost" / f"autotuning-{version('jaxlib')}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot make {folder} for XLA's autotuner ({error.strerror}); set XDG_CACHE_HOME to a "
            "folder that can be written to"
        ) from None
    return folder


def as_stored(settings: Sequence[str]) -> dict[str, str]:
    """This process's variables, with a stored run's settings of JAX in place of its own."""
    kept = {name: value for name, value in os.environ.items() if not machine.is_setting(name)}
    stored = (setting.partition("=") for setting in settings)
    return kept | {name: value for name, _, value in stored if machine.is_setting(name)}
