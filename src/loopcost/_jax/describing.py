"""A jaxpr as text that changes only when what it computes does, and so has no name or line."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from loopcost._jax.marks import as_lowered

_ONLY_FOR_PEOPLE = frozenset({"name", "debug_info", "name_and_src_info", "origin", "metadata"})
_ADDRESS = re.compile(r"0x[0-9a-f]+|\bid=\d+")


def short(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


class Describer:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[object, str]] = {}
        """The text of each jaxpr by its id, since a written-out loop calls one many times. Each
        jaxpr is held too, so that its id stays its own."""

    def describe(self, value: object) -> str:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if id(value) not in self.seen:
                self.seen[id(value)] = value, short(self._program(value).encode())
            return self.seen[id(value)][1]
        # Neither has a value to name. Lineax keeps tracers that it never reads.
        if isinstance(value, jax.Array if isinstance(value, jax.core.Tracer) else jax.Ref):
            return str(jax.typeof(value))
        if isinstance(value, jax.Array | np.ndarray):
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.array(jax.random.key_data(value) if is_key else value)
            return f"{value.dtype}{value.shape}:{short(array.tobytes())}"
        if isinstance(value, Mapping):
            kept = (item for item in value.items() if item[0] not in _ONLY_FOR_PEOPLE)
            return self.describe({self.describe(item) for item in kept})
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self.describe, value))})"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            return type(value).__name__ + self.describe(fields)
        # A function among an equation's parameters is a derivative rule that was never used.
        is_rule = hasattr(value, "call_wrapped") or (
            callable(value) and not isinstance(value, type)
        )
        return "a function" if is_rule else _ADDRESS.sub("", repr(value))

    def _program(self, closed: core.Jaxpr | core.ClosedJaxpr) -> str:
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers: dict[core.Var, int] = {}

        def atoms(some: Sequence[core.Var | core.Literal]) -> list[str]:
            return [
                f"{atom.aval}={self.describe(np.asarray(atom.val))}"
                if isinstance(atom, core.Literal)
                else f"{atom.aval}#{numbers.setdefault(atom, len(numbers))}"
                for atom in some
            ]

        lines = [self.describe(list(getattr(closed, "consts", ())))]
        lines += atoms([*jaxpr.constvars, *jaxpr.invars])
        for eqn in jaxpr.eqns:
            params = self.describe(eqn.params) + "".join(map(self.describe, as_lowered(eqn)))
            lines.append(f"{eqn.primitive.name}{params}{atoms(eqn.invars)}{atoms(eqn.outvars)}")
        return "\n".join([*lines, *atoms(jaxpr.outvars)])
