"""Which loops XLA compiles into one kernel on a CPU, and what keeps the others out.

Its `SmallWhileLoopHoistingPass` wraps such a loop in a call that is marked `xla_cpu_small_call`.
Any other loop is driven by the runtime, which starts each of a step's operations by itself.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from loopcost._jax import versions
from loopcost._jax.one_kernel import ATTRIBUTE as ONE_KERNEL
from loopcost.codegen.hlo import COLLECTIVES, Computation, Module, Operation, numbers

PRODUCT = "a matrix product"
_ROUNDS_OF_THE_GENERATOR = "threefry"
"""On a CPU each random draw is a loop of five rounds, which is nothing for a user to change."""
_NEEDS_THE_RUNTIME = {
    "sort": "a sort",
    "scatter": "a scatter",
    "fft": "an FFT",
    "convolution": "a convolution",
    "infeed": "an infeed",
    "outfeed": "an outfeed",
    "partition-id": "a device's index",
    "replica-id": "a device's index",
} | dict.fromkeys(COLLECTIVES, "a collective")
_CUSTOM_CALLS = {
    "potrf": "a Cholesky factorisation",
    "getrf": "an LU factorisation",
    "trsm": "a triangular solve",
    "gtsv": "a tridiagonal solve",
    "geqrf": "a QR factorisation",
    "gqr": "a QR factorisation",
    "gesdd": "an SVD",
    "evd": "an eigendecomposition",
    "callback": "a call of Python",
    "TopK": "a top_k",
}
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "c64": "complex64", "c128": "complex64"}
"""The element types that XLA multiplies otherwise than float32, and a JAX type like each."""


class Obstacle(NamedTuple):
    what: str
    line: str

    def __str__(self) -> str:
        return f"{self.what} at {self.line}" if self.line else self.what


class Loop(NamedTuple):
    name: str
    depth: int
    trips: int | None
    one_kernel: bool
    obstacles: tuple[Obstacle, ...]
    """What keeps it out of one kernel. If nothing does and it is still out, its step is too
    large."""
    scopes: str


def loops(module: Module) -> list[Loop]:
    """A module's loops, outermost first.

    Those inside one kernel are part of it, and are not listed.
    """
    names: Counter[str] = Counter()

    def walk(computation: str, depth: int, one_kernel: bool) -> Iterator[Loop]:
        for op in module.computations[computation].values():
            if op.opcode == "while" and _ROUNDS_OF_THE_GENERATOR in op.find(r'op_name="(.*?)"'):
                continue
            if op.opcode == "while":
                names[label := module.label(op)] += 1
                name = label if names[label] == 1 else f"{label} #{names[label]}"
                found = () if one_kernel else tuple(dict.fromkeys(_obstacles(module, op)))
                scopes = op.find(r'op_name="(.*?)"')
                yield Loop(name, depth, op.known_trips, one_kernel, found, scopes)
                if one_kernel:
                    continue
            for inner in op.inside:
                is_marked = one_kernel or ONE_KERNEL in op.attributes
                yield from walk(inner, depth + (op.opcode == "while"), is_marked)

    return list(walk(module.entry, 0, False))


def _obstacles(module: Module, outer: Operation) -> Iterator[Obstacle]:
    for computation in (module.computations[name] for name in outer.inside):
        for op in computation.values():
            if what := _obstacle(module, op, computation):
                yield Obstacle(what, module.line(op))
            else:
                yield from _obstacles(module, op)


def _obstacle(module: Module, op: Operation, around: Computation) -> str | None:
    if op.opcode == "custom-call":
        known = (words for part, words in _CUSTOM_CALLS.items() if part in op.target)
        return next(known, f"a call of {op.target}")
    if "kind=kCustom" in op.attributes:  # XLA has handed it to a library, such as YNNPACK.
        opcodes = {inner.opcode for inner in module.computations[op.called[0]].values()}
        return PRODUCT if "dot" in opcodes else "a large reduction or convolution"
    # An older XLA keeps any other product in a kernel, and would refuse the trial for its size.
    if op.opcode == "dot" and versions.LOOPS_BECOME_ONE_KERNEL:
        return None if _stays_in_a_kernel(*_product(op, around)) else PRODUCT
    is_kept = op.opcode == "scatter" and versions.LOOPS_BECOME_ONE_KERNEL
    return None if is_kept else _NEEDS_THE_RUNTIME.get(op.opcode)


def _product(op: Operation, around: Computation) -> tuple[str, tuple[int, int, int]]:
    """A product's type, and its rows, the size that is summed, and its columns."""
    kind, left = around[op.operands[0]].arrays[0]
    batch, summed = (
        math.prod(left[axis] for axis in numbers(op.find(rf"lhs_{name}_dims=\{{(.*?)\}}")))
        for name in ("batch", "contracting")
    )
    rows = math.prod(left) // (batch * summed)
    return _DTYPES.get(kind, "float32"), (rows, summed, op.elements // (batch * rows))


@cache
def _stays_in_a_kernel(dtype: str, sizes: tuple[int, int, int]) -> bool:
    """Whether XLA keeps such a product in a loop's kernel.

    That differs between versions, so it is tried.
    """
    rows, summed, columns = sizes

    def loop(left: jax.Array, right: jax.Array, trips: jax.Array) -> jax.Array:
        out = jnp.zeros((rows, columns), dtype)
        return lax.fori_loop(0, trips, lambda _, out: (left + out[:, :1]) @ right, out)

    types = ((rows, summed), dtype), ((summed, columns), dtype), ((), "int32")
    shapes = [jax.ShapeDtypeStruct(*each) for each in types]
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.default_device("cpu"), jax.sharding.use_abstract_mesh(no_mesh):
        return ONE_KERNEL in (jax.jit(loop).lower(*shapes).compile().as_text() or "")
