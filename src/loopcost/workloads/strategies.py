"""The scans that the study compares with ours. Each is called as `lax.scan` is."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import scan as equinox_scan
from jax import lax

from loopcost.workloads.loop import Scan


def _length(xs: Any, length: int | None) -> int:
    return len(jax.tree.leaves(xs)[0]) if length is None else length


def python_loop(
    f: Any,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    barrier: int = 0,
    checkpoint: int = 0,
) -> Any:
    """A scan as a Python loop. With `barrier`, XLA may not fuse one step with the next."""
    step = jax.checkpoint(f) if checkpoint else f
    carry, ys = init, []
    for i in range(_length(xs, length)):
        carry = lax.optimization_barrier(carry) if barrier else carry
        carry, y = step(carry, jax.tree.map(lambda leaf, i=i: leaf[i], xs))
        ys.append(y)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys)


def two_levels(
    f: Any, init: Any, xs: Any = None, length: int | None = None, *, unroll: int = 1
) -> Any:
    """A scan of checkpointed scans, as people write it by hand (jax-ml/jax#2139).

    The length is split into the two factors that are closest to its root.
    """
    length = _length(xs, length)
    inner = next(k for k in range(math.isqrt(length), 0, -1) if length % k == 0)
    chunks = jax.tree.map(lambda x: x.reshape(length // inner, inner, *x.shape[1:]), xs)
    chunk = jax.checkpoint(partial(lax.scan, f, length=inner, unroll=unroll))
    carry, ys = lax.scan(chunk, init, chunks, length // inner)
    return carry, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)


def equinox(
    f: Any,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    checkpoints: int | None = None,
    checkpoint: int = 0,
    inner: int = 1,
) -> Any:
    """Equinox's checkpointed scan. `inner` is its maintainer's Python loop inside the body.

    Steps that `inner` does not divide are left to a second scan.
    """
    step = jax.checkpoint(f, prevent_cse=inner > 1) if checkpoint else f
    scan = partial(equinox_scan, kind="checkpointed", checkpoints=checkpoints)
    length = _length(xs, length)
    inner = min(inner, length)
    if inner == 1:
        return scan(step, init, xs, length)
    chunks, rest = divmod(length, inner)
    whole = chunks * inner
    grouped = jax.tree.map(lambda x: x[:whole].reshape(chunks, inner, *x.shape[1:]), xs)
    carry, ys = scan(partial(python_loop, step, length=inner), init, grouped, chunks)
    ys = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), ys)
    if rest:
        carry, last = scan(step, carry, jax.tree.map(lambda x: x[whole:], xs), rest)
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, last)
    return carry, ys


def counting(scan: Scan, calls: list[None]) -> Scan:
    """`scan`, adding to `calls` each time that its body is evaluated."""

    def counted(f: Any, init: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def body(carry: Any, x: Any) -> Any:
            jax.debug.callback(
                lambda _: calls.append(None), jnp.ravel(jax.tree.leaves(carry)[0])[0]
            )
            return f(carry, x)

        return scan(body, init, *args, **kwargs)

    return counted


def evaluations(scan: Scan, n: int) -> int:
    """How often the gradient of n steps evaluates the body, found by running a tiny one."""
    calls: list[None] = []

    def loss(h: jax.Array) -> jax.Array:
        return counting(scan, calls)(lambda h, _: (jnp.sin(h), None), h, jnp.arange(n))[0]

    jax.jit(jax.grad(loss))(jnp.float32(1)).block_until_ready()
    jax.effects_barrier()
    return len(calls)
