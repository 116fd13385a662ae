"""QR by Householder reflections, with the signs that LAPACK's `geqrf` gives."""

import jax
import jax.numpy as jnp

from loopcost._jax import avals
from loopcost.fusing.algebra.columns import ColumnLoop, Index, index_in, row_and_column_indices

Factors = tuple[jax.Array, jax.Array]


def qr(loop: ColumnLoop, a: jax.Array, *, full_matrices: bool) -> list[jax.Array]:
    row, column = row_and_column_indices(a)
    rows = row[:, 0]

    def reflect(j: Index, factors: Factors) -> Factors:
        q, r = factors
        x = jnp.where(rows >= j, index_in(r, j, axis=1), 0)
        v, tau, beta = _reflection(x, index_in(x, j), rows > j)
        v = jnp.where(rows == j, 1, v)
        # Masks, and not the zeros of `v`, keep a NaN out of the finished parts of `r`.
        along = jnp.where(row >= j, jnp.conj(v)[:, None] * r, 0).sum(0)
        rest = jnp.where(column > j, r - jnp.conj(tau) * v[:, None] * along, 0)
        rest = jnp.where((row == j) & (column == j), beta, rest)
        reflected = q - tau * (q * v).sum(1)[:, None] * jnp.conj(v)
        return jnp.where(rows >= j, reflected, q), jnp.where((row >= j) & (column >= j), rest, r)

    identity = avals.varying_like(a, jnp.eye(len(a), dtype=a.dtype))
    q, r = loop(min(a.shape), reflect, (identity, a))
    kept = len(a) if full_matrices else min(a.shape)
    return [q[:, :kept], r[:kept]]


def _reflection(
    x: jax.Array, alpha: jax.Array, is_below: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`v`, `tau` and `beta` of the reflection I - conj(tau) v v^H, as LAPACK's `larfg` gives them.

    It takes `x` to `beta` in the place of its pivot `alpha`, and to zero below. The caller must
    set `v` to 1 at the pivot.
    """
    # Scaled, since in float32 the square of 1e20 overflows, and that of 1e-25 is zero.
    scale = abs(x).max()
    length = scale * jnp.sqrt(jnp.square(abs(x) / scale).sum())
    needs_none = ~(is_below & (x != 0)).any() & (alpha.imag == 0)
    beta = jnp.where(needs_none, alpha.real, -jnp.copysign(length, alpha.real))
    v = jnp.where(is_below & ~needs_none, x / (alpha - beta), 0)
    return v, jnp.where(needs_none, 0, (beta - alpha) / beta), beta
