"""The user's step, as a function of arrays alone, and the loops that it calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from loopcost.loops.while_loop import while_loop
from loopcost.measure import idleness
from loopcost.measure.arguments import Arguments, Outcome, is_array
from loopcost.measure.records import describe_error


class Call(NamedTuple):
    """One call of the loop."""

    length: int
    """For a while loop, its bound, or 0 if it has none."""
    carry_bytes: int
    arguments: str
    """How to write its arguments after the body, in the line to paste."""
    stops_early: bool = False


class Step:
    def __init__(self, make_step: Callable[..., Any], args: tuple[object, ...]) -> None:
        if not callable(make_step):
            raise TypeError(
                f"make_step must be a function from a scan to a step, not {make_step!r}"
            )
        self.make_step, self.arguments = make_step, Arguments(args)
        self.calls: list[Call] = []
        try:
            traced = jax.make_jaxpr(self.using(self._spy))(*self.arguments.data)
        except Exception as error:
            raise ValueError(
                "make_step(scan)(*args) fails to trace, even with plain lax.scan: "
                + describe_error(error)
            ) from error
        if not self.calls:
            raise ValueError(
                "the step never calls the scan that make_step is given, so there is nothing to "
                "tune; use that argument in place of jax.lax.scan or loopcost.while_loop"
            )
        if len({call.stops_early for call in self.calls}) > 1:
            raise ValueError(
                "the step calls what make_step is given both as a scan and as a while loop; tune "
                "one kind at a time"
            )
        idleness.require_a_result(traced)

    def using(self, scan: Callable[..., Any]) -> Callable[..., Outcome]:
        return self.arguments.flat(self.built_on(scan))

    def built_on(self, scan: Callable[..., Any]) -> Callable[..., object]:
        return lambda *args: self.make_step(scan)(*args)

    def _spy(self, *args: Any, **options: Any) -> Any:
        # A scan's first carry holds arrays, or is a module, where a while loop has its body.
        second = args[1] if len(args) > 1 else options.get("body")
        is_body = callable(second) and not any(map(is_array, jax.tree.leaves(second)))
        return (self._spy_on_while_loop if is_body else self._spy_on_scan)(*args, **options)

    def _note(self, final: object, length: int, arguments: str, stops_early: bool) -> None:
        types = [jax.typeof(leaf) for leaf in jax.tree.leaves(final)]
        size = sum(aval.size * aval.dtype.itemsize for aval in types)
        self.calls.append(Call(length, size, arguments, stops_early))

    def _spy_on_while_loop(self, *args: Any, max_steps: int | None = None, **options: Any) -> Any:
        final = while_loop(*args, max_steps=max_steps, **options)
        arguments = "init" if max_steps is None else f"init, max_steps={max_steps}"
        self._note(final, max_steps or 0, arguments, stops_early=True)
        return final

    def _spy_on_scan(
        self,
        f: Any,
        init: Any,
        xs: Any = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: object = 1,
        _split_transpose: bool = False,
    ) -> tuple[Any, Any]:
        final, ys = lax.scan(f, init, xs, length, reverse)
        steps = int(jax.tree.leaves(xs)[0].shape[0] if length is None else length)
        arguments = ["init", "xs"]
        if length is not None:
            arguments.append("length=length")
        if reverse:
            arguments.append("reverse=True")
        self._note(final, steps, ", ".join(arguments), stops_early=False)
        return final, ys
