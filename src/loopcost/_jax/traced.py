"""Typed views of a scan, a while loop, a checkpoint and a call, as JAX has traced them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import while_p

from loopcost._jax import avals, jaxprs, kinds
from loopcost._jax.jaxprs import Rule
from loopcost._jax.leaves import Leaves
from loopcost._jax.vmap import Axes, Vmap

T = TypeVar("T")


class ScanOperands(NamedTuple, Generic[T]):
    consts: list[T]
    carry: list[T]
    xs: list[T]


@dataclass(frozen=True)
class TracedScan:
    """All of a scan but its operands. Two calls of one function give equal values."""

    body: core.ClosedJaxpr
    """The body takes (consts, carry, x), and returns (carry, y)."""
    consts: int
    carries: int
    length: int
    reverse: bool

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "TracedScan":
        params = eqn.params
        if "ft_in" in params:
            consts, carries, _ = map(len, params["ft_in"].unpack())
        else:
            consts, carries = params["num_consts"], params["num_carry"]
        return cls(params["jaxpr"], consts, carries, params["length"], bool(params["reverse"]))

    def split(self, operands: Sequence[T]) -> ScanOperands[T]:
        first, second = self.consts, self.consts + self.carries
        return ScanOperands(
            list(operands[:first]), list(operands[first:second]), list(operands[second:])
        )


def unroll_of(scan: core.JaxprEqn) -> int:
    return int(scan.params["unroll"])


def with_unroll(scan: core.JaxprEqn, unroll: int) -> core.JaxprEqn:
    return scan.replace(params=scan.params | {"unroll": unroll})


class WhileOperands(NamedTuple, Generic[T]):
    of_cond: list[T]
    of_body: list[T]
    carry: list[T]


@dataclass(frozen=True)
class TracedWhile:
    """All of a while loop but its operands."""

    cond: core.ClosedJaxpr
    body: core.ClosedJaxpr
    cond_consts: int
    body_consts: int

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "TracedWhile":
        names = "cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"
        return cls(*(eqn.params[name] for name in names))

    def split(self, operands: Sequence[T]) -> WhileOperands[T]:
        first, second = self.cond_consts, self.cond_consts + self.body_consts
        return WhileOperands(
            list(operands[:first]), list(operands[first:second]), list(operands[second:])
        )

    def bind(self, operands: Leaves) -> Leaves:
        """Run JAX's own loop on these operands."""
        counts = {"cond_nconsts": self.cond_consts, "body_nconsts": self.body_consts}
        return list(while_p.bind(*operands, cond_jaxpr=self.cond, body_jaxpr=self.body, **counts))

    def as_functions(
        self, operands: Leaves, rule: Rule = jaxprs.bind
    ) -> tuple[Callable, Callable, Leaves]:
        """The `cond`, `body` and `init` that `lax.while_loop` would take for this loop."""
        of_cond, of_body, init = self.split(operands)
        return (
            lambda carry: jaxprs.evaluate(self.cond, [*of_cond, *carry], rule)[0],
            lambda carry: jaxprs.evaluate(self.body, [*of_body, *carry], rule),
            init,
        )

    def as_a_scan(self) -> TracedScan:
        """A scan of two steps of this body, so that the analysis of a scan's step serves here
        too."""
        return TracedScan(self.body, self.body_consts, len(self.body.out_avals), 2, False)

    @property
    def is_batched(self) -> bool:
        """Whether `vmap` has given its test a flag for each element of a batch."""
        return bool(self.cond.out_avals[0].shape)

    @property
    def diverging_axes(self) -> frozenset[str]:
        """Inside `shard_map`, the axes along which devices may take different numbers of steps."""
        return avals.varying_axes(self.cond.out_avals[0])

    @property
    def is_counted(self) -> bool:
        """Whether the number of its steps depends on no float, as in a `fori_loop`."""
        cond, body = self.cond.jaxpr, self.body.jaxpr
        tested = jaxprs.inputs_read(cond, [True])[self.cond_consts :]
        # The test reads some of the carry, which the body makes from some more, and so on.
        while True:
            made_from = jaxprs.inputs_read(body, tested)[self.body_consts :]
            if (more := [a or b for a, b in zip(tested, made_from, strict=True)]) == tested:
                break
            tested = more

        def reads_a_float(eqn: core.JaxprEqn) -> bool:
            return any(avals.differentiable(atom.aval) for atom in eqn.invars)

        # Pruning keeps a call with an effect, such as a `jax.debug.print` of a float.
        def decides(eqn: core.JaxprEqn) -> bool:
            return bool(eqn.outvars) and reads_a_float(eqn)

        return not kinds.holds(decides, jaxprs.pruned(cond), jaxprs.pruned(body, tested))


