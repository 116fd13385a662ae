"""A function traced, compiled and called, with the time of each taken apart.

A change here or in `bench.py` that would change a time needs a new `store.HARNESS`.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import core

from loopcost._jax import jaxprs
from loopcost.measure import digest

SAMPLE_S = 0.004
"""How long one sample takes. Short ones keep a variant close to its baseline, so that drift
cancels."""


@dataclass(frozen=True)
class Program:
    """A function compiled for its arguments. No call changes them, so all calls do equal work."""

    executable: Callable[..., object]
    args: tuple[object, ...]
    trace_s: float
    compile_s: float
    temp_bytes: int
    output_bytes: int
    digest: str
    donated: tuple[int, ...] = ()
    """The places of the arguments that a call consumes."""
    refs: tuple[jax.Ref, ...] = ()
    """The refs that the function closes over."""
    jaxpr: core.ClosedJaxpr | None = None

    def call(self) -> tuple[object, float]:
        """The output, and the seconds that it took. Copying and restoring are not timed."""
        args = [jnp.copy(arg) if i in self.donated else arg for i, arg in enumerate(self.args)]  # type: ignore[arg-type]
        before = [ref[...] for ref in self.refs]
        jax.block_until_ready((args, before))
        try:
            start = time.perf_counter()
            output = jax.block_until_ready(self.executable(*args))
            return output, time.perf_counter() - start
        finally:
            for ref, value in zip(self.refs, before, strict=True):
                ref[...] = value

    def sample(self, calls: int) -> float:
        """Seconds per call. Each call is waited for, so that no two overlap."""
        if calls > 1:  # After another program's turn the caches are cold, which a short call feels.
            self.call()
        if self.donated or self.refs:
            return sum(self.call()[1] for _ in range(calls)) / calls
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(self.executable(*self.args))
        return (time.perf_counter() - start) / calls

    def calibrate(self, call_s: float) -> int:
        """How many calls make one sample, given a rough time for one call."""
        if call_s >= 4 * SAMPLE_S:
            return 1
        # One call of 16 µs that donates 64 MB fills a sample, for it first needs a copy of them.
        with_copies_s = math.inf
        for _ in range(4):
            start = time.perf_counter()
            call_s = self.call()[1]
            whole_s = time.perf_counter() - start
            with_copies_s = min(with_copies_s, whole_s if self.donated or self.refs else call_s)
        return math.ceil(SAMPLE_S / with_copies_s)


@dataclass(frozen=True)
class Lowered:
    """A function that is traced, and ready to compile."""

    module: jax.stages.Lowered
    jaxpr: core.ClosedJaxpr
    trace_s: float
    donated: tuple[int, ...]

    @cached_property
    def digest(self) -> str:
        return digest.of_jaxpr(self.jaxpr)

    def compile(self) -> Program:
        """Compile it, into a program that has yet to be given its arguments."""
        with _without_the_persistent_cache():
            start = time.perf_counter()
            executable = self.module.compile()
            compile_s = time.perf_counter() - start
        memory = executable.memory_analysis()
        assert memory is not None
        return Program(
            executable,
            (),
            self.trace_s,
            compile_s,
            memory.temp_size_in_bytes,
            memory.output_size_in_bytes,
            self.digest,
            self.donated,
            tuple(const for const in self.jaxpr.consts if isinstance(const, jax.Ref)),
            self.jaxpr,
        )


def memory_of(executable: jax.stages.Compiled) -> tuple[int, int]:
    """A program's temporary bytes on one device, and those with its arguments and results added."""
    memory = executable.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.temp_size_in_bytes, memory.temp_size_in_bytes + held


@contextmanager
def _without_the_persistent_cache() -> Iterator[None]:
    """Turn off JAX's cache on disk, since a program that is read from it seems to compile in no
    time."""
    if not (jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir):
        yield
        return
    # JAX looks at the flag only once, until the cache is reset. That deletes nothing.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()


def trace(
    function: Callable[..., object],
    args: Sequence[object],
    donate: Collection[int] = (),
    **options: object,
) -> tuple[jax.stages.Traced, tuple[int, ...]]:
    """`function` under `jax.jit`, and the places of the arguments that it donates.

    JAX honours donation only in the outermost `jit`, so that of a jitted `function` is repeated
    there. The places are those of leaves, so a function that donates takes flat arguments.
    """

    def call(*args: object) -> object:  # JAX caches by function, and this one is new to it.
        return function(*args)

    traced = jax.jit(call, **options).trace(*args)  # type: ignore[call-overload]
    donated = tuple(sorted({*donate, *jaxprs.donated_inputs(jaxprs.opened(traced.jaxpr)[0])}))
    if donated:
        traced = jax.jit(call, donate_argnums=donated, **options).trace(*args)  # type: ignore[call-overload]
    return traced, donated


def lower(
    function: Callable[..., object], args: Sequence[object], donate: Collection[int] = ()
) -> Lowered:
    start = time.perf_counter()
    traced, donated = trace(function, args, donate)
    module = traced.lower()
    return Lowered(module, traced.jaxpr, time.perf_counter() - start, donated)


def build(function: Callable[..., object], args: Sequence[object]) -> Program:
    return replace(lower(function, args).compile(), args=tuple(args))
