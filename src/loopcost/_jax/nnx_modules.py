"""Flax NNX modules among a function's arguments, which it may change while it is traced.

NNX lets a module be changed only in the trace that made it. So the function is given copies, and
the values that it set in them are put back afterwards. Flax is never imported here.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

Output = TypeVar("Output")
Changes = dict[int, object]
"""New values, by their place among the leaves of the modules' state."""


class Modules:
    def __init__(self, arguments: tuple[tuple[object, ...], dict[str, object]]) -> None:
        self.arguments, self.nnx = arguments, sys.modules.get("flax.nnx")
        self.modules = list(filter(self._is_module, jax.tree.leaves(arguments, self._is_module)))
        self._new_settings: dict[tuple[tuple[object, ...], str], object] = {}

    def _settings(self, modules: list[object]) -> dict[tuple[tuple[object, ...], str], object]:
        """The attributes that hold no array, such as the flags that `model.eval()` sets."""
        assert self.nnx
        data = jax.Array | np.ndarray | self.nnx.Variable | self.nnx.Module | self.nnx.Rngs

        def is_data(node: object) -> bool:
            return isinstance(node, data)

        return {
            (path, name): value
            for path, node in self.nnx.iter_graph(modules)
            if isinstance(node, self.nnx.Module | self.nnx.Rngs)
            for name, value in vars(node).items()
            if not name.startswith("_pytree__")
            and not any(map(is_data, jax.tree.leaves(value, is_data)))
        }

    def _is_module(self, node: object) -> bool:
        """Whether it holds NNX state: a module, random streams, or a variable of a split module.

        `nnx.merge` would put such a variable into a module as it is, with no copy.
        """
        kinds = (self.nnx.Module, self.nnx.Rngs, self.nnx.Variable) if self.nnx else ()
        return isinstance(node, kinds)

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
        settings = self._settings(copies)
        output = function(*args, **kwargs)
        self._new_settings = {
            place: value
            for place, value in self._settings(copies).items()
            if place not in settings or value is not settings[place]
        }
        after = jax.tree.leaves(self.nnx.state(copies))
        if len(after) != len(before):
            raise ValueError(
                "loopcost cannot put back variables that a wrapped function adds or removes; "
                "split the module outside, and return the new state from the function"
            )
        pairs = enumerate(zip(before, after, strict=True))
        return output, {place: new for place, (old, new) in pairs if new is not old}

    def update(self, changes: Changes) -> None:
        if self.nnx is not None and self._new_settings:
            nodes = dict(self.nnx.iter_graph(self.modules))
            for (path, name), value in self._new_settings.items():
                if path in nodes:
                    setattr(nodes[path], name, value)
        if self.nnx is not None and changes:
            leaves, structure = jax.tree.flatten(self.nnx.state(self.modules))
            leaves = [changes.get(place, leaf) for place, leaf in enumerate(leaves)]
            self.nnx.update(self.modules, jax.tree.unflatten(structure, leaves))
