"""The statements of a kernel, as they are written.

Each value is computed once, and in the outermost block that has all of its operands. So what is
the same at every step, such as a thread's place in a matrix or a weight that it reads, stays in a
register, and the statements left in a loop are those that its steps really execute.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from loopcost.fusing.kernel.program import DeclinedError

MOST_STATEMENTS = 30_000
"""A longer kernel would take many seconds to compile."""
BOOL, INDEX, OFFSET = np.dtype(bool), np.dtype("int32"), np.dtype("int64")
_C_TYPES = {
    "bool": "bool", "int8": "signed char", "uint8": "unsigned char", "int16": "short",
    "uint16": "unsigned short", "int32": "int", "uint32": "unsigned", "int64": "long long",
    "uint64": "unsigned long long", "float32": "float", "float64": "double",
    "complex64": "Complex<float>", "complex128": "Complex<double>",
    # A 16-bit float is held as its bits, and widened for each operation.
    "float16": "unsigned short", "bfloat16": "unsigned short",
}  # fmt: skip
C_TYPE = {jnp.dtype(name): text for name, text in _C_TYPES.items()}


class Cost(NamedTuple):
    """About what one statement takes of a warp."""

    instructions: float
    latency: float
    """The cycles until its result can be used."""
    transfers: float = 0
    """The cycles for which it holds the multiprocessor's one way to shared and global memory."""
    doubles: float = 0
    """Its float64 instructions, for which most cards have few units."""


FREE, SIMPLE = Cost(0, 0), Cost(1, 5)


@dataclass(frozen=True, eq=False)
class Scalar:
    """One value of one thread: the name of a C constant, or a literal."""

    text: str
    dtype: np.dtype
    depth: int = 0
    """How many blocks lie around its definition."""
    known: int | None = None
    """The value of an integer or a truth that is known while the kernel is written."""

    def __str__(self) -> str:
        return self.text


@dataclass(eq=False)
class Buffer:
    """Memory for one array of one instance."""

    name: str
    dtype: np.dtype
    size: int
    is_rewritten: bool = False
    """Whether a store to it may be for a load that stands earlier, in a loop's next trip."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Statement:
    text: str
    operands: Sequence[Scalar] = ()
    cost: Cost = FREE
    defines: Scalar | None = None
    reads: Buffer | None = None
    writes: Buffer | None = None


@dataclass(eq=False)
class Block:
    kind: Literal["kernel", "loop", "branch", "sweep"]
    """A sweep is a loop over the elements of one operation, within which no thread need wait."""
    header: str = ""
    operands: Sequence[Scalar] = ()
    trips: float | None = 1
    """None if only a run would tell."""
    body: list["Statement | Block"] = field(default_factory=list)

    def statements(self) -> Iterator[Statement]:
        for part in self.body:
            yield from part.statements() if isinstance(part, Block) else [part]


class Code:
    """A kernel's statements so far, and the blocks that are open."""

    def __init__(self) -> None:
        self.kernel = Block("kernel")
        self._open = [self.kernel]
        self._computed: list[dict[str, Scalar]] = [{}]
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._open) - 1

    def name(self, stem: str) -> str:
        if (number := next(self._numbers)) > MOST_STATEMENTS:
            raise DeclinedError("its step is too long to compile quickly")
        return f"{stem}{number}"

    def add(self, statement: Statement) -> None:
        self._open[-1].body.append(statement)

    def find(self, text: str, dtype: np.dtype) -> Scalar | None:
        key = f"{dtype.char} {text}"
        return next((computed[key] for computed in self._computed if key in computed), None)

    def let(
        self,
        dtype: np.dtype,
        text: str,
        *operands: Scalar,
        cost: Cost = SIMPLE,
        stays: bool = False,
        reads: Buffer | None = None,
    ) -> Scalar:
        """The value of a C expression. One that `stays` is computed here, and not further out."""
        if found := self.find(text, dtype):
            return found
        depth = self.depth if stays else max((x.depth for x in operands), default=0)
        if dtype != INDEX:  # Work for a branch that may not be taken stays in that branch.
            depth = max([depth, *(i for i, b in enumerate(self._open) if b.kind == "branch")])
        scalar = Scalar(self.name("v"), dtype, depth)
        line = f"const {C_TYPE[dtype]} {scalar} = {text};"
        # A block joins the one around it only when it is closed, so this goes in front of it.
        self._open[depth].body.append(Statement(line, operands, cost, scalar, reads))
        self._computed[depth][f"{dtype.char} {text}"] = scalar
        return scalar

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self._open.append(block)
        self._computed.append({})
        yield
        self._computed.pop()
        self._open.pop()
        self._open[-1].body.append(block)


class Variable:
    """A C variable, for a value that outlives a trip of a loop, or a branch."""

    def __init__(self, code: Code, dtype: np.dtype) -> None:
        self.code, self.dtype, self.name = code, dtype, code.name("c")
        code.add(Statement(f"{C_TYPE[dtype]} {self.name};"))

    def get(self) -> Scalar:
        """A copy, so that carries which change places in a step do not overwrite each other."""
        return self.code.let(self.dtype, self.name, cost=FREE, stays=True)

    def set(self, value: Scalar) -> None:
        self.code.add(Statement(f"{self.name} = {value};", [value]))


def literal(value: np.ndarray | np.generic | float, dtype: np.dtype) -> Scalar:
    """Exactly this value. An integer wraps around, as XLA's do."""
    kind = C_TYPE[dtype]
    if dtype == BOOL:
        return Scalar("true" if value else "false", dtype, known=bool(value))
    if dtype.kind in "iu":
        bits = int(value) % 2 ** (8 * dtype.itemsize)
        known = int(np.array(bits, f"u{dtype.itemsize}").view(dtype))
        is_plain = dtype == INDEX and known >= 0
        return Scalar(str(known) if is_plain else f"(({kind}){bits}ull)", dtype, known=known)
    number = np.asarray(value, dtype)
    if dtype.kind == "c":
        real, imaginary = (literal(part, part.dtype) for part in (number.real, number.imag))
        return Scalar(f"({kind}{{{real}, {imaginary}}})", dtype)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    as_bits = literal(number.view(unsigned), unsigned).text
    if dtype.itemsize == 2:
        return Scalar(as_bits, dtype)
    if not np.isfinite(number):
        return Scalar(f"bits_as<{kind}>({as_bits})", dtype)
    return Scalar(f"({float(number)!r}{'f' if dtype.itemsize == 4 else ''})", dtype)
