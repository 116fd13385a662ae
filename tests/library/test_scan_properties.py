"""Bodies put together at random from what has gone wrong before, against `lax.scan`."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import least_named, temp_bytes

import loopcost

WIDTH = 32
INGREDIENTS = [
    "weights in the carry", "ring buffer", "tape", "ignored norm", "clock", "keys", "stencil",
    "forwarded x", "output head", "cond", "custom rule", "running statistic", "linear",
    "scaled weights", "cast weights", "rule on a weight", "inner checkpoint", "frozen encoder",
    "derived field", "every state", "inner scan",
]  # fmt: skip
OPTIONS = [
    {"checkpoint": "step", "unroll": 3},
    {"checkpoint": "nested", "block": 2},
    {"checkpoint": "binomial", "slots": 3},
    {"checkpoint": "binomial", "hoist": True},
    {"hoist": True},
    {"hoist": True, "unroll": 2, "block": 5},
    {"hoist": True, "checkpoint": "none"},
    {"checkpoint": "none", "unroll": 2},
]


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
            drive += jax.checkpoint(lambda d: jnp.sin(d[:, None] * jnp.arange(20.0)).mean(1))(drive)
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


def random_gradient(seed, without=()):
    """A function from a scan to a jitted gradient, its arguments, a generator, and a tolerance."""
    rng = np.random.default_rng(seed)
    parts = {name for name in INGREDIENTS if rng.random() < 0.25} - set(without)
    shapes = (WIDTH, WIDTH), (WIDTH,), (rng.choice([2, 17, 96, 211]), WIDTH)
    args = [rng.normal(size=shape).astype("float32") / 10 for shape in shapes]
    wrt, reverse = [(0,), (1,), (2,), (0, 1, 2)][rng.integers(4)], bool(rng.integers(2))
    print(sorted(parts), len(args[2]), wrt)

    def gradient(scan):
        return jax.jit(jax.value_and_grad(partial(loss, parts, reverse, scan), wrt))

    # Where a cotangent is cast, a change in its last bit can move it by a bit of the narrow type.
    return gradient, args, rng, 2e-2 if "cast weights" in parts else 2e-4


def checkpointed(f, *args, **options):
    return lax.scan(jax.checkpoint(f), *args, **options)


def assert_same_but_for_rounding(found, expected, share):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= share * np.linalg.norm(b) + 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_the_gradient_is_the_same_and_the_default_is_never_larger(seed):
    gradient, args, rng, rounding = random_gradient(seed)
    options = OPTIONS[rng.integers(len(OPTIONS))]
    plain, default = gradient(lax.scan), gradient(loopcost.scan)
    for ours in (default, gradient(partial(loopcost.scan, **options))):
        assert_same_but_for_rounding(ours(*args), plain(*args), rounding)
    stock = min(temp_bytes(plain, *args), temp_bytes(gradient(checkpointed), *args))
    assert temp_bytes(default, *args) <= 1.1 * stock


@pytest.mark.parametrize("seed", range(300, 306))
def test_the_least_is_true_and_every_larger_limit_holds(seed):
    # An output that is only an input never enters the loop, so what the loss does with it is the
    # rest of the step, which no limit covers.
    gradient, args, rng, rounding = random_gradient(seed, without=["forwarded x"])
    options = [{}, {}, {"unroll": 3}, {"hoist": True}, {"block": 2}][rng.integers(5)]

    def within(limit):
        return gradient(partial(loopcost.scan, memory=limit, **options))

    least = least_named(lambda: temp_bytes(within(1), *args))
    for limit in (least, int(least * 40 ** rng.random())):
        with warnings.catch_warnings(action="error"):
            assert temp_bytes(within(limit), *args) <= limit
    assert_same_but_for_rounding(within(limit)(*args), gradient(lax.scan)(*args), rounding)
