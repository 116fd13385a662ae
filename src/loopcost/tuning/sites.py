"""The loops in a user's loss, and that loss with a setting at each of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import ClassVar

import jax
from jax.extend import core

from loopcost._jax import jaxprs, kinds, sources, traced, wrapping
from loopcost._jax.leaves import Leaves
from loopcost._jax.rewriting import Loop
from loopcost._jax.traced import TracedScan, TracedWhile
from loopcost.loops.front import being_tuned
from loopcost.loops.memory import liveness
from loopcost.loops.while_loop import stepping_of
from loopcost.loops.with_scan import Replacing
from loopcost.tuning.setting import LAX_SCAN, LAX_WHILE, WHILE, Setting

Loss = Callable[..., object]


@dataclass(frozen=True)
class Site:
    """A line that calls a loop of some length. However often it is reached, it has one setting."""

    line: str
    length: int | None
    """For a while loop, its bound if it has one."""
    plain: Setting
    """The loop as JAX alone would run it, or our while loop as that runs by default."""
    called: str = field(default="lax.scan", compare=False)
    """The function that the line calls: a loop, or a library's function that holds one."""
    can_be_replayed: bool = field(default=True, compare=False)
    """Whether the body is free of effects, and so safe to recompute."""
    has_matrix_products: bool = field(default=False, compare=False)
    ys_bytes: int = field(default=0, compare=False)
    """The size of the stacked outputs that the loss uses."""
    depth: int = field(default=0, compare=False)
    is_batched: bool = field(default=False, compare=False)
    """Whether a `vmap` inside the loss lies around it."""

    @property
    def is_a_scan(self) -> bool:
        return self.plain.function == "lax.scan"

    def code(self, setting: Setting) -> str:
        """The change to make here. It is not the call rebuilt, which could lose an argument."""
        if setting.memory and self.is_batched:
            return "...  # Use best.loss, since inside a vmap, memory= is for each of the batch."
        changes = ", and ".join(setting.changes(self.plain, self.called)) or "keep it as it is"
        if not self.called.startswith(("lax.", "loopcost.")):
            changes = f"in the loop that {self.called} makes, {changes}"
        return f"...  # {changes[0].upper()}{changes[1:]}."

    def __str__(self) -> str:
        if self.length is None:
            return self.line
        return f"{self.line}, {'' if self.is_a_scan else 'at most '}{self.length:,} steps"


def merged(visits: Sequence[Site]) -> Site:
    """One site for all the times that a trace reaches its line."""
    depth, is_batched = max(v.depth for v in visits), any(v.is_batched for v in visits)
    return replace(visits[0], depth=depth, is_batched=is_batched)


def _site(eqn: core.JaxprEqn) -> Site | None:
    if not (kinds.is_loop(eqn) or stepping_of(eqn)):
        return None
    line, called = sources.line_and_call(eqn)
    if stepping := stepping_of(eqn):
        return Site(line, stepping.max_steps, WHILE, called)
    if kinds.is_while(eqn):
        counted = TracedWhile.of(eqn)
        is_offered = counted.is_counted and not kinds.unrepeatable(counted.body, counted.cond)
        return Site(line, None, LAX_WHILE, called) if is_offered else None
    loop = TracedScan.of(eqn)
    return Site(
        line,
        loop.length,
        replace(LAX_SCAN, unroll=traced.unroll_of(eqn)),
        called,
        can_be_replayed=not kinds.unrepeatable(loop.body),
        has_matrix_products=kinds.holds(kinds.is_product, loop.body),
        ys_bytes=liveness.size_of(eqn.outvars[loop.carries :]),
    )


@dataclass(frozen=True)
class _Tuning(Replacing):
    """`with_scan`, with a setting for each site. It reaches our while loops too."""

    settings: Mapping[Site, Setting] = field(default_factory=dict)
    refusal: ClassVar[str] = (
        "the lax.while_loop at {} stops on a float. Write it as loopcost.while_loop if its steps "
        "are the model, or under lax.custom_root if they only find a solution"
    )

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return super().wants(eqn) or stepping_of(eqn) is not None

    def loop_for(self, eqn: core.JaxprEqn) -> Loop | None:
        site = _site(eqn)
        return self.settings.get(site, site.plain) if site else None

    def replace(self, eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        setting = self.loop_for(eqn)
        if setting == LAX_WHILE:
            return self.rebuild_while(eqn, args)
        if setting and (stepping := stepping_of(eqn)):
            functions = stepping.loop.as_functions(args, self)
            return jax.tree.leaves(setting(*functions, max_steps=stepping.max_steps))
        return super().replace(eqn, args)

    def sites(self, jaxpr: core.Jaxpr, depth: int = 0, batched: bool = False) -> Iterator[Site]:
        for eqn in jaxpr.eqns:
            is_batched = batched or "vmap" in sources.scopes(eqn)
            if site := _site(eqn):
                yield replace(site, depth=depth, is_batched=is_batched)
            inside = jaxprs.inner_jaxprs(eqn) if self.rebuilder(eqn) else []
            if stepping := stepping_of(eqn):
                inside = [stepping.loop.cond.jaxpr, stepping.loop.body.jaxpr]
            for inner in inside:
                yield from self.sites(inner, depth + bool(site), is_batched)


def _rewritten(loss: Loss, settings_for: Callable[[list[Site]], Mapping[Site, Setting]]) -> Loss:
    @wraps(loss)
    def plainly(*args: object, **kwargs: object) -> object:
        with being_tuned(True):
            return loss(*args, **kwargs)

    def rule_for(jaxpr: core.Jaxpr) -> _Tuning:
        found = list(_Tuning(LAX_SCAN, "counted").sites(jaxpr))
        return _Tuning(LAX_SCAN, "counted", settings_for(found))

    return wrapping.rewritten(plainly, "tune", rule_for, lambda *_: None)


def noting_sites(loss: Loss, note: Callable[[list[Site]], None]) -> Loss:
    """The loss with plain loops, which tells `note` of the sites that each trace finds."""
    return _rewritten(loss, lambda sites: note(sites) or {})  # type: ignore[func-returns-value]


def with_settings(loss: Loss, tuned: Mapping[Site, Setting]) -> Loss:
    """The loss, with these settings at its loops.

    It takes shorter loops too, since they need less memory. Each then gets the setting of the
    longest loop that was tuned at its line.
    """

    def setting_for(site: Site) -> Setting:
        alike = [s for s in tuned if (s.line, s.is_a_scan) == (site.line, site.is_a_scan)]
        longest = max(alike, key=lambda other: other.length or 0, default=None)
        if longest is None or (site.length or 0) > (longest.length or 0):
            raise ValueError(
                "this loss was tuned for other loops, or shorter ones, so its memory is not known; "
                f"tune it again. It had: {'; '.join(map(str, tuned))}. It now has: {site}"
            )
        return tuned[longest]

    def settings_for(sites: list[Site]) -> Mapping[Site, Setting]:
        return tuned if set(sites) <= set(tuned) else {site: setting_for(site) for site in sites}

    return _rewritten(loss, settings_for)
