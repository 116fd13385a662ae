"""Flax NNX modules among a function's arguments, which it may change while it is traced.

NNX lets a module be changed only in the trace that made it. So the function is given copies, and
what it changed in them is put back afterwards. Flax is never imported here.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

import jax

Output = TypeVar("Output")
Changes = dict[int, object]
"""New values, by their place among the leaves of the modules' state."""


class Modules:
    def __init__(self, arguments: tuple[tuple[object, ...], dict[str, object]]) -> None:
        self.arguments, self.nnx = arguments, sys.modules.get("flax.nnx")
        self.modules = list(filter(self._is_module, jax.tree.leaves(arguments, self._is_module)))

    def _is_module(self, node: object) -> bool:
        return self.nnx is not None and isinstance(node, self.nnx.Module | self.nnx.Rngs)

    def call(self, function: Callable[..., Output]) -> tuple[Output, Changes]:
        if self.nnx is None or not self.modules:
            return function(*self.arguments[0], **self.arguments[1]), {}
        copies = self.nnx.merge(*self.nnx.split(self.modules), copy=True)
        rest = iter(copies)
        args, kwargs = jax.tree.map(
            lambda node: next(rest) if self._is_module(node) else node,
            self.arguments,
            is_leaf=self._is_module,
        )
        before = jax.tree.leaves(self.nnx.state(copies))
        output = function(*args, **kwargs)
        after = jax.tree.leaves(self.nnx.state(copies))
        if len(after) != len(before):
            raise ValueError(
                "loopcost.with_scan cannot put back variables that its function adds to a module; "
                "split the module outside, and return the new state from the function"
            )
        pairs = enumerate(zip(before, after, strict=True))
        return output, {place: new for place, (old, new) in pairs if new is not old}

    def update(self, changes: Changes) -> None:
        if self.nnx is not None and changes:
            leaves, structure = jax.tree.flatten(self.nnx.state(self.modules))
            leaves = [changes.get(place, leaf) for place, leaf in enumerate(leaves)]
            self.nnx.update(self.modules, jax.tree.unflatten(structure, leaves))
