"""A short sort, by comparing every pair."""

import jax
import jax.numpy as jnp
from jax import lax


def sort(*operands: jax.Array, num_keys: int) -> list[jax.Array]:
    """As `lax.sort` of vectors: stable, with NaN last, and a complex key by its real part first."""
    places = lax.iota("int32", len(operands[0]))
    keys = [
        part
        for key in operands[:num_keys]
        for part in ((key.real, key.imag) if jnp.iscomplexobj(key) else (key,))
    ]
    precedes = places[:, None] < places
    for key in reversed(keys):
        a, b = key[:, None], key
        is_less = (a < b) | (jnp.isnan(b) & ~jnp.isnan(a))
        is_equal = (a == b) | (jnp.isnan(b) & jnp.isnan(a))
        precedes = is_less | (is_equal & precedes)
    ranks = precedes.sum(0, dtype="int32")
    sources = jnp.where(ranks[:, None] == places, places[:, None], 0).sum(0, dtype="int32")
    return [
        x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in operands
    ]
