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


def is_ours(file: str) -> bool:
    return PurePath(file).is_relative_to(_PACKAGE)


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


def summary(eqn: core.JaxprEqn) -> str:
    """An equation's source line, as JAX's own errors give it."""
    return str(source_info_util.summarize(eqn.source_info))


def scopes(eqn: core.JaxprEqn) -> str:
    """Its named scopes and transformations, such as "transpose(jvp(vmap(layer)))"."""
    return str(eqn.source_info.name_stack)
