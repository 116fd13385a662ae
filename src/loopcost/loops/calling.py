"""A `Setting` as a function, to call in place of the loop that it is a way of writing."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from loopcost.loops.scan import scan
from loopcost.loops.setting import Setting
from loopcost.loops.while_loop import while_loop


@dataclass(frozen=True)
class Written:
    """The setting's own options replace the caller's."""

    setting: Setting

    def __call__(self, *args: Any, **options: Any) -> Any:
        setting = self.setting
        if setting.function == "loopcost.while_loop":
            options |= {"unroll": setting.unroll, "memory": setting.memory}
            return while_loop(*args, **options)
        return self._scan(*args, **options)

    def _scan(
        self,
        f: Any,
        init: Any,
        xs: Any = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: object = None,
        _split_transpose: bool = False,
    ) -> tuple[Any, Any]:
        setting = self.setting
        if setting.stock:
            if setting.checkpoint:
                f = jax.checkpoint(f, policy=setting.saves, prevent_cse=setting.prevent_cse)
            return lax.scan(f, init, xs, length, reverse, setting.unroll)
        return scan(
            f,
            init,
            xs,
            length,
            reverse,
            setting.unroll,
            checkpoint=setting.checkpoint,
            slots=setting.slots,
            block=setting.block,
            policy=setting.saves,
            memory=setting.memory,
            hoist=setting.hoist,
        )
