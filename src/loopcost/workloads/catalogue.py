"""Every way to write a scan or a while loop that the study compares: label, function and colour."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
from equinox.internal import while_loop as equinox_while_loop
from jax import lax

from loopcost.loops.scan import scan
from loopcost.loops.while_loop import while_loop
from loopcost.loops.with_scan import with_scan
from loopcost.measure.variant import Option, Variant
from loopcost.workloads import stopping, strategies
from loopcost.workloads.loop import Loop, Scan

# Okabe and Ito's palette, which readers with any kind of colour blindness can tell apart, and
# two dark shades that it lacks.
BLACK, ORANGE, SKY, GREEN = "#000000", "#E69F00", "#56B4E9", "#009E73"
BLUE, VERMILION, PINK, BROWN, INDIGO = "#0072B2", "#D55E00", "#CC79A7", "#8C6D31", "#5B3F9E"
GREY = "#777777"
YOURS, YOUR_COLOUR = "yours", "#E6007E"
"""How the label of a reader's own variant starts, and a colour that nothing else has."""


@dataclass(frozen=True)
class Family:
    with_options: Callable[..., Scan]
    """Takes a variant's options, and returns its loop."""
    colour: str
    nested: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    """Further arguments of `make_step`, for a model whose step is itself a scan."""


FAMILIES: dict[str, Family] = {}


def _add(
    label: str, with_options: Callable[..., Scan], colour: str, **nested: Callable[..., object]
) -> Variant:
    FAMILIES[label] = Family(with_options, colour, nested)
    return Variant(label)


def _function(loop: Callable[..., tuple]) -> Callable[..., Scan]:
    return partial(partial, loop)


def _policy(name: str | None) -> Callable[..., bool] | None:
    return getattr(jax.checkpoint_policies, name) if name else None


def _checkpointed(unroll: int = 1, policy: str | None = None, prevent_cse: bool = True) -> Scan:
    checkpoint = partial(jax.checkpoint, policy=_policy(policy), prevent_cse=prevent_cse)
    return lambda f, *args, **kwargs: partial(lax.scan, unroll=unroll)(
        checkpoint(f), *args, **kwargs
    )


def _ours(checkpoint: str | None) -> Callable[..., Scan]:
    def with_options(policy: str | None = None, **options: Option) -> Scan:
        return partial(scan, checkpoint=checkpoint, policy=_policy(policy), **options)  # type: ignore[arg-type]

    return with_options


def _scan_of_checkpoints(f: Callable[..., tuple], init: object, xs: object) -> tuple:
    return lax.scan(jax.checkpoint(f), init, xs)


PYTHON = _add("Python loop", _function(strategies.python_loop), BLACK)
LAX_SCAN = _add("lax.scan", _function(lax.scan), VERMILION)
CHECKPOINTED_SCAN = _add("jax.checkpoint", _checkpointed, ORANGE)
TWO_LEVELS = _add("two-level scan", _function(strategies.two_levels), BROWN)
EQUINOX = _add("Equinox", _function(strategies.equinox), PINK)
LOOPCOST_SCAN = _add("loopcost.scan", _ours(None), BLUE)
EACH_STEP = _add("loopcost step", _ours("step"), SKY)
NESTED = _add("loopcost nested", _ours("nested"), BLUE)
BINOMIAL = _add("loopcost binomial", _ours("binomial"), GREEN)

_on_the_layer = partial(_add, layer_scan=_scan_of_checkpoints)
LAYER = _on_the_layer("checkpointed layer", _function(lax.scan), SKY)
PYTHON_AND_LAYER = _on_the_layer(
    "Python loop, checkpointed layer", _function(strategies.python_loop), GREEN
)
STEP_AND_LAYER = _on_the_layer("checkpointed step and layer", _checkpointed, INDIGO)
BOTH_WRITTEN_OUT = _add(
    "two Python loops", _function(strategies.python_loop), GREY, layer_scan=strategies.python_loop
)
WITH_SCAN = _add("with_scan", _function(lax.scan), BLUE, rewrite=with_scan)

_equinox_while = partial(partial, equinox_while_loop)
EQUINOX_WHILE = _add("Equinox checkpointed", partial(_equinox_while, kind="checkpointed"), PINK)
EQUINOX_BOUNDED = _add("Equinox bounded", partial(_equinox_while, kind="bounded"), BROWN)
UNDER_COND = _add("scan under cond", _function(stopping.scan_to_the_bound), VERMILION)
WHILE = _add("loopcost.while_loop", _function(while_loop), BLUE)


def having(variant: Variant, **options: Option) -> Variant:
    return Variant(variant.family, **options | variant.options)


def unrolled(variant: Variant, k: int) -> Variant:
    """The variant with `unroll=k`.

    Equinox has no `unroll`, so its maintainer's inner loop stands in.
    """
    return having(variant, **{"inner" if variant.family == EQUINOX.family else "unroll": k})


def strategy(variant: Variant) -> Scan:
    return FAMILIES[variant.family].with_options(**variant.options)


def step_of(loop: Loop, variant: Variant) -> Callable[..., object]:
    return loop.make_step(strategy(variant), **FAMILIES[variant.family].nested)
