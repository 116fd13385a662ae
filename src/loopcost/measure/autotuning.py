"""Where XLA keeps each product's best kernel, for later workers and for resumed runs.

A worker calls `keep_results` before it imports JAX. It must do so itself, because the two sides of
`compare --python` have their own versions of XLA, with their own flags and their own kernels.
"""

import os
import re
import shutil
from importlib.metadata import version
from pathlib import Path

OLD_FLAG, NEW_FLAG = "--xla_gpu_per_fusion_autotune_cache_dir", "--xla_autotune_cache_dir"
FIRST_WITH_THE_NEW_FLAG = (0, 12, 1)
"""This jaxlib deprecates the old flag for the autotuner's cache, and an older one aborts on the
new."""
_EITHER_FLAG = re.compile(rf'({OLD_FLAG}|{NEW_FLAG})=(".*?"|\S*)')


def without_the_flag(flags: str) -> str:
    return _EITHER_FLAG.sub("", flags)


def keep_results() -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    may_use_a_card = os.environ.get("JAX_PLATFORMS") != "cpu" and shutil.which("nvidia-smi")
    if may_use_a_card and not _EITHER_FLAG.search(flags):
        jaxlib = version("jaxlib")
        is_new = tuple(map(int, re.findall(r"\d+", jaxlib))) >= FIRST_WITH_THE_NEW_FLAG
        flag = f'{NEW_FLAG if is_new else OLD_FLAG}="{_folder(jaxlib)}"'
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()


def _folder(jaxlib: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "loopcost" / f"autotuning-{jaxlib}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot make {folder} for XLA's autotuner ({error.strerror}); set XDG_CACHE_HOME to a "
            "folder that can be written to"
        ) from None
    return folder
