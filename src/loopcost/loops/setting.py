"""One way to write a loop, as a value that can be checked, compared and printed."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Literal

import jax

Policy = Callable[..., bool] | None
Function = Literal["lax.scan", "loopcost.scan", "loopcost.while_loop"]

MOST_WRITTEN_OUT = 10_000


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int known while tracing, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True)
class Setting:
    """A function and its options. For `lax.scan`, "step" is a body under `jax.checkpoint`."""

    function: Function = "loopcost.scan"
    checkpoint: str | None = None
    unroll: int = 1
    block: int = 1
    slots: int | None = None
    policy: Policy | str = None
    """One of `jax.checkpoint_policies`, or its name, which can be printed."""
    memory: int | None = None
    hoist: bool = False
    prevent_cse: bool = True

    def __post_init__(self) -> None:
        require_count("block", self.block)
        if self.slots is not None:
            require_count("slots", self.slots)
            if self.checkpoint in ("none", "step"):
                raise ValueError(
                    f"slots applies to 'nested' and 'binomial', not checkpoint={self.checkpoint!r}"
                )
        if self.policy is not None and self.checkpoint == "none":
            raise ValueError("policy has no effect with checkpoint='none'; use checkpoint='step'")
        if self.memory is not None and (self.slots is not None or self.policy is not None):
            raise ValueError("memory chooses what is saved, so it cannot go with slots or policy")
        if self.hoist not in (True, False):
            raise TypeError(f"hoist must be True or False, not {self.hoist!r}")

    @property
    def stock(self) -> bool:
        """Whether it needs JAX alone."""
        return self.function == "lax.scan"

    @property
    def saves(self) -> Policy:
        is_name = isinstance(self.policy, str)
        return getattr(jax.checkpoint_policies, str(self.policy)) if is_name else self.policy  # type: ignore[return-value]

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

    @classmethod
    def of_family(cls, family: str, **options: int | str) -> "Setting":
        """The reverse of `family` and `options`."""
        function, checkpoint = family, None
        if family == "jax.checkpoint":
            function, checkpoint = "lax.scan", "step"
        elif family.startswith("loopcost "):
            function, checkpoint = "loopcost.scan", family.removeprefix("loopcost ")
        return cls(function, checkpoint, **options)  # type: ignore[arg-type]
