"""A child process that answers requests, and whose crash or hang the parent survives.

The parent starts no device, and ends one child before it starts the next, so that a GPU's memory
has one owner.
"""

import os
import pickle
import queue
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Generic, NoReturn, TypeVar

from loopcost.measure.privacy import without_paths

Message = TypeVar("Message")
Request = TypeVar("Request")
Reply = TypeVar("Reply")

_XLA_FATAL = re.compile(r"F\d{4}")
_MESSAGES_FOLLOW = b"loopcost's messages follow\n"
"""The line that a child prints before its first message. A Python may be a script that prints
first."""
LAST_WORDS_S = 5
"""How long to wait for a dead child's output, which a process that it started may hold open."""


class CrashError(Exception):
    """The child ended without an answer."""


def _pump(pipe: IO[bytes], put: Callable[[Message], None], at_end: Callable[[], None]) -> None:
    def run() -> None:
        try:
            with pipe, suppress(EOFError, pickle.UnpicklingError):  # Cut short by a crash.
                while (line := pipe.readline()) and not line.endswith(_MESSAGES_FOLLOW):
                    pass
                while True:
                    put(pickle.load(pipe))
        finally:
            at_end()

    threading.Thread(target=run, daemon=True).start()


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


# The child runs this very package, installed or not, and borrows none of the packages beside it.
_LAUNCH = """
import importlib.util, os, sys
replies = os.dup(1)
os.dup2(2, 1)
spec = importlib.util.spec_from_file_location("loopcost", {package!r})
sys.modules["loopcost"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loopcost"])
import loopcost.measure.autotuning
loopcost.measure.autotuning.keep_results()
{first}
import {module} as worker
worker.main(replies)
"""


class Child(Generic[Request, Reply]):
    def __init__(
        self,
        module: str,
        env: Mapping[str, str],
        log: Path | None,
        first: str,
        python: str = sys.executable,
    ) -> None:
        """The child runs the statement `first`, and then the module's `main`."""
        package = str(Path(__file__).parents[2] / "__init__.py")
        self.process = subprocess.Popen(
            [python, "-P", "-c", _LAUNCH.format(package=package, first=first, module=module)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert self.process.stdin and self.process.stdout
        self._requests = self.process.stdin
        self._requests.write(_MESSAGES_FOLLOW)
        self._inbox: queue.Queue[Reply | None] = queue.Queue()
        self._last_lines: deque[str] = deque(maxlen=1000)
        self._logging = threading.Thread(target=self._copy_output, args=(log,), daemon=True)
        self._logging.start()
        _pump(self.process.stdout, self._inbox.put, lambda: self._inbox.put(None))

    def _copy_output(self, log: Path | None) -> None:
        """Copy the child's output to the log, which lies in the run's folder and so must name no
        path."""
        assert self.process.stderr
        with self.process.stderr, Path(log or os.devnull).open("a", 1, "utf-8") as file:
            for line in self.process.stderr:
                self._last_lines.append(text := without_paths(line.decode(errors="replace")))
                file.write(text)

    def send(self, request: Request) -> None:
        with suppress(BrokenPipeError):  # `receive` reports the crash.
            _send(request, self._requests)

    def receive(self, timeout_s: float) -> Reply | None:
        """The child's next reply, or None if nothing came in time."""
        try:
            reply = self._inbox.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return None
        if reply is None:
            try:
                status = self.process.wait(LAST_WORDS_S)
            except subprocess.TimeoutExpired:  # A script around Python may have redirected it.
                raise CrashError("its standard output was closed, or sent elsewhere") from None
            raise CrashError(f"exit status {status}: {self._cause_of_death()[:300]}")
        return reply

    def _cause_of_death(self) -> str:
        self._logging.join(LAST_WORDS_S)
        lines = [line.strip() for line in list(self._last_lines) if line.strip("- \n")]
        if fatal := [line for line in lines if _XLA_FATAL.match(line)]:
            return fatal[-1].partition("] ")[2] or fatal[-1]
        # JAX follows an exception with a note on the frames that it has hidden.
        lines = [line for line in lines if not line.startswith("For simplicity")]
        return lines[-1] if lines else "no message"

    def cpu_seconds(self) -> float:
        """The CPU time that the child has used so far, with the programs that it starts, such as
        ptxas."""
        import psutil  # A worker of `compare` may have only JAX.

        total = 0.0
        with suppress(psutil.Error):
            child = psutil.Process(self.process.pid)
            for process in (child, *child.children(recursive=True)):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._logging.join(LAST_WORDS_S)
        with suppress(OSError):
            self._requests.close()


def serve(handle: Callable[[Request, Callable[[Reply], None]], None], descriptor: int) -> NoReturn:
    """The child's side: call `handle(request, reply)` for each request, and die with the parent.

    Replies go to `descriptor`, and what compilers print goes to the log.
    """
    replies = os.fdopen(descriptor, "wb")
    replies.write(_MESSAGES_FOLLOW)
    inbox: queue.Queue[Request] = queue.Queue()
    _pump(os.fdopen(os.dup(0), "rb"), inbox.put, lambda: os._exit(0))
    while True:
        handle(inbox.get(), lambda reply: _send(reply, replies))
