"""A loss for `--loop examples/my_loop.py:build`, and for `your_loop.ipynb`: a small RNN."""

import jax
import jax.numpy as jnp


def loss(weights, inputs):
    def step(h, x):
        h = jnp.tanh(weights @ h + x)
        return h, jnp.mean(h**2)

    return jax.lax.scan(step, jnp.zeros(32), inputs)[1].mean()


def build():
    weights = 0.1 * jnp.cos(jnp.arange(32 * 32)).reshape(32, 32)
    inputs = jnp.sin(jnp.arange(2000 * 32)).reshape(2000, 32)
    return loss, (weights, inputs)
