"""A function of any pytrees, modules and refs, as a function of arrays alone."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial

import jax
import numpy as np

_TRACED_A_STATIC_ARGUMENT = "Non-hashable static arguments"
WRITTEN = "written to "
"""It begins the name of an argument's leaf, among the outputs."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Outcome:
    """All that a call does: what it returns, and what it writes into its arguments."""

    returned: list[jax.Array]
    updated: dict[str, jax.Array]
    """What it wrote into its arguments, as Flax NNX does, by the path of the leaf."""
    returned_names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def names(self) -> list[str]:
        """A name for each leaf, in their order."""
        return [*self.returned_names, *(WRITTEN + path for path in sorted(self.updated))]


def names_of(tree: object, is_kept: Callable[[object], bool] = lambda leaf: True) -> list[str]:
    """Each leaf's keys and attributes, as in "layers.0.bias", or its place if it has none."""
    paths = [path for path, leaf in jax.tree.leaves_with_path(tree) if is_kept(leaf)]
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".")
        if any(isinstance(key, jax.tree_util.DictKey | jax.tree_util.GetAttrKey) for key in path)
        else str(place)
        for place, path in enumerate(paths)
    ]
    # The key "a.b" reads as "b" under "a" does, and no output may be lost to that.
    return names if len(set(names)) == len(names) else list(map(jax.tree_util.keystr, paths))


def is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref))


def _is_data(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, float | complex)


def _is_object(node: object) -> bool:
    return not isinstance(node, tuple | list | dict)


def _has_identity(node: object) -> bool:
    """Whether two paths to it are one thing, as tied NNX layers are, and not two equal values."""
    if isinstance(node, jax.Ref):
        return True
    is_frozen = dataclasses.is_dataclass(node) and vars(type(node)).get("__dataclass_params__")
    return _is_object(node) and not is_array(node) and not (is_frozen and is_frozen.frozen)


def _rebuilt(args: tuple[object, ...], replace: Callable[[object, bool], object]) -> object:
    """A copy in which each leaf is `replace(leaf, whether it is in an object)`, and ties hold."""
    copies: dict[int, tuple[object, object]] = {}  # Each original is held, so its id stays its own.

    def copy(node: object, in_object: bool) -> object:
        if id(node) in copies:
            return copies[id(node)][1]
        children, structure = jax.tree.flatten(node, lambda child: child is not node)
        if jax.tree_util.treedef_is_leaf(structure) and children:
            new, can_be_tied = replace(node, in_object), isinstance(node, jax.Ref)
        else:
            in_object = in_object or _is_object(node)
            new = jax.tree.unflatten(structure, [copy(child, in_object) for child in children])
            can_be_tied = _has_identity(node)
        if can_be_tied:
            copies[id(node)] = node, new
        return new

    return copy(args, False)


def _is_traced(leaf: object, in_object: bool) -> bool:
    """Whether a leaf is traced. An array is, and so is a float, unless it is a module's setting."""
    return is_array(leaf) or (_is_data(leaf) and not in_object)


def _by_path(tree: object) -> dict[str, object]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


class Arguments:
    def __init__(self, args: tuple[object, ...]) -> None:
        self.args = args
        traced: list[object] = []

        def note(leaf: object, in_object: bool) -> object:
            if _is_traced(leaf, in_object):
                traced.append(leaf)
            return leaf

        _rebuilt(args, note)
        self.refs = tuple(i for i, leaf in enumerate(traced) if isinstance(leaf, jax.Ref))
        """The places of the refs in `data`. Donating them lets a call write in place, as it does to
        a ref."""
        self.data = tuple(leaf[...] if isinstance(leaf, jax.Ref) else leaf for leaf in traced)

    def on_device(self) -> tuple[jax.Array, ...]:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.data):
            raise ValueError("timing needs arrays; a ShapeDtypeStruct can only be compiled for")
        return tuple(x if isinstance(x, jax.Array) else jax.device_put(x) for x in self.data)

    def given(self, path: str) -> object:
        """The leaf that an `Outcome` names, as it was before the call. None if it is new."""
        leaf = _by_path(self.args).get(path)
        return leaf[...] if isinstance(leaf, jax.Ref) else leaf

    def holding(self, data: Sequence[object]) -> tuple[object, ...]:
        """A copy of the arguments, with `data` in it."""
        given = iter(data)

        def filled(leaf: object, in_object: bool) -> object:
            if isinstance(leaf, jax.Ref):
                return jax.new_ref(next(given))
            return next(given) if _is_traced(leaf, in_object) else leaf

        return _rebuilt(self.args, filled)  # type: ignore[return-value]

    def flat(self, function: Callable[..., object]) -> Callable[..., Outcome]:
        """`function`, as one that takes the arrays of `data` and touches none of the caller's
        objects."""

        def call(*data: jax.Array) -> Outcome:
            try:
                return self._call(function, (), *data)
            except ValueError as error:
                if _TRACED_A_STATIC_ARGUMENT not in str(error):
                    raise
            return self._call(function, self._static_places(function), *data)

        return call

    def _static_places(self, function: Callable[..., object]) -> set[int]:
        """The places of the scalars that a jitted function takes as static.

        JAX tells only by failing.
        """
        static = {i for i, leaf in enumerate(self.data) if np.isscalar(leaf)}
        for place in sorted(static):
            try:
                jax.eval_shape(partial(self._call, function, static - {place}), *self.data)
                static.remove(place)
            except ValueError as error:
                if _TRACED_A_STATIC_ARGUMENT not in str(error):
                    raise
        return static

    def _call(
        self, function: Callable[..., object], static: Collection[int], *data: jax.Array
    ) -> Outcome:
        args = self.holding([self.data[i] if i in static else x for i, x in enumerate(data)])
        before = _by_path(args)
        result = function(*args)
        returned = list(filter(_is_data, jax.tree.leaves(result)))
        updated: dict[str, jax.Array] = {}
        seen: set[int] = set()
        for path, leaf in _by_path(args).items():
            may_have_changed = isinstance(leaf, jax.Ref) or leaf is not before.get(path)
            if may_have_changed and _is_data(leaf) and id(leaf) not in seen:
                updated[path] = jax.freeze(leaf) if isinstance(leaf, jax.Ref) else leaf  # type: ignore[assignment]
                seen.add(id(leaf))
        return Outcome(returned, updated, tuple(names_of(result, _is_data)))
