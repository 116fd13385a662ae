"""The `vmap` that a batching rule is called for."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching

from loopcost._jax.leaves import Leaves, fill, keep_only

Axes = Sequence[int | None]
"""For each value, the axis that is batched, or None if the whole batch shares it."""


@dataclass(frozen=True)
class Vmap:
    name: Hashable
    size: int
    spmd_name: Hashable | None
    is_sharded: bool
    """Whether the batch is spread over devices."""

    def __call__(self, function: Callable[..., Any], in_axes: Any, out_axes: Any = 0) -> Any:
        """`jax.vmap`, under the same name, so that a collective in `function` finds its axis."""
        return jax.vmap(function, in_axes, out_axes, self.name, self.size, self.spmd_name)

    def apply(
        self, function: Callable[[Leaves], Leaves], args: Leaves, axes: Axes
    ) -> tuple[Leaves, Axes]:
        """The batched outputs of `function` and their axes, as a batching rule returns them.

        An output that the whole batch shares stays unbatched.
        """
        is_batched: list[bool] = []

        def sorted_out(args: Leaves) -> tuple[Leaves, Leaves]:
            out = function(args)
            is_batched[:] = _are_batched(out)
            return keep_only(is_batched, out), keep_only([not flag for flag in is_batched], out)

        batched, shared = self(sorted_out, (list(axes),), (0, None))(list(args))
        return fill(batched, shared), [0 if flag else None for flag in is_batched]


def _are_batched(values: Leaves) -> list[bool]:
    found = [False] * len(values)
    probe = jax.custom_batching.custom_vmap(lambda _: ())

    @probe.def_vmap
    def _(_size: int, in_batched: list[list[bool]], _values: Leaves) -> tuple[tuple[()], tuple[()]]:
        found[:] = in_batched[0]
        return (), ()

    probe(values)
    return found


def define_batching(primitive: core.Primitive, rule: Callable[..., tuple[Any, Any]]) -> None:
    """Register `rule(vmap, args, axes, **params)`, which is called only if `vmap` reaches the
    equation."""

    def batch(data: Any, args: Leaves, axes: Axes, **params: Any) -> tuple[Any, Any]:
        effects = getattr(params.get("jaxpr", params.get("call_jaxpr")), "effects", ())
        has_collective = any(getattr(effect, "name", None) == data.name for effect in effects)
        if all(axis is None for axis in axes) and not has_collective:
            out = primitive.bind(*args, **params)
            return out, [None] * len(out) if primitive.multiple_results else None
        is_sharded = bool(data.spmd_name or data.explicit_mesh_axis)
        return rule(Vmap(data.name, data.size, data.spmd_name, is_sharded), args, axes, **params)

    batching.fancy_primitive_batchers[primitive] = batch
