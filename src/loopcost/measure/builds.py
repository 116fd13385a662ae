"""Compiling several programs at once, in threads. XLA lets go of Python's lock while it works."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from loopcost.measure import machine
from loopcost.measure.timing import Program, lower

Key = tuple[str, str]
"""A point, and the label of one of its variants."""

HOST_BYTES_A_BUILD = 3 << 30
"""An allowance for the largest build, which is the transformer's training step."""


def builders() -> int:
    """How many builds the host has the cores and the memory for."""
    free = machine.host_free_bytes()
    by_memory = machine.cores() if free is None else free // HOST_BYTES_A_BUILD
    return max(min(machine.cores(), by_memory), 1)


class Builds:
    """Programs by key. None holds on to its arguments, so they take none of a device's memory."""

    def __init__(self) -> None:
        self.width = builders()
        self.pool = ThreadPoolExecutor(self.width)
        self.started: dict[Key, Future[Program]] = {}

    def start(self, key: Key, function: Callable[..., object], args: tuple[object, ...]) -> None:
        """Trace here, since threads would only take turns at it, and compile in the pool."""
        if key in self.started:
            return
        try:
            self.started[key] = self.pool.submit(lower(function, args).compile)
        except Exception as error:
            self.started[key] = Future()
            self.started[key].set_exception(error)

    def finish(self, on_progress: Callable[[], None]) -> None:
        """Return once nothing is building."""
        for _ in as_completed([build for build in self.started.values() if not build.done()]):
            on_progress()

    def take(self, key: Key) -> Program:
        """The program, or the error that building it raised."""
        return self.started.pop(key).result()
