"""A call that stays one equation under every transformation, and is rewritten only when lowered.

`fuse` cannot rewrite a loop when it first sees it. A later `grad` adds a backward loop, and a later
`vmap` makes the matrices larger. Differentiating written-out arithmetic would be slow, too. So it
only marks the loop. A mark's derivative, transpose and batch are JAX's own, marked in turn.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
from jax.extend import core, linear_util
from jax.extend.core.primitives import closed_call_p
from jax.extend.mlir import ir
from jax.interpreters import ad, mlir, partial_eval

from loopcost._jax import autodiff, avals, jaxprs
from loopcost._jax.leaves import Leaves, fill, keep_only, present, spread
from loopcost._jax.vmap import Axes, Vmap, define_batching

Output = TypeVar("Output")
PLATFORMS = ("cpu", "cuda")
"""On any other platform, a mark is lowered as the program that it holds."""


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str
    is_one_device: bool = True
    is_each_device_apart: bool = False
    """True inside a `shard_map` over all axes of its mesh."""
    is_exported: bool = False


class Marker(Protocol):
    """What is to become of a marked program. It must be hashable, as a key of JAX's caches."""

    def lowered(self, jaxpr: core.ClosedJaxpr, args: Leaves, target: Target) -> Leaves:
        """The outputs of `jaxpr`, which nothing will transform any more."""

    def before_splitting(self, jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
        """The derivative `jaxpr`, just before JAX splits it into a forward and a backward pass."""


class _Mark(core.Primitive):
    multiple_results = True

    def __str__(self) -> str:
        """From JAX 0.12.2, `checkify` refuses a call that it does not know, and names it so."""
        return "loopcost.fuse"

    def bind(self, *args: object, **params: object) -> Leaves:
        """`checkify` takes any primitive with a `call_jaxpr` for a call, and binds it to that jaxpr
        with its checks added. Running that in place of the mark loses no check."""
        if "subfuns" in params:
            (with_checks,) = cast(Sequence[linear_util.WrappedFun], params["subfuns"])
            return list(with_checks.call_wrapped(*args))
        return list(super().bind(*args, **params))

    def is_high(self, *operands: jax.core.AbstractValue, **_: object) -> bool:
        """Whether JAX must expand it before lowering.

        A high-level primitive inside it is no reason, since its own lowering traces its jaxpr
        again.
        """
        return any(map(avals.is_high_level, operands))

    def to_lojax(self, *args: jax.Array, call_jaxpr: core.ClosedJaxpr, marker: Marker) -> Leaves:
        return jaxprs.evaluate(call_jaxpr, args)


_mark = _Mark("loopcost_fuse")


def marked(function: Callable[[], Output], marker: Marker) -> Output:
    """The result of `function`, computed by one equation whose operands are what it closes over."""
    traced, shape = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, operands = jaxprs.opened(traced)
    env = dict(zip(jaxpr.constvars, operands, strict=True))
    # An output that is only an operand stays outside. An outer scan would else stack it as a
    # residual, although it is the same at every step.
    computed = [var for var in jaxprs.variables(jaxpr.outvars) if var not in env]

    def of_operands(*values: jax.Array) -> Leaves:
        given = dict(zip(jaxpr.constvars, values, strict=True))
        return jaxprs.read(jaxprs.run(jaxpr.eqns, given), computed)

    if jaxpr.eqns:
        with jaxprs.precision_for(var.aval for var in jaxpr.constvars):
            inner = jax.make_jaxpr(of_operands)(*operands)
        out = _mark.bind(*operands, call_jaxpr=inner, marker=marker)
        env.update(zip(computed, out, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shape), jaxprs.read(env, jaxpr.outvars))


def is_mark(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is _mark


def marker_of(mark: core.JaxprEqn) -> Marker:
    return cast(Marker, mark.params["marker"])


def as_lowered(eqn: core.JaxprEqn) -> list[core.ClosedJaxpr]:
    """What a mark becomes on each platform that it may be for. Any other equation gives none."""
    if not is_mark(eqn):
        return []
    platforms = ("cpu",) if avals.tracing_for_a_cpu() else PLATFORMS
    functions = (partial(_lowered, Target(platform), **eqn.params) for platform in platforms)
    return [jaxprs.retraced(function, eqn.params["call_jaxpr"]) for function in functions]


def _unmarked(*args: jax.Array, call_jaxpr: core.ClosedJaxpr, marker: Marker) -> Leaves:
    return jaxprs.evaluate(call_jaxpr, args)


def _lowered(
    target: Target, *args: jax.Array, call_jaxpr: core.ClosedJaxpr, marker: Marker
) -> Leaves:
    return marker.lowered(call_jaxpr, list(args), target)


def _lowering(
    platform: str, context: mlir.LoweringRuleContext, *args: ir.Value, **params: object
) -> Sequence[ir.Value]:
    module = context.module_context
    mesh = getattr(module.axis_context, "mesh", None)
    manual = getattr(module.axis_context, "manual_axes", ())
    target = Target(
        platform,
        is_one_device=getattr(module.axis_context, "num_devices", None) == 1,
        is_each_device_apart=mesh is not None and set(mesh.axis_names) <= set(manual),
        is_exported=module.lowering_parameters.for_export,
    )
    return mlir.lower_fun(partial(_lowered, target))(context, *args, **params)


def _jvp(
    primals: Leaves, tangents: Leaves, call_jaxpr: core.ClosedJaxpr, marker: Marker
) -> tuple[Leaves, Leaves]:
    function = partial(jaxprs.evaluate, call_jaxpr)
    out, found = marked(
        lambda: autodiff.jvp(function, list(primals), autodiff.nonzero(tangents)), marker
    )
    return out, fill(found, (ad.Zero(jax.typeof(leaf).to_tangent_aval()) for leaf in out))


class _PartialEvalTrace(Protocol):
    def default_process_primitive(
        self, primitive: core.Primitive, operands: Leaves, params: dict[str, object]
    ) -> Leaves: ...


def _split(
    trace: _PartialEvalTrace,
    *tracers: partial_eval.JaxprTracer,
    call_jaxpr: core.ClosedJaxpr,
    marker: Marker,
) -> Leaves:
    """Partial evaluation: one mark for the forward pass, and one for what needs the tangents."""
    unknown = [tracer for tracer in tracers if not tracer.pval.is_known()]
    if not unknown:
        params = {"call_jaxpr": call_jaxpr, "marker": marker}
        return trace.default_process_primitive(_mark, list(tracers), params)
    whole, staged = marker.before_splitting(call_jaxpr), []

    def forward_pass() -> tuple[Leaves, Leaves]:
        function = linear_util.wrap_init(
            lambda *args: jaxprs.evaluate(whole, args), debug_info=whole.jaxpr.debug_info
        )
        rest, out, residuals = partial_eval.trace_to_jaxpr_nounits(
            function, [tracer.pval for tracer in tracers], instantiate=False
        )
        staged.append(jaxprs.opened(rest)[0])
        return [value.get_known() for value in out], list(residuals)

    known, residuals = marked(forward_pass, marker)
    (rest,) = staged
    inputs = [*rest.constvars, *rest.invars]

    def tangent_pass(*values: jax.Array) -> Leaves:
        env = jaxprs.run(rest.eqns, dict(zip(inputs, values, strict=True)))
        return jaxprs.read(env, rest.outvars)

    with jaxprs.precision_for(var.aval for var in inputs):
        later = jax.make_jaxpr(tangent_pass)(*(avals.shaped_like(var.aval) for var in inputs))
    params = {"call_jaxpr": later, "marker": marker}
    found = trace.default_process_primitive(_mark, [*residuals, *unknown], params)
    return fill(known, spread([value is None for value in known], found))


def _transpose(
    cotangents: Leaves, *args: jax.Array, call_jaxpr: core.ClosedJaxpr, marker: Marker
) -> Leaves:
    given = autodiff.nonzero(cotangents)
    is_linear = [ad.is_undefined_primal(arg) for arg in args]
    # A backward rule may index a residual array by a tracer, as odeint's does its times. A literal
    # would reach it as NumPy's, which cannot be, so arrays are traced. Scalars stay as they are,
    # since Equinox's rules branch on theirs in Python.
    is_traced = [not ad.is_undefined_primal(arg) and jax.numpy.ndim(arg) > 0 for arg in args]
    shapes = [avals.shaped_like(arg.aval) for arg in compress(args, is_linear)]

    def transposed(*arrays: jax.Array) -> Leaves:
        residuals = fill(spread(is_traced, list(arrays)), args)

        def function(linear: Leaves) -> Leaves:
            operands = fill(spread(is_linear, linear), residuals)
            return keep_only(present(given), jaxprs.evaluate(call_jaxpr, operands))

        return autodiff.transposed(function, shapes, given)

    return spread(
        is_linear, marked(partial(jax.jit(transposed), *compress(args, is_traced)), marker)
    )


def _batch(
    vmap: Vmap, args: Leaves, axes: Axes, call_jaxpr: core.ClosedJaxpr, marker: Marker
) -> tuple[Leaves, Axes]:
    out_axes: list[int | None] = []

    def batched() -> Leaves:
        out, out_axes[:] = vmap.apply(partial(jaxprs.evaluate, call_jaxpr), args, axes)
        return out

    return marked(batched, marker), out_axes


_mark.def_effectful_abstract_eval(
    lambda *_, call_jaxpr, marker: (call_jaxpr.out_avals, call_jaxpr.effects)
)
_mark.def_impl(_unmarked)
mlir.register_lowering(_mark, mlir.lower_fun(_unmarked))
for _platform in PLATFORMS:
    mlir.register_lowering(_mark, partial(_lowering, _platform), _platform)
ad.primitive_jvps[_mark] = _jvp
ad.primitive_transposes[_mark] = _transpose
define_batching(_mark, _batch)
partial_eval.custom_partial_eval_rules[_mark] = _split
# JAX's rules for pruning a call, and for splitting one under `jax.checkpoint`, keep its primitive.
partial_eval.dce_rules[_mark] = partial_eval.dce_rules[closed_call_p]
_rules_under_a_checkpoint = partial_eval.partial_eval_jaxpr_custom_rules
_rules_under_a_checkpoint[_mark] = _rules_under_a_checkpoint[closed_call_p]
