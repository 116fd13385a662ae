"""One way to write a loop, as a value that can be called, compared and printed."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from operator import itemgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.loops.scan import scan
from loopcost.loops.while_loop import while_loop

Function = Literal[
    "lax.scan", "Python loop", "loopcost.scan", "lax.while_loop", "loopcost.while_loop"
]


def _python_loop(
    f: Callable[..., tuple], carry: object, xs: object, length: int | None, reverse: bool
) -> tuple:
    steps = range(len(jax.tree.leaves(xs)[0]) if length is None else length)
    ys = {}
    for i in reversed(steps) if reverse else steps:
        carry, ys[i] = f(carry, jax.tree.map(itemgetter(i), xs))
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *(ys[i] for i in steps))


@dataclass(frozen=True)
class Setting:
    """One way to write a loop: a function and its options.

    `checkpoint="step"` is `jax.checkpoint(f)`.
    """

    function: Function = "loopcost.scan"
    checkpoint: Literal["step"] | None = None
    unroll: int = 1
    policy: str | None = None
    """The name of one of `jax.checkpoint_policies`."""
    memory: int | None = None
    hoist: bool = False
    prevent_cse: bool = True

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run the loop, called as JAX's own is. This setting's options replace the caller's."""
        if self.function == "loopcost.while_loop":
            options |= {"unroll": self.unroll, "memory": self.memory}
            return while_loop(*args, **options)
        if self.function == "lax.while_loop":
            return lax.while_loop(*args, **options)
        return self._scan(*args, **options)

    def _scan(
        self,
        f: Callable[..., tuple],
        init: object,
        xs: object = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: object = None,
    ) -> tuple:
        if self.stock:
            if self.checkpoint:
                policy = getattr(jax.checkpoint_policies, self.policy) if self.policy else None
                f = jax.checkpoint(f, policy=policy, prevent_cse=self.prevent_cse)
            if self.function == "Python loop":
                return _python_loop(f, init, xs, length, reverse)
            return lax.scan(f, init, xs, length, reverse, self.unroll)
        return scan(f, init, xs, length, reverse, self.unroll, memory=self.memory, hoist=self.hoist)

    @property
    def stock(self) -> bool:
        """Whether it needs JAX alone."""
        return not self.function.startswith("loopcost")

    @property
    def complexity(self) -> tuple[int, ...]:
        is_written_out = self.function == "Python loop"
        return not self.stock, is_written_out, bool(self.checkpoint), len(self.options), self.unroll

    @property
    def family(self) -> str:
        if self.checkpoint is None:
            return self.function
        return "jax.checkpoint" if self.function == "lax.scan" else f"checkpointed {self.function}"

    @property
    def options(self) -> dict[str, int | str]:
        """The options that differ from their defaults, apart from those that `family` names."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self)[2:])
        return {field.name: value for field, value in pairs if value != field.default}

    @property
    def name(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.options.items())])

    def __str__(self) -> str:
        return self.name

    def changes(self, plain: "Setting", called: str) -> list[str]:
        """What to do to a loop that is written as a call of `called`, to give it this setting."""
        said = []
        if self.function == "Python loop":
            said.append("write it as a Python loop")
        elif called.startswith("loopcost"):
            said.append(f"call {self.function} without the loop's options for memory and speed")
        elif self.function != plain.function or (called == "lax.map" and self.unroll > 1):
            said.append(f"write it with {self.function}")
        if self.checkpoint:
            given = [f"policy=jax.checkpoint_policies.{self.policy}"] * bool(self.policy)
            given += ["prevent_cse=False"] * (not self.prevent_cse)
            said.append(" with ".join(["wrap the body in jax.checkpoint", *given[:1]]))
            said[-1] += "".join(f" and {option}" for option in given[1:])
        own = {name: v for name, v in self.options.items() if name in ("unroll", "memory", "hoist")}
        if self.function != "Python loop" and self.unroll != plain.unroll:
            own["unroll"] = self.unroll
        elif not called.startswith("loopcost"):
            own.pop("unroll", None)
        return [*said, *(f"set {name}={value}" for name, value in own.items())]


LAX_SCAN, CHECKPOINTED_SCAN, PYTHON = (
    Setting("lax.scan"),
    Setting("lax.scan", "step"),
    Setting("Python loop"),
)
LOOPCOST_SCAN, HOISTED = Setting(), Setting(hoist=True)
LAX_WHILE, WHILE = Setting("lax.while_loop"), Setting("loopcost.while_loop")
