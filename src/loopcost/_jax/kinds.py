"""What kind of thing an equation is.

Where JAX exports a primitive, it is matched as that object, so one that JAX removes is an error at
import. The others are matched by name.
"""

from collections.abc import Callable, Iterable

import jax
from jax.extend import core
from jax.extend.core import primitives as p

from loopcost._jax import avals, jaxprs

Kind = Callable[[core.JaxprEqn], bool]


def _kind(*primitives: core.Primitive | str) -> Kind:
    chosen = frozenset(primitives)
    return lambda eqn: eqn.primitive in chosen or eqn.primitive.name in chosen


def _high_level(*names: str) -> Kind:
    """The kind for some of JAX's high-level primitives, which share one equation that holds an
    object."""
    return lambda eqn: type(eqn.params.get("_prim")).__name__ in names


is_scan, is_while, is_cond = _kind(p.scan_p), _kind(p.while_p), _kind(p.cond_p)
is_loop = _kind(p.scan_p, p.while_p)
is_jit, is_plain_call = _kind(p.jit_p), _kind(p.closed_call_p, "eval_jaxpr")
is_shard_map = _kind("shard_map")
is_checkpoint, is_remat3_checkpoint = _kind(p.remat_p), _high_level("RematTraced")


def is_any_checkpoint(eqn: core.JaxprEqn) -> bool:
    return is_checkpoint(eqn) or is_remat3_checkpoint(eqn)


is_high_level = _kind("call_hi_primitive")
is_high_level_numpy = _high_level("SearchSorted", "Nonzero", "Ldexp", "Frexp")
"""Whether it is a function of `jax.numpy` whose rules are those of its own equations."""
is_custom_jvp = _kind(p.custom_jvp_call_p)
is_callback = _kind("debug_print", "debug_callback", "pure_callback", "io_callback")
is_product, is_transpose = _kind(p.dot_general_p), _kind(p.transpose_p)
turns_pivots_to_a_permutation = _kind("lu_pivots_to_permutation")
is_convolution = _kind(p.conv_general_dilated_p)
updates_in_place = _kind(p.dynamic_update_slice_p, p.scatter_p, p.scatter_add_p)
is_sum_of_cotangents = _kind(p.add_jaxvals_p)
is_cast = _kind(p.convert_element_type_p)
is_cast_to_varying = _kind("pvary")
draws_random_bits = _kind(p.random_bits_p, p.random_split_p, p.random_fold_in_p)
ends_a_fusion = _kind(
    p.scatter_p, p.scatter_add_p, p.argmax_p, p.argmin_p, p.random_bits_p, p.random_split_p
)
"""Whether XLA gives it a GPU kernel of its own, as a rule."""
is_opaque = _kind(
    "pure_callback", "ffi_call", "pallas_call", "custom_partitioning", "call_hi_primitive",
    "linear_map", p.custom_lin_p,
)  # fmt: skip
"""Whether an equation does what no jaxpr describes, or differentiates in a way that none does."""
_is_fusible = _kind(
    p.add_p, p.add_jaxvals_p, p.sub_p, p.mul_p, p.div_p, p.neg_p, p.max_p, p.min_p, p.select_n_p,
    p.integer_pow_p, p.square_p, p.tanh_p, p.exp_p, p.log_p, p.logistic_p, p.sin_p, p.cos_p,
    p.sqrt_p, p.rsqrt_p, p.convert_element_type_p, p.lt_p, p.le_p, p.gt_p, p.ge_p, p.eq_p, p.ne_p,
    p.and_p, p.or_p, p.not_p, p.slice_p, "split", p.pad_p, p.concatenate_p, p.reshape_p,
    p.squeeze_p, p.broadcast_in_dim_p,
)  # fmt: skip
runs_a_python_rule = _kind(p.custom_lin_p, "linear_map", "linear_solve")
"""Whether an equation's work is a Python function that is yet to be traced, as a backward rule's
is, or a solve's by Lineax."""
_has_rules_of_its_own = _kind(
    p.custom_jvp_call_p, p.custom_vjp_call_p, p.linear_solve_p, "loopcost_loop"
)
_is_marked_by_fuse = _kind("loopcost_fuse")
_is_custom_vjp = _kind(p.custom_vjp_call_p, "call_hi_primitive")
_uses_the_devices_generator = _kind(p.rng_bit_generator_p, p.rng_uniform_p)

_SAFE_TO_REPLAY = ("DebugEffect", "OrderedDebugEffect", "NamedAxisEffect", "ErrorEffect")
_MOST_IN_A_FUSION = 8
"""A jitted function of fewer fusible equations and one output, as `jnp.roll` is, counts as one."""


def is_fusible(eqn: core.JaxprEqn) -> bool:
    """Whether XLA fuses it into what reads it, as it does work on elements and slicing."""
    if not is_jit(eqn):
        return _is_fusible(eqn)
    (inner,) = jaxprs.inner_jaxprs(eqn)
    is_small = len(inner.outvars) == 1 and len(inner.eqns) < _MOST_IN_A_FUSION
    return is_small and all(map(is_fusible, inner.eqns))


