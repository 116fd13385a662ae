"""Launching a kernel from inside an XLA program.

The call is XLA's own, and no public interface. It is in XLA from JAX 0.10.2 to 0.12.2. So all that
depends on it is in this file, and a process with a card tries it once before any loop relies on it.
"""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from loopcost.fusing.kernel import nvrtc
from loopcost.fusing.kernel.instances import instances_of
from loopcost.fusing.kernel.program import Loop, Op, Region, Var
from loopcost.fusing.kernel.source import NAME, Kernel, kernel_for
from loopcost.fusing.kernel.timing import Timing

TARGET = "__gpu$xla.gpu.ptx"
_NOTE = "// loopcost timing "
"""It opens a line of the PTX, from which `explain` reads the kernel's `Timing`."""


@dataclass(frozen=True, eq=False)
class Launch:
    """It is no closure, so that the kernel's source is a part of the program's digest."""

    kernel: Kernel

    def __call__(
        self, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        scratch = jax.ShapeDtypeStruct((max(self.kernel.scratch_bytes, 1),), np.uint8)
        given = [operand for operand in operands if operand.size]
        wanted = [like for like in results if like.size]
        found = iter(call(self.kernel, [*given, *self.kernel.tables], [*wanted, scratch]))
        return [next(found) if like.size else jnp.zeros(like.shape, like.dtype) for like in results]


def call(
    kernel: Kernel,
    operands: Sequence[jax.Array | np.ndarray],
    results: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(TARGET, results)(
        *operands,
        name=NAME,
        kernel_type="ptx",
        kernel_data=f"{_NOTE}{json.dumps(kernel.timing)}\n{nvrtc.to_ptx(kernel.source)}",
        shared_mem_bytes=0,
        grid_x=kernel.blocks,
        grid_y=1,
        grid_z=1,
        block_x=kernel.threads_in_a_block,
        block_y=1,
        block_z=1,
    )


def timing_in(hlo: str) -> Timing | None:
    """The timing of the kernel that this text launches, if it is one of ours."""
    found = re.search(rf"{_NOTE}(\[[-+\d\s.,e\[\]]*\])", hlo)
    return Timing(*json.loads(found[1])) if found else None


@functools.cache
def why_it_cannot() -> str | None:
    """What keeps this process from launching any kernel. The user is told, once."""
    problem: str | None
    if not nvrtc.is_installed():
        problem = "NVRTC is not installed: pip install cuda-bindings nvidia-cuda-nvrtc"
    else:
        # This is asked while JAX traces and lowers, and a new thread is free of both.
        with ThreadPoolExecutor(1) as thread:
            problem = thread.submit(_failure_of_a_trial).result()
    if problem:
        warnings.warn(f"loopcost.fuse makes no loop one GPU kernel, since {problem}", stacklevel=2)
    return problem


def _failure_of_a_trial() -> str | None:
    """Double four numbers three times. With no card, the program is only being compiled."""
    try:
        card = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    start = np.arange(4, dtype=np.int32)
    old, new = Var(start.shape, start.dtype), Var(start.shape, start.dtype)
    loop = Loop(Region([old], [Op("add", [old, old], [new])], [new]), consts=0, carries=1, length=3)
    kernel = kernel_for(loop, instances_of(loop), threads=1)
    doubled = jax.jit(lambda x: Launch(kernel)([x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])[0])
    try:
        found = np.asarray(doubled(jax.device_put(start, card)))
    except (RuntimeError, ValueError) as error:
        return f"a trial kernel failed: {error}"
    return None if np.array_equal(found, 8 * start) else f"a trial kernel gave {found}"
