"""XLA's CUDA compiler and NVIDIA's assembler, run for a card that need not be present."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend import core

from loopcost._jax import jaxprs, pallas_calls
from loopcost.codegen import meshes, refusals
from loopcost.codegen.cards import Card
from loopcost.codegen.sass import count as count_instructions
from loopcost.measure import idleness, machine, program

_ONE_AT_A_TIME = threading.Lock()
"""Loading the plugin changes the whole process."""
_MISSING = (
    "compiling for a GPU needs Linux and loopcost's codegen extra: in a checkout, run "
    "pip install '.[codegen]'"
)


class NoCompilerError(NotImplementedError):
    """The codegen extra is not installed."""


class _NamesAMeshError(Exception):
    """The function shards its values, though its arguments are not sharded."""


@dataclass(frozen=True)
class Kernel:
    """A Pallas kernel's machine code. Figures are for one thread."""

    name: str
    ptx: str = field(repr=False)
    sass: str = field(repr=False)
    registers: int
    spill_bytes: int
    steps: int | None
    """The trips of its longest loop, or 1. None if that depends on data."""
    program: tuple[int, ...] = ()
    """The program of the grid that is counted, which is the last. It is empty if all take the same
    trips."""

    @cached_property
    def instructions(self) -> dict[str, int] | None:
        """The instructions that one thread executes, by kind. None if that depends on data."""
        try:
            return count_instructions(self.sass, self.program)
        except ValueError:
            return None

    @property
    def instructions_per_thread(self) -> int | None:
        """The instructions that one thread executes in the whole kernel, which compares across
        unrolls."""
        return self.instructions["total"] if self.instructions else None

    @property
    def instructions_per_step(self) -> float | None:
        """The instructions in one trip of the longest loop, which grow with `unroll`."""
        return self.instructions["total"] / self.steps if self.instructions and self.steps else None


@dataclass(frozen=True)
class Compiled:
    hlo: str
    temp_bytes: int
    total_bytes: int
    trace_s: float
    compile_s: float
    kernels: list[Kernel]
    devices: int = 1


def _register_compiler(plugin: str) -> None:
    """Load a CUDA plugin that refused for want of libraries that compiling never uses."""
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")  # It checks for them only if it may be chosen.
    try:
        importlib.import_module(plugin).initialize()
    finally:
        jax.config.update("jax_platforms", platforms)


def _absent_cards(card: Card, count: int) -> list[jax.Device]:
    if (cuda := machine.cuda_plugin()) is None:
        raise NoCompilerError(_MISSING)
    jax.devices()  # The devices that are there start first, and so stay the only ones.
    describe = partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=card.target_config(),
        topology=f"1x1x{count}",
    )
    with _ONE_AT_A_TIME:
        try:
            topology = describe()
        except NotImplementedError:
            _register_compiler(f"jax_plugins.xla_cuda{cuda}")
            topology = describe()
    return list(topology.devices)


