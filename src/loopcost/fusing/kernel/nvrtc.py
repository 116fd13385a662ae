"""CUDA C to PTX, by NVIDIA's NVRTC. It needs no driver and no card."""

import functools
import re

OPTIONS = (
    b"--gpu-architecture=compute_75",  # The driver compiles this for Turing, and any later card.
    b"--std=c++17",
    # As XLA's own kernels divide, and take roots: to two units in the last place.
    b"--prec-div=false",
    b"--prec-sqrt=false",
    b"--minimal",
)
PTX_VERSION = "8.5"
"""A driver refuses a newer version than its own, and may be older than NVRTC."""


@functools.cache
def is_installed() -> bool:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return False
    return True


@functools.lru_cache(maxsize=64)
def to_ptx(source: str) -> str:
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"loop.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), list(OPTIONS))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a loop: {log.decode()}")
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return re.sub(r"\.version \S+", f".version {PTX_VERSION}", ptx.decode().rstrip("\0"))
