"""What XLA's GPU runtime will execute, read from its own dump, under whatever flags are set."""

import re
import tempfile
from pathlib import Path

import jax

_DUMPS = ("*thunk_sequence_after_thunk_passes*", "*thunk_sequence.txt")
"""The files that hold the sequence once graphs have been made, in newer and in older versions of
XLA."""
_OUTERMOST_LOOP = re.compile(r"^\d+: kWhile\b", re.MULTILINE)


def loops_outside_graphs(lowered: jax.stages.Lowered) -> int:
    """The outermost loops that the host drives. One that a CUDA graph holds is listed within it."""
    return len(_OUTERMOST_LOOP.findall(sequence(lowered)))


def sequence(lowered: jax.stages.Lowered) -> str:
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder})
        dumps = [dump for pattern in _DUMPS for dump in sorted(Path(folder).glob(pattern))]
        # The autotuner compiles modules of its own, and may dump them too.
        ours = [dump for dump in dumps if ".jit_" in dump.name]
        if not ours:
            raise NotImplementedError("this XLA dumps no sequence of thunks")
        return ours[0].read_text()
