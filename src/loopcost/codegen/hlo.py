"""Optimized HLO, read from its text."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import jax
import jax.numpy as jnp

from loopcost._jax import sources

_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\]")
_OPERATION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(.*)", re.M)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_NOT_A_SCOPE = re.compile(r"\w*jit\([^()]*\)|\b(jvp|transpose|vmap)\(|\)")
_JAX_SCOPES = re.compile(
    r"while|body|cond|checkpoint|rematted_computation|closed_call|branch_.*|mean_trips=.*|"
    r"loopcost_number_.*|eval_jaxpr|ffi_call|loopcost_on_bits|"
)
COLLECTIVES = (
    "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute",
    "collective-broadcast", "ragged-all-to-all",
)  # fmt: skip


def numbers(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", text)]


@dataclass(frozen=True)
class Operation:
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @cached_property
    def arrays(self) -> list[tuple[str, list[int]]]:
        """The element type and the dimensions of each result."""
        return [(kind, numbers(dims)) for kind, dims in _ARRAY.findall(self.shape)]

    @cached_property
    def sizes(self) -> list[int]:
        """The bytes of each result."""
        bits = [(numbers(kind) or [8])[0] for kind, _ in self.arrays]
        return [b * math.prod(dims) // 8 for b, (_, dims) in zip(bits, self.arrays, strict=True)]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def elements(self) -> int:
        return math.prod(self.arrays[0][1]) if self.arrays else 0

    def find(self, pattern: str) -> str:
        """The pattern's group among the attributes, or nothing."""
        return match[1] if (match := re.search(pattern, self.attributes)) else ""

    def calls(self, key: str) -> list[str]:
        """The computations named by an attribute, such as "body"."""
        return re.findall(r"%([\w.\-]+)", self.find(rf"\b(?:{key})=(\{{.*?\}}|%[\w.\-]+)"))

    @property
    def called(self) -> list[str]:
        return self.calls("to_apply|calls")

    @property
    def branches(self) -> list[str]:
        by_flag = [*self.calls("true_computation"), *self.calls("false_computation")]
        return self.calls("branch_computations") or by_flag

    @property
    def inside(self) -> list[str]:
        """Every computation that it runs."""
        return [*self.called, *self.branches, *self.calls("condition"), *self.calls("body")]

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="(.*?)"')

    @property
    def known_trips(self) -> int | None:
        found = self.find(r'"known_trip_count":\{"n":"(\d+)"')
        return int(found) if found else None


Computation = dict[str, Operation]
"""A computation's operations by name. Its result comes last."""


class Module:
    def __init__(self, text: str) -> None:
        self.text = text
        self.computations: dict[str, Computation] = {}
        for entry, name, lines in _COMPUTATION.findall(text):
            self.computations[name] = {
                result: Operation(
                    result,
                    shape,
                    opcode.replace("fusion-start", "fusion"),
                    re.findall(r"%([\w.\-]+)", args),
                    rest,
                )
                for result, shape, opcode, args, rest in _OPERATION.findall(lines)
            }
            if entry:
                self.entry: str = name

    @cached_property
    def _tables(self) -> dict[str, dict[int, str]]:
        found = re.findall(r"^(\w+)\n((?:\d+ .*\n)+)", self.text, re.M)
        return {
            title: {int(key): row for key, row in re.findall(r"^(\d+) (.*)", rows, re.M)}
            for title, rows in found
        }

    def line(self, operation: Operation) -> str:
        """Where JAX was called, by the user or by another library."""
        return self._source(operation, sources.is_jaxs_or_ours)

    def _frames(self, operation: Operation) -> Iterator[sources.Frame]:
        """Its stack, from the innermost frame out."""
        tables, frame = self._tables, int(operation.find(r"stack_frame_id=(\d+)") or 0)
        while frame in tables.get("StackFrames", {}):
            location, parent = numbers(tables["StackFrames"][frame])
            file, function, line, *_ = numbers(tables["FileLocations"][location])
            path = tables["FileNames"][file].strip('"')
            yield sources.Frame(tables["FunctionNames"][function].strip('"'), path, line)
            frame = min(parent, frame) - 1  # The text gives each parent's number plus one.

    def _source(self, operation: Operation, is_skipped: Callable[[str], bool]) -> str:
        return str(next((f for f in self._frames(operation) if not is_skipped(f.file)), ""))

    def made_by(self, loop: Operation) -> str:
        """The function of JAX's or of another library's that the user called, and that holds it."""
        path = loop.find(r'op_name="(.*?)"').removesuffix("/while").rpartition("/body")[2]
        for name in re.findall(r"jit\(_?(\w+?)(?:_impl)?\)", path):
            if any(hasattr(module, name) for module in (jnp, jnp.linalg, jax.random)):
                return name
        inside = takewhile(lambda frame: sources.is_a_librarys(frame.file), self._frames(loop))
        names = [frame.name for frame in inside if not sources.is_jaxs_or_ours(frame.file)]
        return next((name for name in reversed(names) if name[0] not in "_<"), "")

    def label(self, operation: Operation) -> str:
        """Where the user wrote it, in which `jax.named_scope`, and in which pass it runs."""
        path = operation.find(r'op_name="(.*?)"')
        scopes = [s for s in _NOT_A_SCOPE.sub("", path).split("/") if not _JAX_SCOPES.fullmatch(s)]
        source = self._source(operation, sources.is_a_librarys)
        place = " in ".join(filter(None, ["/".join(dict.fromkeys(scopes)), source]))
        during = "backward" if "transpose(" in path else ""
        if "rematted" in path:
            during = "recomputing"
        return ", ".join(filter(None, [place or operation.name, during]))
