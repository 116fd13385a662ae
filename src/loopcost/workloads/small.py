"""Six loops that people have reported trouble with, each reduced to its shape."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from loopcost.workloads.loop import Loop, Scan, gradient_of
from loopcost.workloads.recurrent import random_array


def scalar_map(n: int) -> Loop:
    """The logistic map with every state kept: nothing but loop. After jax-ml/jax#40101."""

    def orbit(scan: Scan, rate: jax.Array, start: jax.Array) -> jax.Array:
        return scan(lambda x, _: (rate * x * (1 - x),) * 2, start, None, length=n)[1]

    # At this rate the orbit settles into a cycle, so rounding differences do not grow.
    args = (jnp.float32(3.2), jnp.float32(0.1))
    return Loop(lambda scan: lambda *args: orbit(scan, *args), args)


def many_leaves(n: int) -> Loop:
    """A dictionary of 60 Python floats as the carry. After jax-ml/jax#40150."""

    def loss(scan: Scan, decay: jax.Array, inflow: jax.Array) -> jax.Array:
        def step(stocks: dict[str, jax.Array], x: jax.Array) -> Any:
            return {name: decay * stock + x for name, stock in stocks.items()}, None

        stocks, _ = scan(step, {f"stock{i}": i / 60 for i in range(60)}, inflow)
        return jnp.stack(list(stocks.values())).mean()

    return gradient_of(loss, jnp.float32(0.99), random_array(0, n))


def layer_stack(n: int) -> Loop:
    """Residual layers, whose weights are the `xs` and dwarf the carry. After jax-ml/jax#13356."""

    def loss(scan: Scan, layers: jax.Array, batch: jax.Array) -> jax.Array:
        h, _ = scan(lambda h, w: (h + jnp.tanh(h @ w) / n**0.5, None), batch, layers)
        return jnp.mean(h**2)

    return gradient_of(loss, random_array(0, n, 128, 128, scale=0.09), random_array(1, 16, 128))


def noisy_walk(n: int) -> Loop:
    """A typed PRNG key and an integer counter in the carry. After jax-ml/jax#7024."""

    def loss(scan: Scan, pull: jax.Array, key: jax.Array) -> jax.Array:
        def step(walker: Any, _: None) -> Any:
            position, key, count = walker
            key, subkey = jax.random.split(key)
            kick = jax.random.normal(subkey, position.shape) / jnp.sqrt(count + 1)
            return (position - pull * position + kick, key, count + 1), None

        (position, _, _), _ = scan(step, (jnp.zeros(16), key, 0), None, length=n)
        return jnp.mean(position**2)

    return gradient_of(loss, jnp.float32(0.05), jax.random.key(0))


def wave(n: int) -> Loop:
    """Two large fields, a cheap step, one probe value kept. After patrick-kidger/diffrax#274."""

    def loss(scan: Scan, speed: jax.Array, pulse: jax.Array) -> jax.Array:
        def step(fields: Any, _: None) -> Any:
            before, now = fields
            curvature = jnp.roll(now, 1) - 2 * now + jnp.roll(now, -1)
            return (now, 2 * now - before + speed**2 * curvature), now[16]

        return jnp.mean(scan(step, (pulse, pulse), None, length=n)[1] ** 2)

    return gradient_of(loss, jnp.full(8192, 0.5, jnp.float32), random_array(0, 8192))


def row_updates(n: int) -> Loop:
    """One row of a large table is rewritten at each step. After jax-ml/jax#17640."""

    def loss(scan: Scan, gain: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
        def step(table: jax.Array, row: jax.Array) -> Any:
            return table.at[row].set(jnp.tanh(gain * table[row])), None

        return jnp.mean(scan(step, table, rows)[0] ** 2)

    return gradient_of(
        loss, 1 + random_array(0, 16, scale=0.1), random_array(1, 512, 16), jnp.arange(n) * 7 % 512
    )


LOOPS: dict[str, Callable[[int], Loop]] = {
    build.__name__: build
    for build in (scalar_map, many_leaves, layer_stack, noisy_walk, wave, row_updates)
}


def simulate(rate: jax.Array, u: jax.Array, frames: int, steps: int) -> jax.Array:
    """A ring that reacts and diffuses, as a library would write it: a scan of scans."""

    def step(u: jax.Array, _: None) -> tuple[jax.Array, None]:
        return u + 0.01 * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u + jnp.sin(rate * u)), None

    def frame(u: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        u, _ = jax.lax.scan(step, u, length=steps)
        return u, jnp.mean(u**2)

    return jax.lax.scan(frame, u, length=frames)[1].mean()