def may_be_a_custom_vjp(eqn: core.JaxprEqn) -> bool:
    """Whether it may have a rule for reverse mode alone, as any unknown high-level primitive
    may."""
    is_known = is_remat3_checkpoint(eqn) or _high_level("CheckpointName")(eqn)
    return _is_custom_vjp(eqn) and not is_known


def has_a_custom_rule(eqn: core.JaxprEqn) -> bool:
    """Whether its derivative may differ from that of its jaxpr. A mark of `fuse` may hide such."""
    has_one = is_custom_jvp(eqn) or may_be_a_custom_vjp(eqn) or eqn.primitive is p.linear_solve_p
    return has_one or _is_marked_by_fuse(eqn)


def has_custom_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether it cannot be rebuilt from its jaxpr. Unlike `has_a_custom_rule` it counts our own
    loops and backward rules, and no mark."""
    return _has_rules_of_its_own(eqn) or runs_a_python_rule(eqn)


def only_holds_others(eqn: core.JaxprEqn) -> bool:
    """Whether all of its work is that of the jaxprs that it holds, as a loop's or a call's is."""
    holders = is_loop, is_cond, is_jit, is_plain_call, is_checkpoint, is_custom_jvp
    return any(kind(eqn) for kind in holders)


def has_a_batch_or_odd_type(eqn: core.JaxprEqn) -> bool:
    """Whether it is a product that is batched, or is not wholly in float32 or in float64."""
    if not is_product(eqn):
        return False
    dtypes = {str(avals.dtype_of(atom.aval)) for atom in (*eqn.invars, *eqn.outvars)}
    _, (batch, _) = eqn.params["dimension_numbers"]
    return bool(batch) or dtypes not in ({"float32"}, {"float64"})


def is_recomputation(eqn: core.JaxprEqn) -> bool:
    return is_checkpoint(eqn) and eqn.params["differentiated"]


def is_choice_of_platform(eqn: core.JaxprEqn) -> bool:
    return "branches_platforms" in eqn.params


def uses_rbg(eqn: core.JaxprEqn) -> bool:
    """Whether it uses the `rbg` generator, which under `vmap` draws all from the first element's
    key."""
    has_such_a_key = any("rbg" in str(getattr(var.aval, "dtype", "")) for var in eqn.invars)
    return has_such_a_key or _uses_the_devices_generator(eqn)


def fetches_a_row(primitive: core.Primitive, operand_is_xs: bool) -> bool:
    """Whether it may be half of `xs[i]`, which is a slice and then a squeeze that costs nothing."""
    return primitive is p.squeeze_p or (primitive is p.dynamic_slice_p and operand_is_xs)


def holds(kind: Kind, *closed: core.Jaxpr | core.ClosedJaxpr) -> bool:
    """Whether any of these jaxprs has such an equation, at any depth."""
    eqns = [eqn for jaxpr in closed for eqn in jaxprs.opened(jaxpr)[0].eqns]
    return any(map(kind, jaxprs.equations(eqns)))


def axes_summed_over(jaxpr: core.Jaxpr) -> frozenset[str]:
    """The axes of a mesh over which a `psum` makes a value invariant, as a cast's gradient does."""
    sums = filter(_kind("psum_invariant"), jaxprs.equations(jaxpr.eqns))
    return frozenset(axis for eqn in sums for axis in eqn.params["axes"])


def may_have_checkpoints(body: core.ClosedJaxpr) -> bool:
    """Whether a body has a checkpoint, or a loop that may be ours and get some once it is
    differentiated."""
    return holds(is_any_checkpoint, body) or holds(is_loop, body)


def _effects(parts: Iterable[core.ClosedJaxpr | core.JaxprEqn]) -> list[str]:
    return sorted(type(effect).__name__ for part in parts for effect in part.effects)


def _inputs(part: core.ClosedJaxpr | core.JaxprEqn) -> list[jax.core.AbstractValue]:
    return [atom.aval for atom in part.invars] if isinstance(part, core.JaxprEqn) else part.in_avals


def has_checks(part: core.ClosedJaxpr | core.JaxprEqn) -> bool:
    return "ErrorEffect" in _effects([part])


def has_collectives(body: core.ClosedJaxpr) -> bool:
    return "NamedAxisEffect" in _effects([body])


def unrepeatable(*closed: core.ClosedJaxpr | core.JaxprEqn) -> str | None:
    """In words, an effect of these that must not happen twice. None if all can be replayed."""
    # A ref that only a backward rule writes to shows as no effect yet.
    if any(isinstance(aval, jax.ref.AbstractRef) for part in closed for aval in _inputs(part)):
        return "a ref"
    for name in _effects(closed):
        if any(word in name for word in ("Read", "Write", "Accum", "Mutable")):
            return "a ref"
        if name not in _SAFE_TO_REPLAY:
            return "an io_callback" if "IO" in name else f"an effect ({name})"
    return None


def name_of(eqn: core.JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name
