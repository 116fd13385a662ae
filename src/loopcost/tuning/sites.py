"""The loops in a user's loss, and that loss with a setting at each of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import takewhile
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
from loopcost.tuning.setting import LAX_WHILE, PLAIN, WHILE, Setting

Loss = Callable[..., object]


@dataclass(frozen=True)
class Site:
    """A line that calls a loop of some length. However often it is reached, it has one setting."""

    line: str
    length: int | None
    """For a while loop, its bound if it has one."""
    plain: Setting
    """The loop as JAX alone would run it, or our while loop as that runs by default."""
    has_xs: bool = field(default=False, compare=False)
    is_reverse: bool = field(default=False, compare=False)
    can_be_replayed: bool = field(default=True, compare=False)
    """Whether the body is free of effects, and so safe to recompute."""
    has_matrix_products: bool = field(default=False, compare=False)
    ys_bytes: int = field(default=0, compare=False)
    """The size of the stacked outputs that the loss uses."""
    depth: int = field(default=0, compare=False)
    is_batched: bool = field(default=False, compare=False)
    """Whether a `vmap` inside the loss lies around it."""
    why_no_code: str = field(default="", compare=False)
    """Why no line that is pasted here would do what was measured, if none would."""

    @property
    def is_a_scan(self) -> bool:
        return self.plain.function == "lax.scan"

    def code(self, setting: Setting) -> str:
        """What to paste here, in place of a call whose arguments are named as in JAX's manual."""
        why_not = self.why_no_code
        if setting.memory and self.is_batched:
            why_not = why_not or "inside a vmap, memory= is for each element of the batch"
        if why_not:
            return f"...  # Keep it, and use best.loss, since {why_not}."
        if not self.is_a_scan:
            return setting.code(["init", *[f"max_steps={self.length}"] * bool(self.length)])
        if setting.function == "Python loop":
            return self._as_a_python_loop(setting.body)
        xs = ["xs"] if self.has_xs else ["None", f"length={self.length}"]
        return setting.code(["init", *xs, *["reverse=True"] * self.is_reverse])

    def _as_a_python_loop(self, body: str) -> str:
        steps = f"reversed(range({self.length}))" if self.is_reverse else f"range({self.length})"
        x = "jax.tree.map(lambda a: a[i], xs)" if self.has_xs else "None"
        lines = [f"carry, ys = init, [None] * {self.length}", f"for i in {steps}:"]
        lines.append(f"    carry, ys[i] = {body}(carry, {x})")
        return "\n".join([*lines, "ys = jax.tree.map(lambda *y: jax.numpy.stack(y), *ys)"])

    def __str__(self) -> str:
        if self.length is None:
            return self.line
        return f"{self.line}, {'' if self.is_a_scan else 'at most '}{self.length:,} steps"


def merged(visits: Sequence[Site]) -> Site:
    """One site for all the times that a trace reaches its line."""
    reasons = [visit.why_no_code for visit in visits if visit.why_no_code]
    if len({(visit.has_xs, visit.is_reverse) for visit in visits}) > 1:
        reasons.append("it is called in more than one way")
    depth = max(visit.depth for visit in visits)
    return replace(visits[0], depth=depth, why_no_code=next(iter(reasons), ""))


def _line_and_obstacle(eqn: core.JaxprEqn) -> tuple[str, str]:
    """The user's line that leads to a loop, and the reason if that line is not the loop itself."""
    frames = sources.callers(eqn)
    within_jax = list(takewhile(lambda frame: sources.is_jaxs_or_ours(frame.file), frames))
    others = [frame for frame in frames if not sources.is_jaxs_or_ours(frame.file)]
    # If the whole loss lies in an installed package, a line of that is the best that there is.
    first = min(others, key=lambda frame: sources.is_a_librarys(frame.file), default=None)
    line = f"{first.place} in {first.name}" if first else "an unknown line"
    if first is None or sources.is_a_librarys(others[0].file):
        return line, "a library calls the loop"
    called = [f.function for f in within_jax if "filtered_traceback" not in f.function][-1]
    is_the_loop = called in ("scan", "while_loop")
    return line, "" if is_the_loop else f"that line calls JAX's {called.partition('.')[0]}"


def _site(eqn: core.JaxprEqn) -> Site | None:
    if not (kinds.is_loop(eqn) or stepping_of(eqn)):
        return None
    line, why_no_code = _line_and_obstacle(eqn)
    if stepping := stepping_of(eqn):
        return Site(line, stepping.max_steps, WHILE, why_no_code=why_no_code)
    if kinds.is_while(eqn):
        counted = TracedWhile.of(eqn)
        is_offered = counted.is_counted and not kinds.unrepeatable(counted.body, counted.cond)
        return Site(line, None, LAX_WHILE, why_no_code=why_no_code) if is_offered else None
    loop = TracedScan.of(eqn)
    if kinds.holds(kinds.is_any_checkpoint, loop.body):
        why_no_code = why_no_code or "its body has a checkpoint of your own"
    return Site(
        line,
        loop.length,
        replace(PLAIN, unroll=traced.unroll_of(eqn)),
        has_xs=bool(loop.split(eqn.invars).xs),
        is_reverse=loop.reverse,
        can_be_replayed=not kinds.unrepeatable(loop.body),
        has_matrix_products=kinds.holds(kinds.is_product, loop.body),
        ys_bytes=liveness.size_of(eqn.outvars[loop.carries :]),
        why_no_code=why_no_code,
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
        found = list(_Tuning(PLAIN, "counted").sites(jaxpr))
        return _Tuning(PLAIN, "counted", settings_for(found))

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