@contextmanager
def tracing_for(card: Card) -> Iterator[jax.NamedSharding]:
    """Trace for a card, whatever devices there are."""
    mesh = jax.sharding.Mesh(_absent_cards(card, 1), ("card",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield jax.NamedSharding(mesh, jax.P())


def compile_for(
    card: Card, function: Callable[..., Any], *args: Any, donate: Collection[int] = ()
) -> Compiled:
    """Compile `function` for arguments of the shapes of `args`, on as many cards as they lie on.

    Nothing is autotuned without a device, so a real card may give matrix products other kernels.
    """
    with refusals.of_cudnn():
        if (mesh := meshes.of_arguments(args)) is None:
            try:
                return _for_one_card(card, function, args, donate)
            except _NamesAMeshError as error:
                if (mesh := meshes.named_in(jax.make_jaxpr(function)(*args).jaxpr)) is None:
                    raise error.__cause__ or error from None
        return _for_a_mesh(card, function, args, donate, mesh)


def _for_a_mesh(
    card: Card,
    function: Callable[..., object],
    args: Sequence[object],
    donate: Collection[int],
    mesh: jax.sharding.AbstractMesh,
) -> Compiled:
    start, devices = time.perf_counter(), np.array(_absent_cards(card, mesh.size))
    portable, jaxpr = meshes.portable(function, args, mesh)
    idleness.require_a_result(jaxpr)
    cards = jax.sharding.Mesh(devices.reshape(mesh.axis_sizes), mesh.axis_names)
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(cards.abstract_mesh):
        donated = {*donate, *jaxprs.donated_inputs(jaxpr.jaxpr)}
        traced, _ = program.trace(portable, meshes.typed_on(cards, args), donated, keep_unused=True)
        lowered, middle = traced.lower(), time.perf_counter()
        executable = lowered.compile()
    times = middle - start, time.perf_counter() - middle
    return Compiled(
        executable.as_text() or "", *program.memory_of(executable), *times, [], mesh.size
    )


def _for_one_card(
    card: Card, function: Callable[..., object], args: Sequence[object], donate: Collection[int]
) -> Compiled:
    with tracing_for(card) as sharding:
        assert isinstance(sharding.mesh, jax.sharding.Mesh)
        shapes, start = meshes.typed_on(sharding.mesh, args), time.perf_counter()
        try:
            traced, _ = program.trace(
                function, shapes, donate, out_shardings=sharding, keep_unused=True
            )
        except (ValueError, RuntimeError) as error:
            if "mesh" not in str(error).lower():
                raise
            raise _NamesAMeshError from error
        jaxpr = jaxprs.opened(traced.jaxpr)[0]
        idleness.require_a_result(traced.jaxpr)
        eqns = list(jaxprs.equations(jaxprs.pruned(jaxpr).eqns))
        refusals.require_no_callback(eqns)
        if meshes.named_in(jaxpr, own=sharding.mesh.abstract_mesh):
            raise _NamesAMeshError
        calls = _compiled_kernels(eqns)
        if calls and card.capability < (8, 0):
            raise NotImplementedError(f"Pallas has no back end for the {card.name}")
        lowered, middle = traced.lower(), time.perf_counter()
        if calls:
            refusals.require_instructions(card, calls, lowered.as_text())
        # Among other kernels a dump does not say which is whose, so each is compiled by itself.
        listings = [_listing(card, eqn, sharding) for eqn in calls]
        compiling = time.perf_counter()
        executable: Any = lowered.compile()
        times = middle - start, time.perf_counter() - compiling
    idleness.require_work_at_run_time(traced.jaxpr, executable.as_text())
    kernels = [_kernel(call, listing) for call, listing in zip(calls, listings, strict=True)]
    return Compiled(executable.as_text(), *program.memory_of(executable), *times, kernels)


def _compiled_kernels(eqns: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    calls = list(filter(pallas_calls.is_kernel, eqns))
    if any(map(pallas_calls.is_interpreted, calls)):
        warnings.warn(
            "a Pallas kernel has interpret=True, so explain counts the interpreter's loop, which "
            "says nothing of the kernel; turn that off, as no GPU is needed here",
            stacklevel=4,
        )
    return [call for call in calls if not pallas_calls.is_interpreted(call)]


class _Listing(NamedTuple):
    ptx: str
    sass: str
    registers: int
    spill_bytes: int


_LISTINGS: dict[tuple[str, str], _Listing] = {}
"""Listings by architecture and jaxpr. Mosaic GPU compiles a kernel once in a process, and so dumps
it only once."""


def _kernel(call: core.JaxprEqn, listing: _Listing) -> Kernel:
    return Kernel(pallas_calls.name_of(call), *listing, *pallas_calls.trips_of(call))


def _listing(card: Card, call: core.JaxprEqn, sharding: jax.NamedSharding) -> _Listing:
    avals: list[Any] = [var.aval for var in call.invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding) for aval in avals]
    traced = jax.jit(lambda *args: jaxprs.bind(call, args), out_shardings=sharding).trace(*shapes)
    key = card.architecture, str(traced.jaxpr)
    if key not in _LISTINGS:
        with tempfile.TemporaryDirectory() as folder:
            lowered = traced.lower()
            with _mosaic_dump(folder) if "mosaic_gpu" in lowered.as_text() else nullcontext():
                lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": ".*"})
            _LISTINGS[key] = _assemble(Path(folder), card)
    return _LISTINGS[key]


@contextmanager
def _mosaic_dump(folder: str) -> Iterator[None]:
    """Have Mosaic GPU dump its PTX. It has a compiler of its own, which reads the environment."""
    settings = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1"}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def _assemble(folder: Path, card: Card) -> _Listing:
    # JAX 0.10 dumps an empty module beside the kernel.
    ptx = max(folder.glob("*.ptx"), key=lambda path: path.stat().st_size)
    cubin = folder / "kernel.cubin"
    log = _run(_tool("ptxas"), "-v", "-arch", card.architecture, ptx, "-o", cubin).stderr
    return _Listing(
        ptx=ptx.read_text(),
        sass=_run(_tool("nvdisasm"), "-c", cubin).stdout,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=max(map(int, re.findall(r"(\d+) bytes spill stores", log))),
    )


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr.strip()}")
    return done


def _tool(name: str) -> Path:
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else None
    found = [path for root in roots or [] for path in sorted(Path(root).glob(f"*/bin/{name}"))]
    if tool := (found[0] if found else shutil.which(name)):
        return Path(tool)
    raise NoCompilerError(f"{name} was not found; {_MISSING}")
