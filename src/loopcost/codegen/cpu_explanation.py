"""What `explain` found for a CPU, and how it is put into words."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING

import jax

from loopcost._jax import versions
from loopcost.codegen import cpu, meshes
from loopcost.codegen.hlo import Module
from loopcost.fusing import forecast
from loopcost.fusing.forecast import Forecast
from loopcost.measure import idleness, program
from loopcost.measure.units import format_bytes

if TYPE_CHECKING:
    import pandas as pd

MAKES_ONE_KERNEL, REMOVES_ALL, REMOVES_SOME = "makes it one kernel", "removes these", "removes some"
NO_HELP, NOT_NEEDED = "cannot help", "is not needed"
SPLITS_IT = "splits it into chunks"
TOO_LARGE = "the memory that a step touches"
LARGER_LIMIT = (
    "XLA_FLAGS=--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536 raises "
    "XLA's limit on that memory."
)


@dataclass(frozen=True, repr=False)
class CpuExplanation:
    """Which loops are one kernel, as compiled for this machine's CPU. No time is predicted."""

    hlo: str
    forecasts: Sequence[Forecast]
    """What `fuse` would do with each loop, by the number in that loop's scope."""
    temp_bytes: int
    total_bytes: int
    seconds: None = None

    @cached_property
    def parts(self) -> list[cpu.Loop]:
        return cpu.loops(Module(self.hlo))

    def _forecast(self, loop: cpu.Loop) -> Forecast | None:
        """What `fuse` would do with a loop.

        None if JAX or XLA made that loop by itself.
        """
        numbers = re.findall(rf"{forecast.SCOPE}(\d+)", loop.scopes)
        return self.forecasts[int(numbers[-1])] if numbers else None

    def _what_fuse_does(self, loop: cpu.Loop) -> str:
        found = self._forecast(loop)
        if loop.one_kernel:
            return SPLITS_IT if found and found.splits_it else NOT_NEEDED
        if found and found.makes_one_kernel:
            return MAKES_ONE_KERNEL
        products = {obstacle.line for obstacle in loop.obstacles if obstacle.what == cpu.PRODUCT}
        removes_some = found and (found.removes_a_call or products & found.lines_of_products)
        if not (found and removes_some and loop.obstacles):
            return NO_HELP
        return REMOVES_SOME if found.staying else REMOVES_ALL

    def _staying(self, loop: cpu.Loop) -> list[str]:
        found = self._forecast(loop)
        return found.staying if found and not loop.one_kernel else []

    @property
    def loops(self) -> "pd.DataFrame":
        """A row for each loop."""
        import pandas as pd

        rows = [
            [*loop[:4], _kept_out_by(loop), self._what_fuse_does(loop), self._staying(loop)]
            for loop in self.parts
        ]
        names = ["name", "depth", "trips", "one_kernel", "kept_out_by", "fuse", "fuse_leaves"]
        return pd.DataFrame(rows, columns=names)

    def _lines_for(self, loop: cpu.Loop) -> list[str]:
        trips = "unknown trips" if loop.trips is None else f"{loop.trips:,} trips"
        if loop.one_kernel:
            is_in_doubt = self._what_fuse_does(loop) == SPLITS_IT
            doubt = f"  XLA may decline that for its large stacks. loopcost.fuse {SPLITS_IT}."
            return [f"{loop.name}: {trips}, one kernel", *[doubt] * is_in_doubt]
        lines = [f"{loop.name}: {trips}, not one kernel, because of"]
        lines += [f"  - {reason}" for reason in _kept_out_by(loop)]
        verdict = self._what_fuse_does(loop)
        lines.append(f"  loopcost.fuse {verdict}.")
        lines += [f"  It leaves {what}." for what in self._staying(loop)]
        only_size_remains = verdict == REMOVES_ALL or (verdict == NO_HELP and not loop.obstacles)
        if only_size_remains and not versions.LOOPS_BECOME_ONE_KERNEL:
            lines.append(f"  {LARGER_LIMIT}")
        return lines

    def __repr__(self) -> str:
        lines = [
            f"Compiled for this CPU: {format_bytes(self.total_bytes)} in all, of which "
            f"{format_bytes(self.temp_bytes)} is temporary."
        ]
        for loop in self.parts:
            lines += ["  " * (loop.depth + 1) + line for line in self._lines_for(loop)]
        return "\n".join([*lines, self.advice])

    @property
    def advice(self) -> str:
        if not self.parts:
            return "It has no loop."
        verdicts = set(map(self._what_fuse_does, self.parts))
        if verdicts == {NOT_NEEDED}:
            return "Each loop is one kernel, so no change to how it is written will help much."
        if verdicts <= {NOT_NEEDED, NO_HELP}:
            return "Nothing of ours will help, unless what keeps a loop out can leave its step."
        return "Try loopcost.fuse around the function."

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(repr(self))}</pre>'


def _kept_out_by(loop: cpu.Loop) -> list[str]:
    return [] if loop.one_kernel else [str(found) for found in loop.obstacles] or [TOO_LARGE]


def explain_for_a_cpu(
    function: Callable[..., object], args: Sequence[object], donate: Collection[int]
) -> CpuExplanation:
    shapes = jax.tree.map(_on_the_cpu, list(args))
    with jax.default_device("cpu"):
        traced, donated = program.trace(function, shapes, donate, keep_unused=True)
        idleness.require_a_result(traced.jaxpr)
        shapes = jax.tree.leaves(shapes)
        is_one_device = all(s.sharding is None for s in shapes) and not meshes.named_in(
            traced.jaxpr.jaxpr
        )
        numbered, forecasts = forecast.of_each_loop(traced.jaxpr, is_one_device)
        traced, _ = program.trace(numbered, shapes, donated, keep_unused=True)
        executable = traced.lower().compile()
    return CpuExplanation(executable.as_text() or "", forecasts, *program.memory_of(executable))


def _on_the_cpu(leaf: object) -> jax.ShapeDtypeStruct:
    """A leaf's type. It keeps a sharding only over CPUs, so that an array on a card will do too."""
    aval, sharding = jax.eval_shape(lambda x: x, leaf), getattr(leaf, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    is_over_cpus = isinstance(mesh, jax.sharding.Mesh) and mesh.devices.flat[0].platform == "cpu"
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=sharding if is_over_cpus else None,
        weak_type=aval.weak_type,
    )