@dataclass(frozen=True)
class TracedCheckpoint:
    """A call of `jax.checkpoint`, in either of JAX's two implementations."""

    jaxpr: core.Jaxpr | core.ClosedJaxpr
    policy: Callable[..., bool] | None
    prevent_cse: bool | tuple[bool, ...]

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "TracedCheckpoint | None":
        """The checkpoint that an equation is.

        None for any other, and for one in a backward pass, whose barrier must stay.
        """
        if kinds.is_remat3_checkpoint(eqn):
            params = eqn.params["_prim"].params
        elif kinds.is_checkpoint(eqn) and not eqn.params["differentiated"]:
            params = eqn.params
        else:
            return None
        return cls(params["jaxpr"], params["policy"], params.get("prevent_cse", True))


def shardings(jit: core.JaxprEqn) -> dict[str, list[jax.sharding.Sharding | None]]:
    """Its `in_shardings` and `out_shardings`, for each side on which any was given."""
    sides = {
        side: [s if isinstance(s, jax.sharding.Sharding) else None for s in jit.params[side]]
        for side in ("in_shardings", "out_shardings")
    }
    return {side: given for side, given in sides.items() if any(given)}


def inlining_jits(eqn: core.JaxprEqn, args: Leaves, otherwise: Rule = jaxprs.bind) -> Leaves:
    """A rule for `jaxprs.evaluate`, after which the equations of jitted functions lie open."""
    if kinds.is_jit(eqn) and not shardings(eqn):
        with jaxprs.in_its_precision(eqn):
            rule = partial(inlining_jits, otherwise=otherwise)
            return jaxprs.evaluate(eqn.params["jaxpr"], args, rule)
    return otherwise(eqn, args)


def with_jits_inlined(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jaxprs.retraced(lambda *args: jaxprs.evaluate(jaxpr, args, inlining_jits), jaxpr)


def primal_program(eqn: core.JaxprEqn, args: Leaves) -> core.ClosedJaxpr:
    """What an equation with derivative rules computes. It closes over `args`, and has no input."""
    if kinds.is_high_level(eqn):
        return jax.make_jaxpr(lambda: list(eqn.primitive.to_lojax(*args, **eqn.params)))()
    if "call_jaxpr" in eqn.params:
        return jax.make_jaxpr(lambda: jaxprs.evaluate(eqn.params["call_jaxpr"], args))()
    return jax.make_jaxpr(lambda: list(eqn.primitive.impl(*args, **eqn.params)))()


def parts_run_on(platform: str, eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """Its inner jaxprs. Of a `lax.platform_dependent`, only the branch for that platform."""
    parts = jaxprs.inner_jaxprs(eqn)
    if not kinds.is_choice_of_platform(eqn):
        return parts
    # The default branch, if there is one, is the last, and names no platform.
    pairs = zip(parts, eqn.params["branches_platforms"], strict=True)
    return [part for part, names in pairs if names is None or platform in names][:1]


def intercepted(loop: Callable[[], T], instead: Rule) -> T:
    """The result of one of JAX's loops, which traces the body, while `instead` runs it."""
    traced, shape = jax.make_jaxpr(lambda: loop(), return_shape=True)()
    if sum(map(kinds.is_loop, traced.jaxpr.eqns)) != 1:
        raise NotImplementedError(
            f"loopcost does not recognize the loop that JAX {jax.__version__} has traced, as "
            f"{', '.join(str(eqn.primitive) for eqn in traced.jaxpr.eqns)}; upgrade loopcost"
        )

    def rule(eqn: core.JaxprEqn, args: Leaves) -> Leaves:
        return (instead if kinds.is_loop(eqn) else jaxprs.bind)(eqn, args)

    out = jaxprs.evaluate(traced, [], rule)
    # An output that forwards an input may be a constant of the trace, and so not yet an array.
    out = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in out]
    return jax.tree.unflatten(jax.tree.structure(shape), out)


def intercepted_under(
    vmap: Vmap, loop: Callable[[Leaves], Leaves], operands: Leaves, axes: Axes, instead: Rule
) -> tuple[Leaves, Axes]:
    """As `intercepted`, in a batching rule: JAX batches its own loop, and `instead` runs the
    result."""
    out_axes: list[int | None] = []

    def batched() -> Leaves:
        out, out_axes[:] = vmap.apply(loop, operands, axes)
        return out

    return intercepted(batched, instead), out_axes
