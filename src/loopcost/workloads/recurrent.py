"""Long loops with small bodies: recurrent networks and an ODE solver."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopcost.workloads.loop import Loop, Scan, gradient_of


def random_array(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape, np.float32))


def rnn(n: int, width: int) -> Loop:
    """An Elman network over n inputs, with a loss at every step."""

    def loss(scan: Scan, weights: Any, inputs: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = jnp.tanh(weights["hidden"] @ h + weights["input"] @ x + weights["bias"])
            return h, jnp.mean(h * h)

        return scan(step, jnp.zeros(width), inputs)[1].mean()

    weights = {
        "hidden": random_array(0, width, width, scale=0.8 / width**0.5),
        "input": random_array(1, width, 8, scale=0.3),
        "bias": random_array(2, width, scale=0.1),
    }
    return gradient_of(loss, weights, random_array(3, n, 8))


def batched_rnn(n: int, width: int = 512, batch: int = 8) -> Loop:
    """The same network on a batch, so that each step is a small matrix product."""

    def loss(scan: Scan, weights: Any, inputs: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = jnp.tanh(h @ weights["hidden"] + x @ weights["input"] + weights["bias"])
            return h, jnp.mean(h * h)

        return scan(step, jnp.zeros((batch, width)), inputs)[1].mean()

    weights = {
        "hidden": random_array(0, width, width, scale=0.8 / width**0.5),
        "input": random_array(1, 8, width, scale=0.3),
        "bias": random_array(2, width, scale=0.1),
    }
    return gradient_of(loss, weights, random_array(3, n, batch, 8))


def gru(n: int, width: int = 128, batch: int = 8, features: int = 32) -> Loop:
    """A gated recurrent unit, with an output head and a cross-entropy at every step."""

    def loss(scan: Scan, weights: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        def step(h: jax.Array, example: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, label = example
            given = jnp.split(x @ weights["input"] + weights["bias"], 3, axis=-1)
            held = jnp.split(h @ weights["hidden"], 3, axis=-1)
            reset, update = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
            h = update * h + (1 - update) * jnp.tanh(given[2] + reset * held[2])
            scores = jax.nn.log_softmax(h @ weights["head"])
            return h, -(scores * jax.nn.one_hot(label, features)).sum(-1).mean()

        return scan(step, jnp.zeros((batch, width)), (inputs, labels))[1].mean()

    weights = {
        "input": random_array(0, features, 3 * width, scale=features**-0.5),
        "hidden": random_array(1, width, 3 * width, scale=width**-0.5),
        "bias": random_array(2, 3 * width, scale=0.1),
        "head": random_array(3, width, features, scale=width**-0.5),
    }
    labels = jnp.arange(n * batch).reshape(n, batch) * 7 % features
    return gradient_of(loss, weights, random_array(4, n, batch, features), labels)


def mlp(n: int, width: int = 256, batch: int = 512) -> Loop:
    """One residual block of two layers, applied n times: a step saves many times its carry."""

    def loss(scan: Scan, weights: Any, h: jax.Array) -> jax.Array:
        def step(h: jax.Array, _: None) -> tuple[jax.Array, None]:
            return h + jax.nn.gelu(h @ weights[0]) @ weights[1] / n, None

        return jnp.mean(scan(step, h, None, length=n)[0] ** 2)

    shapes = (width, 4 * width), (4 * width, width)
    weights = [random_array(i, *shape, scale=shape[0] ** -0.5) for i, shape in enumerate(shapes)]
    return gradient_of(loss, weights, random_array(2, batch, width))


def ode(n: int, width: int) -> Loop:
    """Euler steps of a ring of coupled oscillators, differentiated in their frequencies."""

    def loss(scan: Scan, frequencies: jax.Array, phases: jax.Array) -> jax.Array:
        def step(y: jax.Array, _: None) -> Any:
            return y + (frequencies + jnp.sin(jnp.roll(y, 1) - y)) / n, None

        return jnp.mean(scan(step, phases, None, length=n)[0] ** 2)

    return gradient_of(loss, random_array(0, width), random_array(1, width))


def five_deep(n: int) -> Loop:
    """Five scans of n steps, each inside the last. It is traced, and never run."""

    def loss(scan: Scan, rate: jax.Array, h: jax.Array) -> jax.Array:
        def level(depth: int, h: jax.Array) -> jax.Array:
            if depth == 0:
                return jnp.sin(rate * h)
            return scan(lambda h, _: (level(depth - 1, h), None), h, None, length=n)[0]

        return level(5, h).sum()

    return gradient_of(loss, jnp.float32(0.5), random_array(0, 200))


def thousand_leaves(n: int) -> Loop:
    """A carry of a thousand small arrays. It is traced, and never run."""

    def loss(scan: Scan, rate: jax.Array, inputs: jax.Array) -> jax.Array:
        def step(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], None]:
            return [jnp.sin(rate * leaf + x) for leaf in leaves], None

        return jnp.stack(scan(step, [jnp.ones(4)] * 1000, inputs)[0]).sum()

    return gradient_of(loss, jnp.float32(0.5), random_array(0, n))
