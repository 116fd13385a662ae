"""Forward flash attention (Dao et al., arXiv:2205.14135): a loop whose carry is all real work."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from loopcost.loops.fori_loop import fori_loop
from loopcost.workloads.backends import triton_params

BLOCK, HEAD = 64, 64


def flash_attention(unroll: int, interpret: bool) -> Callable[..., jax.Array]:
    """A function of q, k and v, each of shape (batch, T, 64). One step takes one block of keys."""

    def kernel(q_ref: Any, k_ref: Any, v_ref: Any, out_ref: Any) -> None:
        q = q_ref[...]

        def step(j: jax.Array, running: Any) -> Any:
            weighted, peak, mass = running
            keys = pl.ds(j * BLOCK, BLOCK)
            scores = _dot(q, k_ref[keys, :].T) / math.sqrt(HEAD)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            fade, p = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak[:, None])
            weighted = weighted * fade[:, None] + _dot(p.astype(q.dtype), v_ref[keys, :])
            return weighted, new_peak, mass * fade + p.sum(axis=1)

        zeros = jnp.zeros(BLOCK, jnp.float32)
        start = (jnp.zeros((BLOCK, HEAD), jnp.float32), zeros - jnp.inf, zeros)
        weighted, _, mass = fori_loop(0, k_ref.shape[0] // BLOCK, step, start, unroll=unroll)
        out_ref[...] = (weighted / mass[:, None]).astype(out_ref.dtype)

    def launch(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        batch, T, _ = q.shape
        if T % BLOCK:
            raise ValueError(f"T must be a multiple of {BLOCK}, not {T}")
        queries = pl.BlockSpec((None, BLOCK, HEAD), lambda i, b: (b, i, 0))
        everything = pl.BlockSpec((None, T, HEAD), lambda i, b: (b, 0, 0))
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
            grid=(T // BLOCK, batch),
            in_specs=[queries, everything, everything],
            out_specs=queries,
            compiler_params=triton_params(interpret, num_warps=4, num_stages=2),
            interpret=interpret,
        )(q, k, v)

    return launch


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def reference(q: jax.Array, k: jax.Array, v: jax.Array, implementation: Any = "xla") -> jax.Array:
    heads = (x[:, :, None] for x in (q, k, v))
    return jax.nn.dot_product_attention(*heads, implementation=implementation)[:, :, 0]
