"""Compiling several programs at once, in threads. XLA lets go of Python's lock while it works."""

import hashlib
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from functools import cache
from typing import TypeVar

import jax

from loopcost.measure import machine
from loopcost.measure.program import Lowered, Program

T = TypeVar("T")

HOST_BYTES_A_BUILD = 3 << 30
"""An allowance for the largest build, which is the transformer's training step."""
PROGRAMS_KEPT = 64
"""How many compiled programs are kept. It is more than the points that are built together hold."""
_PRODUCT = re.compile(r"stablehlo\.(?:dot_general|convolution)\b.* : (.*)")
"""The types of a product's operands and result."""


def builders() -> int:
    """How many builds the host has the cores and the memory for."""
    return max(min(machine.cores(), machine.host_free_bytes() // HOST_BYTES_A_BUILD), 1)


class Builds:
    """A pool that compiles programs.

    None holds on to its arguments, so they take no device memory.
    """

    def __init__(self, room: Callable[[], int], autotunes: bool) -> None:
        """`room` says how many builds may run at once. It is asked whenever none is running."""
        self.room, self.width, self.autotunes = room, room(), autotunes
        self._pool = ThreadPoolExecutor(self.width)
        self._lock = threading.Lock()
        self._running: list[Future] = []
        self._programs: dict[bytes, Future[Program]] = {}
        self._first_to_tune: dict[str, Future[Program]] = {}

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._running.append(future := self._pool.submit(work))
        return future

    def start(self, lower: Callable[[], Lowered]) -> Future[Program]:
        """Trace here, since threads would only take turns at it, and compile in the pool."""
        try:
            lowered = lower()
        except Exception as error:
            failed: Future[Program] = Future()
            failed.set_exception(error)
            return failed
        return self.submit(self._claim(lowered))

    def compile(self, lowered: Lowered) -> Program:
        """Compile in this thread, unless the same program has been compiled already."""
        return self._claim(lowered)()

    def _claim(self, lowered: Lowered) -> Callable[[], Program]:
        """Take a place in line. What is returned waits only for those that claimed before it."""
        text = lowered.module.as_text()
        # Two jaxprs can be lowered to one module, and a program must name its own.
        key = hashlib.sha256((text + lowered.digest).encode()).digest()
        with self._lock:
            if key in self._programs:
                return self._programs[key].result
            program = self._programs[key] = Future()
            if len(self._programs) > PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            # XLA stores a product's best kernel only once it has tuned it. Eleven transformers
            # built at once would each tune the same products, and might choose different kernels.
            products = _PRODUCT.findall(text) if self.autotunes else []
            tuners = {self._first_to_tune.setdefault(p, program) for p in products} - {program}

        def compile_in_turn() -> Program:
            wait(tuners)
            try:
                program.set_result(lowered.compile())
            except Exception as error:
                program.set_exception(error)
            return program.result()

        return compile_in_turn

    def finish(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Return once nothing is building."""
        for _ in as_completed(self._running):
            on_progress()
        self._running = []
        if (width := self.room()) != self.width:
            self._pool.shutdown()
            self.width, self._pool = width, ThreadPoolExecutor(width)


@cache
def of_this_process() -> Builds:
    return Builds(builders, autotunes=jax.default_backend() == "gpu")
