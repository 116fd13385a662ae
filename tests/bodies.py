"""A scan's body, put together from ingredients that are each easy to get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH = 32
INGREDIENTS = [
    "weights in the carry", "ring buffer", "tape", "ignored norm", "clock", "keys", "stencil",
    "forwarded x", "output head", "cond", "custom rule", "running statistic", "linear",
    "scaled weights", "cast weights", "rule on a weight", "inner checkpoint", "frozen encoder",
    "derived field", "every state", "inner scan",
]  # fmt: skip


@jax.custom_vjp
def clipped(h):
    return h


clipped.defvjp(lambda h: (h, None), lambda _, ct: (jnp.clip(ct, -0.05, 0.05),))


def loss(parts, reverse, scan, w, h, xs):
    def step(c, given):
        (x, i), c, y = given, dict(c), {}
        weights = c["w"] if "weights in the carry" in parts else w
        if "scaled weights" in parts:
            weights = weights / jnp.sqrt(1 + (weights**2).sum(0))
        if "cast weights" in parts:
            weights = weights.astype("bfloat16").astype("float32")
        if "rule on a weight" in parts:
            weights = clipped(weights)
        drive = weights @ c["h"] + x
        if "frozen encoder" in parts:
            drive += jax.nn.relu(lax.stop_gradient(x)[:, None] * jnp.arange(200.0)).mean(1) / 100
        if "inner checkpoint" in parts:
            drive += jax.checkpoint(lambda d: jnp.sin(d[:, None] * jnp.arange(20.0) / 20).mean(1))(
                drive
            )
        if "inner scan" in parts:
            drive = scan(lambda d, _: (jnp.sin(d), None), drive, length=12)[0]
        if "derived field" in parts:
            c["derived"] = jnp.tanh(jnp.outer(drive, drive))
            drive += 0.1 * c["derived"].mean(0)
        if "ring buffer" in parts:
            drive += 0.1 * c["ring"][(i + 1) % 64]
            c["ring"] = c["ring"].at[i % 64].set(c["h"])
        if "tape" in parts:
            c["tape"] = c["tape"].at[i].set(c["h"])
        if "clock" in parts:
            drive, c["t"] = drive + 0.1 * jnp.sqrt(c["t"]), c["t"] + 0.01
        if "keys" in parts:
            c["key"], key = jax.random.split(c["key"])
            drive += 0.1 * jax.random.normal(key, x.shape)
        if "stencil" in parts:
            drive += 0.1 * (jnp.roll(c["h"], 1) - jnp.roll(c["h"], -1))
        if "cond" in parts:
            drive = lax.cond(i % 2 == 0, jnp.sin, jnp.negative, drive)
        if "running statistic" in parts:
            drive += 0.01 * lax.stop_gradient(c["scale"])
            c["scale"] = jnp.linalg.norm(0 * drive)
        c["h"] = 0.5 * drive if "linear" in parts else jnp.tanh(drive)
        if "custom rule" in parts:
            c["h"] = clipped(c["h"])
        if "ignored norm" in parts:
            c["norm"] = jnp.linalg.norm(0 * c["h"])
        if "forwarded x" in parts:
            y["x"] = x
        if "output head" in parts:
            y["score"] = jax.nn.logsumexp(w @ c["h"])
        if "every state" in parts:
            y["state"] = jnp.sin(c["h"])
        return c, y

    init = {"h": h, "w": w, "t": 0.0, "norm": 0.0, "scale": 0.0, "key": jax.random.key(0)}
    init |= {"ring": jnp.ones((64, WIDTH)), "tape": jnp.zeros_like(xs), "derived": 0 * w}
    c, ys = scan(step, init, (xs, jnp.arange(len(xs))), reverse=reverse)
    return c["h"].sum() + c["tape"].mean() + sum((y**2).mean() for y in ys.values())


def assert_same_but_for_rounding(found, expected, share):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float64(a) - b) <= share * np.linalg.norm(np.float64(b)) + 1e-6


def rounding_of(parts):
    """Where a cotangent is cast, a change in its last bit can move it by one of the narrow type."""
    return 2e-2 if "cast weights" in parts else 2e-4
