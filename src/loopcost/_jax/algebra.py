"""Equations of linear algebra, read only if everything that they say is understood."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives as p

from loopcost._jax import avals, gamma

Name = Literal[
    "product", "Cholesky", "triangular solve", "tridiagonal solve", "LU", "QR", "sort", "scatter",
    "gamma function",
]  # fmt: skip

_OF_A_SCATTER = {"update_jaxpr", "update_consts", "dimension_numbers", "mode", "out_sharding"}
_PROMISES_OF_A_SCATTER = {"indices_are_sorted", "unique_indices"}
KNOWN_PARAMETERS: dict[core.Primitive, set[str]] = {
    p.dot_general_p: {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"},
    p.cholesky_p: set(),
    p.triangular_solve_p: {"left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"},
    p.tridiagonal_solve_p: {"perturb_singular"},
    p.lu_p: set(),
    p.qr_p: {"pivoting", "full_matrices", "use_magma"},
    p.sort_p: {"dimension", "is_stable", "num_keys"},
    p.scatter_p: _OF_A_SCATTER | _PROMISES_OF_A_SCATTER,
    p.scatter_add_p: _OF_A_SCATTER | _PROMISES_OF_A_SCATTER,
}
"""An equation with any other parameter, which a newer JAX may bring, is left as it is."""
_NAMES: dict[core.Primitive, Name] = {
    p.dot_general_p: "product",
    p.cholesky_p: "Cholesky",
    p.triangular_solve_p: "triangular solve",
    p.tridiagonal_solve_p: "tridiagonal solve",
    p.lu_p: "LU",
    p.qr_p: "QR",
    p.sort_p: "sort",
    p.scatter_p: "scatter",
    p.scatter_add_p: "scatter",
}


class TracedAlgebra(NamedTuple):
    name: Name
    shapes: list[tuple[int, ...]]
    """The shapes of its operands."""
    options: Mapping[str, Any]
    """Its parameters, as the keywords of the function in `fusing/algebra/` that writes it out."""
    is_complex: bool = False


def read(eqn: core.JaxprEqn) -> TracedAlgebra | None:
    """What an equation of linear algebra does.

    It is None for any other equation, and for one that plain arithmetic would not reproduce.
    """
    if gamma.is_a_call(eqn) and _is_plain(eqn.invars[0].aval):
        options = {"function": gamma.plain_form_of(eqn)}
        return TracedAlgebra("gamma function", [avals.shape_of(eqn.invars[0].aval)], options)
    name = _NAMES.get(eqn.primitive)
    if name is None or not eqn.params.keys() <= KNOWN_PARAMETERS[eqn.primitive]:
        return None
    if not all(_is_plain(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    found = _options(name, eqn)
    shapes = [avals.shape_of(atom.aval) for atom in eqn.invars]
    is_complex = jnp.issubdtype(avals.dtype_of(eqn.outvars[0].aval), jnp.complexfloating)
    return None if found is None else TracedAlgebra(name, shapes, found, is_complex)


def _is_plain(aval: jax.core.AbstractValue) -> bool:
    """Whether it holds numbers on one device. JAX makes no library call for an empty array."""
    shape, dtype = avals.shape_of(aval), avals.dtype_of(aval)
    has_a_size = not any(map(jax.export.is_symbolic_dim, shape)) and math.prod(shape) > 0
    is_a_number = jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool
    return has_a_size and is_a_number and not avals.is_sharded(aval)


def _options(name: Name, eqn: core.JaxprEqn) -> Mapping[str, object] | None:
    params = eqn.params
    if name == "product":
        return _of_a_product(eqn)
    if name == "sort":
        return {"axis": params["dimension"], "num_keys": params["num_keys"]}
    if name == "scatter":
        return _of_a_scatter(eqn)
    lapack_refuses_it = avals.is_narrow_float(eqn.invars[0].aval)
    if lapack_refuses_it or params.get("pivoting") or params.get("perturb_singular"):
        return None
    if name == "QR":
        return {"full_matrices": params["full_matrices"]}
    return params if name == "triangular solve" else {}


def _of_a_product(eqn: core.JaxprEqn) -> Mapping[str, object] | None:
    summed, batch = eqn.params["dimension_numbers"]
    dtypes = [avals.dtype_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars)]
    names_an_algorithm = isinstance(
        eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
    )
    is_of_floats = all(jnp.issubdtype(d, jnp.inexact) and d.itemsize > 1 for d in dtypes)
    if names_an_algorithm or not is_of_floats:
        return None
    return {"summed": summed, "batch": batch, "dtype": dtypes[-1]}


def _of_a_scatter(eqn: core.JaxprEqn) -> Mapping[str, object] | None:
    # `x.at[i].apply(f)` is a plain scatter too, which ignores its updates and calls f.
    if eqn.primitive is p.scatter_p and eqn.params["update_jaxpr"] is not None:
        return None
    return {
        "numbers": eqn.params["dimension_numbers"],
        "clips": eqn.params["mode"] == lax.GatherScatterMode.CLIP,
        "adds": eqn.primitive is p.scatter_add_p,
    }
