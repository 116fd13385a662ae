"""A kernel as CUDA C, with the threads and the memory that it is launched with."""

import math
import textwrap
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from loopcost.fusing.kernel import barriers
from loopcost.fusing.kernel.emitting import Emitter
from loopcost.fusing.kernel.instances import Instances
from loopcost.fusing.kernel.operands import Parameter
from loopcost.fusing.kernel.program import Loop
from loopcost.fusing.kernel.statements import C_TYPE, Block, Buffer
from loopcost.fusing.kernel.team import WARP
from loopcost.fusing.kernel.timing import Timing, efforts_of

NAME = "loopcost_loop"
MOST_SHARED_BYTES = 48 << 10
"""What every card gives a block. Buffers beyond that lie in the card's own memory."""
ALIGNMENT = 16
MOST_BLOCKS_OF_ONE_WARP, LONE_THREADS_IN_A_BLOCK = 512, 4 * WARP
"""Few instances go in small blocks, and so spread over more multiprocessors."""


class Kernel(NamedTuple):
    """It takes the loop's operands, the tables, the loop's results and the scratch memory.

    Arrays with no elements are left out.
    """

    source: str
    tables: list[np.ndarray]
    scratch_bytes: int
    blocks: int
    threads_in_a_block: int
    instances: int
    threads_for_an_instance: int
    timing: Timing


def kernel_for(loop: Loop, instances: Instances, threads: int) -> Kernel:
    """The kernel in which each instance has this many threads."""
    emitter = Emitter(loop, instances, threads)
    emitter.scan()
    body = emitter.code.kernel
    barriers.prune(body, set())
    if threads > 1:
        barriers.add_barriers(body, threads)
        block, blocks, number = threads, instances.total, "blockIdx.x"
    else:
        are_few = instances.total <= MOST_BLOCKS_OF_ONE_WARP * WARP
        block = min(WARP if are_few else LONE_THREADS_IN_A_BLOCK, instances.total)
        blocks, number = math.ceil(instances.total / block), f"blockIdx.x * {block} + threadIdx.x"
    shared, spilled = _placed(body, MOST_SHARED_BYTES if threads > 1 else 0)
    *offsets, scratch_bytes = np.cumsum([0, *map(_room_for, spilled)]).tolist()

    def with_elements(parameters: list[Parameter], sizes: Iterator[int]) -> list[Parameter]:
        return [parameter for parameter, size in zip(parameters, sizes, strict=True) if size]

    tables = emitter.operands.tables
    parameters = [
        *with_elements(emitter.inputs, (var.size for var in loop.step.arguments)),
        *(parameter for parameter, _ in tables),
        *with_elements(emitter.outputs, (var.size for var in loop.step.results)),
    ]
    declared = ", ".join([*map(_declared, parameters), "char* scratch"])
    lines = [
        f"const int instance = {number};",
        f"if (instance >= {instances.total}) return;",
        f"scratch += instance * {scratch_bytes}ll;",
        *(f"{p.name} = aligned({p.name});" for p in parameters),
        *(f"alignas({ALIGNMENT}) __shared__ {C_TYPE[b.dtype]} {b.name}[{b.size}];" for b in shared),
        *(
            f"{C_TYPE[b.dtype]}* const {b.name} = ({C_TYPE[b.dtype]}*)(scratch + {offset});"
            for b, offset in zip(spilled, offsets, strict=True)
        ),
        *_lines(body),
    ]
    source = "\n".join([
        files(__package__).joinpath("header.cuh").read_text(),
        f'extern "C" __global__ void __launch_bounds__({block}, 1) {NAME}({declared}) {{',
        textwrap.indent("\n".join(lines), "  "),
        "}\n",
    ])  # fmt: skip
    lanes = min(instances.total, WARP) if threads == 1 else 1
    timing = Timing(blocks, math.ceil(block / WARP), efforts_of(body, set(spilled), lanes))
    arrays, all_scratch = [elements for _, elements in tables], scratch_bytes * instances.total
    return Kernel(source, arrays, all_scratch, blocks, block, instances.total, threads, timing)


def _placed(body: Block, room: int) -> tuple[list[Buffer], list[Buffer]]:
    """The buffers for shared memory, smallest first, and those for which it has no room."""
    buffers = dict.fromkeys(s.writes for s in body.statements() if s.writes)
    shared: list[Buffer] = []
    spilled: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.bytes):
        room -= _room_for(buffer)
        (shared if room >= 0 else spilled).append(buffer)
    return shared, spilled


def _room_for(buffer: Buffer) -> int:
    return ALIGNMENT * math.ceil(buffer.bytes / ALIGNMENT)


def _declared(parameter: Parameter) -> str:
    constness = "" if parameter.is_a_result else "const "
    return f"{constness}{C_TYPE[parameter.dtype]}* __restrict__ {parameter.name}"


def _lines(block: Block) -> Iterator[str]:
    for part in block.body:
        if isinstance(part, Block):
            yield f"{part.header} {{"
            yield textwrap.indent("\n".join(_lines(part)), "  ")
            yield "}"
        elif part.text:
            yield part.text
