"""Build a program, then time it against others in shuffled, interleaved rounds.

A change here or in `bench.py` that would change a time needs a new `store.HARNESS`.
"""

import gc
import math
import random
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax

from loopcost.measure import digest

Name = TypeVar("Name", bound=Hashable)

SAMPLE_S = 0.004
"""Short samples keep a variant close in time to its baseline, so that drift cancels."""


@dataclass(frozen=True)
class Program:
    """A function compiled for its arguments."""

    executable: Any
    args: tuple[Any, ...]
    trace_s: float
    compile_s: float
    temp_bytes: int
    output_bytes: int
    digest: str

    def call(self) -> tuple[Any, float]:
        start = time.perf_counter()
        output = jax.block_until_ready(self.executable(*self.args))
        return output, time.perf_counter() - start

    def sample(self, calls: int) -> float:
        """Seconds per call. Each call is waited for, so that no two overlap."""
        if calls > 1:  # After another program's turn the caches are cold, which a short call feels.
            self.call()
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(self.executable(*self.args))
        return (time.perf_counter() - start) / calls

    def calibrate(self, call_s: float) -> int:
        """The calls that fill one sample, given a rough time for one."""
        if call_s < 4 * SAMPLE_S:
            call_s = min(self.call()[1] for _ in range(4))
        return math.ceil(SAMPLE_S / call_s)


@dataclass(frozen=True)
class Lowered:
    """A function that is traced, and ready to compile."""

    module: jax.stages.Lowered
    trace_s: float
    digest: str

    def compile(self) -> Program:
        """A program that has yet to be given its arguments."""
        start = time.perf_counter()
        executable: Any = self.module.compile()
        compile_s = time.perf_counter() - start
        memory = executable.memory_analysis()
        sizes = memory.temp_size_in_bytes, memory.output_size_in_bytes
        return Program(executable, (), self.trace_s, compile_s, *sizes, self.digest)


def lower(function: Callable[..., Any], args: tuple[Any, ...]) -> Lowered:
    start = time.perf_counter()
    # JAX caches by function, so a new one is needed for the times to be those of a first build.
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    module = traced.lower()
    return Lowered(module, time.perf_counter() - start, digest.of_jaxpr(traced.jaxpr))


def build(function: Callable[..., Any], args: tuple[Any, ...]) -> Program:
    return replace(lower(function, args).compile(), args=args)


@dataclass(frozen=True)
class Effort:
    """How long to sample: `seconds` for each variant, within a range of rounds."""

    seconds: float
    min_rounds: int
    max_rounds: int

    def rounds(self, mean_sample_s: float) -> int:
        return min(max(round(self.seconds / mean_sample_s), self.min_rounds), self.max_rounds)


def interleave(
    samplers: Mapping[Name, Callable[[], float]], rounds: int, rng: random.Random
) -> dict[Name, list[float]]:
    """One sample of each in every round, in a new order each time."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in rng.sample(list(samplers), len(samplers)):
                samples[name].append(samplers[name]())
    finally:
        if collecting:
            gc.enable()
    return samples
