"""One way to write a loop, as a value that can be called, compared and printed."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

import jax
from jax import lax

from loopcost.loops.options import Policy
from loopcost.loops.scan import scan
from loopcost.loops.while_loop import while_loop

Function = Literal["lax.scan", "loopcost.scan", "loopcost.while_loop"]


@dataclass(frozen=True)
class Setting:
    """A function and its options. For `lax.scan`, "step" is a body under `jax.checkpoint`."""

    function: Function = "loopcost.scan"
    checkpoint: str | None = None
    unroll: int = 1
    block: int = 1
    slots: int | None = None
    policy: str | None = None
    """The name of one of `jax.checkpoint_policies`."""
    memory: int | None = None
    hoist: bool = False
    prevent_cse: bool = True

    def __call__(self, *args: Any, **options: Any) -> Any:
        """In place of the loop that it is a way of writing. Its options replace the caller's."""
        if self.function == "loopcost.while_loop":
            options |= {"unroll": self.unroll, "memory": self.memory}
            return while_loop(*args, **options)
        return self._scan(*args, **options)

    def _scan(
        self,
        f: Callable[..., tuple],
        init: object,
        xs: object = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: object = None,
        _split_transpose: bool = False,
    ) -> tuple:
        policy: Policy = getattr(jax.checkpoint_policies, self.policy) if self.policy else None
        if self.stock:
            if self.checkpoint:
                f = jax.checkpoint(f, policy=policy, prevent_cse=self.prevent_cse)
            return lax.scan(f, init, xs, length, reverse, self.unroll)
        return scan(
            f,
            init,
            xs,
            length,
            reverse,
            self.unroll,
            checkpoint=self.checkpoint,
            slots=self.slots,
            block=self.block,
            policy=policy,
            memory=self.memory,
            hoist=self.hoist,
        )

    @property
    def stock(self) -> bool:
        """Whether it needs JAX alone."""
        return self.function == "lax.scan"

    @property
    def family(self) -> str:
        if self.checkpoint is None:
            return self.function
        return "jax.checkpoint" if self.stock else f"loopcost {self.checkpoint}"

    @property
    def options(self) -> dict[str, int | str]:
        """Those that differ from their defaults, the family aside."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self)[2:])
        return {field.name: value for field, value in pairs if value != field.default}

    @property
    def name(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.options.items())])

    def code(self, arguments: str = "init, xs") -> str:
        """The call, as source text. `arguments` follow the body."""
        words = {name: f"{name}={value}" for name, value in self.options.items()}
        if self.policy:
            words["policy"] = f"policy=jax.checkpoint_policies.{self.policy}"
        function, body, named = str(self.function), "f", []
        if self.function == "loopcost.while_loop":
            body = "cond, body"
        elif self.stock:
            function = "jax.lax.scan"
            inner = [words.pop(name) for name in ("policy", "prevent_cse") if name in words]
            if self.checkpoint:
                body = f"jax.checkpoint({', '.join(['f', *inner])})"
        elif self.checkpoint:
            named = [f'checkpoint="{self.checkpoint}"']
        return f"{function}({', '.join([body, arguments, *named, *words.values()])})"
