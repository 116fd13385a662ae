"""Running the kernels that a card would get from `fuse` on the CPU.

The same source goes through the C++ compiler, with its sanitizers. It runs twice, with the threads
and the blocks in opposite orders, and both runs must give the same bits.
"""

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from loopcost._jax import avals, marks
from loopcost.fusing.kernel import launch, outcomes, planning
from loopcost.fusing.kernel.source import NAME, Kernel

COMPILER = ["g++", "-std=c++17", "-w", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMPILER += ["-fsanitize=float-cast-overflow", "--param=asan-stack=0"]
UNWRITTEN = 0xFF
IN_PLACE_OF_CUDA = """
#include <math.h>
#include <string.h>
#define __device__
#define __global__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
struct Place { int x; };
extern Place threadIdx, blockIdx;
void __syncthreads();
void __syncwarp();
unsigned __shfl_sync(unsigned, unsigned, int);
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float from_float16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short to_float16(float x) { return __builtin_bit_cast(short, _Float16(x)); }
inline void prefetch(const void* p) { *(const volatile char*)p; }
struct Pointer { void* p; template <class T> operator T*() { return (T*)p; } };
"""
FOLDER = tempfile.TemporaryDirectory()


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env={
        "PATH": "/usr/bin:/bin", "ASAN_OPTIONS": "detect_leaks=0"})  # fmt: skip
    assert done.returncode == 0, done.stderr[:3000]


@functools.cache
def scheduler():
    built = Path(FOLDER.name, "emulator.o")
    run("g++", "-O1", "-c", Path(__file__).with_suffix(".cpp"), "-o", built)
    return built


@functools.cache
def executable(source, buffers):
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    arguments = ", ".join(f"Pointer{{buffers[{n}]}}" for n in range(buffers))
    entry = f"void run_the_kernel(void** buffers) {{ {NAME}({arguments}); }}"
    (folder / "kernel.cpp").write_text(IN_PLACE_OF_CUDA + source + entry)
    run(*COMPILER, folder / "kernel.cpp", scheduler(), "-o", folder / "kernel")
    return folder / "kernel"


def call_on_the_cpu(kernel, operands, results):
    program = executable(kernel.source, len(operands) + len(results))

    def in_one_order(backwards, arrays):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(n)) for n in range(len(arrays) + len(results))]
            contents = [np.asarray(array).tobytes() for array in arrays]
            contents += [bytes([UNWRITTEN]) * (like.size * like.dtype.itemsize) for like in results]
            for file, content in zip(files, contents, strict=True):
                file.write_bytes(content)
            run(program, str(kernel.blocks), str(kernel.threads_in_a_block), backwards, *files)
            found = [file.read_bytes() for file in files]
        assert found[: len(arrays)] == contents[: len(arrays)], "the kernel wrote to an operand"
        return found[len(arrays) :]

    def on_the_host(*arrays):
        forwards, backwards = in_one_order("0", arrays), in_one_order("1", arrays)
        assert forwards[:-1] == backwards[:-1], "the order of the threads matters"
        return [np.frombuffer(found, np.uint8) for found in forwards]

    # Bytes cross to the host, since a callback's thread may not have 64-bit types turned on.
    def as_bytes(array):
        array = jax.numpy.asarray(array)
        return (array.astype("uint8") if array.dtype == bool else array).ravel().view("uint8")

    def from_bytes(found, like):
        if like.dtype.kind == "c":
            parts = found.view(np.zeros((), like.dtype).real.dtype)
            return jax.lax.complex(parts[::2], parts[1::2]).reshape(like.shape)
        return (found != 0 if like.dtype == bool else found.view(like.dtype)).reshape(like.shape)

    sizes = [jax.ShapeDtypeStruct((like.size * like.dtype.itemsize,), "uint8") for like in results]
    found = jax.pure_callback(on_the_host, sizes, *map(as_bytes, operands))
    return list(map(from_bytes, found, results))


@contextlib.contextmanager
def lowering_for_a_card(threads=None):
    """Lower each mark of `fuse` as for a GPU, and give what became of each loop.

    With `threads`, each instance gets so many, whether or not that gains.
    """
    for_its_own_platform = marks._lowered

    def for_a_gpu(target, *args, **params):
        return for_its_own_platform(target._replace(platform="cuda"), *args, **params)

    with contextlib.ExitStack() as stack:
        stack.enter_context(avals.for_a_card(True))
        stack.enter_context(mock.patch.object(marks, "_lowered", for_a_gpu))
        stack.enter_context(mock.patch.object(launch, "call", call_on_the_cpu))
        stack.enter_context(mock.patch.object(launch, "why_it_cannot", lambda: None))
        if threads:
            stack.enter_context(with_threads(threads))
        yield stack.enter_context(outcomes.recording())


def with_threads(threads):
    def forced(loop, _):
        return planning.kernel_for(loop, planning.instances_of(loop), threads)

    return mock.patch.object(planning, "best_kernel", forced)


def emulated(function, threads=None):
    """`function`, with its kernels run on the CPU. Each call fails if there is none.

    After a call, its attributes `kernels` and `declined` say what became of the loops.
    """

    def wrapped(*args):
        with lowering_for_a_card(threads) as recorded:
            compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
            results = [outcome.result for outcome in recorded]
            wrapped.kernels = [result for result in results if isinstance(result, Kernel)]
            wrapped.declined = [result for result in results if not isinstance(result, Kernel)]
            assert wrapped.kernels, f"no loop became a kernel: {wrapped.declined}"
            return jax.block_until_ready(compiled(*args))

    return wrapped
