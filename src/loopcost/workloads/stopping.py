"""Loops that decide when to stop, and stock JAX's way to differentiate one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from loopcost.workloads.loop import Loop, gradient_of
from loopcost.workloads.recurrent import random_array

Carry = TypeVar("Carry")
While = Callable[..., tuple]
"""A function that is called as `loopcost.while_loop` is, with `max_steps`."""


def scan_to_the_bound(
    cond: Callable[[Carry], jax.Array],
    body: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int,
    checkpoint: int = 0,
) -> Carry:
    """Stock JAX's early stop: a trip for every step of the bound, and `cond` skips the work."""

    def step(carry: Carry, _: None) -> tuple[Carry, None]:
        return lax.cond(cond(carry), body, lambda carry: carry, carry), None

    return lax.scan(jax.checkpoint(step) if checkpoint else step, init, length=max_steps)[0]


def adaptive_ode(bound: int, share: float, width: int = 128) -> Loop:
    """Heun's method with step-size control on a ring of oscillators, until an end time.

    The ring soon turns at a steady rate, so the steps taken grow in proportion to that time.
    """

    def loss(loop: While, frequencies: jax.Array, phases: jax.Array, end: jax.Array) -> tuple:
        def rate(t: jax.Array, y: jax.Array) -> jax.Array:
            return frequencies * jnp.cos(t) - y + 0.5 * jnp.sin(jnp.roll(y, 1) - y)

        def step(state: tuple) -> tuple:
            steps, t, dt, y = state
            first = rate(t, y)
            second = rate(t + dt, y + dt * first)
            error = lax.stop_gradient(dt * jnp.sqrt(jnp.mean((second - first) ** 2))) / 1e-2
            is_accepted = error < 1
            y = jnp.where(is_accepted, y + dt * (first + second) / 2, y)
            growth = jnp.clip(0.9 / jnp.sqrt(error), 0.5, 2)
            return steps + 1, jnp.where(is_accepted, t + dt, t), dt * growth, y

        start = jnp.int32(0), jnp.float32(0), jnp.float32(0.05), phases
        steps, _, _, y = loop(lambda state: state[1] < end, step, start, max_steps=bound)
        return jnp.mean(y**2), steps

    end = jnp.float32(0.135 * share * bound)
    return gradient_of(loss, random_array(0, width), random_array(1, width), end, has_aux=True)


def fixed_point(bound: int, share: float, width: int = 128, batch: int = 8) -> Loop:
    loss, args = fixed_point_loss(bound, share, width, batch)
    return gradient_of(loss, *args, has_aux=True)


def fixed_point_loss(
    bound: int, share: float, width: int, batch: int
) -> tuple[Callable[..., tuple], tuple[jax.Array, ...]]:
    """A damped iteration towards z = tanh(zW + x), until it has all but stopped moving.

    The damping is set by the bound, and the tolerance by the share of it to be taken.
    """
    damping = 4 / bound

    def loss(loop: While, weights: jax.Array, x: jax.Array, tolerance: jax.Array) -> tuple:
        def step(state: tuple) -> tuple:
            steps, z, _ = state
            residual = jnp.tanh(z @ weights + x) - z
            size = lax.stop_gradient(jnp.sqrt(jnp.mean(residual**2)))
            return steps + 1, z + damping * residual, size / first_size

        first_size = jnp.sqrt(jnp.mean(jnp.tanh(x) ** 2))
        start = jnp.int32(0), jnp.zeros_like(x), jnp.float32(1)
        steps, z, _ = loop(lambda state: state[2] > tolerance, step, start, max_steps=bound)
        return jnp.mean(z**2), steps

    weights = random_array(0, width, width, scale=0.3 / width**0.5)
    tolerance = jnp.exp(jnp.float32(-4 * share))
    return loss, (weights, random_array(1, batch, width), tolerance)
