"""A plan is a list of rewrites of the loss. Each can apply itself, and print the code that does."""

from dataclasses import dataclass, replace

from loopcost.fusing.fuse import fuse
from loopcost.tuning.setting import Setting
from loopcost.tuning.sites import Loss, Site, with_settings


@dataclass(frozen=True)
class LoopSettings:
    """Writes each loop of the loss in the way that its setting says."""

    sites: tuple[Site, ...]
    settings: tuple[Setting, ...]

    def apply(self, loss: Loss) -> Loss:
        return with_settings(loss, dict(zip(self.sites, self.settings, strict=True)))

    @property
    def name(self) -> str:
        return " / ".join(setting.name for setting in self.settings)

    @property
    def code(self) -> str:
        pairs = zip(self.sites, self.settings, strict=True)
        return "\n".join(f"# At {site}:\n{site.code(setting)}" for site, setting in pairs)


@dataclass(frozen=True)
class Fusing:
    name = "fused"
    code = "loss = loopcost.fuse(loss)"

    def apply(self, loss: Loss) -> Loss:
        return fuse(loss)


@dataclass(frozen=True)
class Plan:
    rewrites: tuple[LoopSettings | Fusing, ...] = ()
    """The rewrites in the order that they are applied. With none, the loss stays as it is
    written."""

    @classmethod
    def of(cls, sites: list[Site], settings: list[Setting]) -> "Plan":
        return cls((LoopSettings(tuple(sites), tuple(settings)),) if sites else ())

    def apply(self, loss: Loss) -> Loss:
        for rewrite in self.rewrites:
            loss = rewrite.apply(loss)
        return loss

    @property
    def settings(self) -> tuple[Setting, ...]:
        return next((r.settings for r in self.rewrites if isinstance(r, LoopSettings)), ())

    @property
    def is_fused(self) -> bool:
        return Fusing() in self.rewrites

    def fused(self) -> "Plan":
        return self if self.is_fused else Plan((*self.rewrites, Fusing()))

    def having(self, place: int, setting: Setting) -> "Plan":
        """The same plan, with another setting for one loop."""
        loops, *others = self.rewrites
        assert isinstance(loops, LoopSettings)
        settings = (*loops.settings[:place], setting, *loops.settings[place + 1 :])
        return Plan((replace(loops, settings=settings), *others))

    @property
    def name(self) -> str:
        return ", ".join(rewrite.name for rewrite in self.rewrites) or "as written"

    def __str__(self) -> str:
        return self.name

    @property
    def needs_only_jax(self) -> bool:
        return not self.is_fused and all(setting.stock for setting in self.settings)

    @property
    def unrolls_a_while_loop(self) -> bool:
        return any(s.function.endswith("while_loop") and s.unroll > 1 for s in self.settings)

    @property
    def has_a_limit(self) -> bool:
        return any(setting.memory for setting in self.settings)

    @property
    def complexity(self) -> tuple[int, ...]:
        """A key by which the simplest of tied plans sorts first.

        JAX alone goes before anything of ours.
        """
        each = (setting.complexity for setting in self.settings)
        return not self.needs_only_jax, self.is_fused, *map(sum, zip(*each, strict=True))
