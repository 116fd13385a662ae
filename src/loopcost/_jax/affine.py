"""Whether a scan's step is affine in its carry, as `h = a * h + x` is."""

from jax.extend import core
from jax.extend.core import primitives as p

from loopcost._jax import avals, jaxprs, traced
from loopcost._jax.traced import TracedScan

_LINEAR = (
    p.add_p, p.add_jaxvals_p, p.sub_p, p.neg_p, p.reduce_sum_p, p.transpose_p, p.reshape_p,
    p.squeeze_p, p.broadcast_in_dim_p, p.slice_p, p.concatenate_p, p.pad_p,
    p.convert_element_type_p,
)  # fmt: skip


def is_affine(scan: core.JaxprEqn) -> bool:
    loop = TracedScan.of(scan)
    flat = traced.with_jits_inlined(loop.body)
    is_a_carry = [place < loop.carries for place in range(len(flat.jaxpr.outvars))]
    step = jaxprs.pruned(flat.jaxpr, is_a_carry)
    # A counter is known beforehand, so the step may do as it likes with that.
    from_the_carry = {v for v in loop.split(step.invars).carry if avals.differentiable(v.aval)}
    for eqn in step.eqns:
        reads = [isinstance(atom, core.Var) and atom in from_the_carry for atom in eqn.invars]
        if any(reads):
            if not _is_linear(eqn, reads):
                return False
            from_the_carry.update(eqn.outvars)
    return bool(from_the_carry.intersection(jaxprs.variables(step.outvars)))


def _is_linear(eqn: core.JaxprEqn, reads_the_carry: list[bool]) -> bool:
    if eqn.primitive in (p.mul_p, p.dot_general_p):
        return not all(reads_the_carry)
    if eqn.primitive is p.div_p:
        return not reads_the_carry[1]
    is_to_floats = all(avals.differentiable(var.aval) for var in eqn.outvars)
    return is_to_floats and eqn.primitive in (*_LINEAR, p.select_n_p)
