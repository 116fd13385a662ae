"""Where an equation was written, and under which transformations it was traced."""

import contextlib
import functools
import re
from itertools import takewhile
from pathlib import Path, PurePath
from typing import NamedTuple

import jax
from jax.extend import core, source_info_util

_PACKAGE = Path(__file__).parents[1]
_OUR_MACHINERY = ("_jax", "codegen", "fusing", "loops", "measure", "tuning")
"""The other folders hold the study's own models, which count as a user's code."""
_MACHINERY = (
    Path(jax.__file__).parent,
    Path(contextlib.__file__),
    Path(functools.__file__),
    *(_PACKAGE / folder for folder in _OUR_MACHINERY),
)
_INSTALLED = re.compile(r"(site|dist)-packages")
_LOOPS = ("scan", "map", "fori_loop", "while_loop")
_WRAPPING = str(_PACKAGE / "_jax" / "wrapping.py")


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    @property
    def place(self) -> str:
        if "ipykernel_" in self.file:  # Jupyter keeps each cell in a temporary file.
            return f"line {self.line} of its cell"
        return f"{PurePath(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.name} ({self.place})"


@functools.cache
def is_jaxs_or_ours(file: str) -> bool:
    return any(map(PurePath(file).is_relative_to, _MACHINERY))


def is_a_librarys(file: str) -> bool:
    return is_jaxs_or_ours(file) or bool(_INSTALLED.search(file))


def callers(eqn: core.JaxprEqn) -> list[Frame]:
    """The frames that led to an equation, from the innermost out to any function that we wrap."""
    frames = getattr(eqn.source_info.traceback, "frames", [])
    inside = takewhile(lambda frame: frame.file_name != _WRAPPING, frames)
    return [Frame(frame.function_name, frame.file_name, frame.line_num) for frame in inside]


def calling_line(eqn: core.JaxprEqn) -> str:
    """The line at which JAX was called, by the user or by another library. It may be empty."""
    return str(next((frame for frame in callers(eqn) if not is_jaxs_or_ours(frame.file)), ""))


def line_and_call(eqn: core.JaxprEqn) -> tuple[str, str]:
    """The user's line that leads to a loop, and the function that it calls."""
    frames = callers(eqn)
    others = [frame for frame in frames if not is_jaxs_or_ours(frame.file)]
    # If the whole loss lies in an installed package, a line of that is the best that there is.
    first = min(others, key=lambda frame: is_a_librarys(frame.file), default=None)
    if first is None:
        return "an unknown line", "a library"
    inner = [f for f in frames[: frames.index(first)] if "filtered_traceback" not in f.function]
    called = inner[-1].function.partition(".")[0]
    if is_jaxs_or_ours(inner[-1].file) and called in _LOOPS:
        is_ours = PurePath(inner[-1].file).is_relative_to(_PACKAGE)
        called = f"{'loopcost' if is_ours else 'lax'}.{called}"
    return f"{first.place} in {first.name}", called


def summary(eqn: core.JaxprEqn) -> str:
    """An equation's source line, as JAX's own errors give it."""
    return str(source_info_util.summarize(eqn.source_info))


def scopes(eqn: core.JaxprEqn) -> str:
    """Its named scopes and transformations, such as "transpose(jvp(vmap(layer)))"."""
    return str(eqn.source_info.name_stack)
