"""A limit that is accepted holds, and one that can be met is accepted.

The table covers each ingredient. `LOOPCOST_SEEDS=0:200` adds bodies drawn at random.
"""

import os
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bodies import INGREDIENTS, WIDTH, assert_same_but_for_rounding, loss, rounding_of
from jax import lax
from support import least_named, temp_bytes

import loopcost


def by_while_loop(f, init, xs=None, length=None, reverse=False, *, memory, unroll=1):
    """A scan with no outputs, by `loopcost.while_loop`."""
    length = length or len(jax.tree.leaves(xs)[0])

    def body(held):
        i, carry = held
        x = jax.tree.map(lambda rows: rows[length - 1 - i if reverse else i], xs)
        return i + 1, f(carry, x)[0]

    options = {"memory": memory, "unroll": unroll}
    return loopcost.while_loop(lambda held: held[0] < length, body, (0, init), **options)[1], {}


SCAN, WHILE = loopcost.scan, by_while_loop
W, H, XS = (0,), (1,), (2,)
TABLE = [
    (SCAN, {}, 211, W, ["weights in the carry", "ring buffer", "clock", "output head"]),
    (SCAN, {}, 96, W + H + XS, ["tape", "ignored norm", "keys", "every state"]),
    (SCAN, {"unroll": 3}, 211, H, ["stencil", "cond", "running statistic", "scaled weights"]),
    (SCAN, {"hoist": True}, 96, W + XS, ["linear", "cast weights", "frozen encoder"]),
    (SCAN, {"block": 2}, 211, W, ["custom rule", "rule on a weight", "derived field"]),
    (SCAN, {}, 96, W + H, ["inner scan", "inner checkpoint"]),
    (WHILE, {}, 211, W + H, ["ring buffer", "keys", "cond", "derived field", "custom rule"]),
    (WHILE, {"unroll": 3}, 96, W + XS, ["stencil", "inner checkpoint", "scaled weights"]),
    (WHILE, {}, 96, W, ["inner scan", "tape", "frozen encoder"]),
]
# An output that is only an input never enters the loop, so what the loss does with it is the rest
# of the step, which no limit covers.
COVERED = [name for name in INGREDIENTS if name != "forwarded x"]


def drawn(seed):
    rng = np.random.default_rng(seed)
    parts = [name for name in COVERED if rng.random() < 0.25]
    loop, options, *_ = TABLE[rng.integers(len(TABLE))]
    varied = [W, H, XS, W + H + XS][rng.integers(4)]
    return pytest.param(loop, options, rng.choice([17, 96, 211]), varied, parts, id=f"seed {seed}")


FURTHER = [drawn(s) for s in range(*map(int, os.environ.get("LOOPCOST_SEEDS", "0").split(":")))]


def test_the_table_has_every_ingredient():
    assert {name for *_, parts in TABLE for name in parts} == set(COVERED)


@pytest.mark.parametrize(("loop", "options", "length", "varied", "parts"), TABLE + FURTHER)
def test_the_least_is_true_and_a_larger_limit_holds(loop, options, length, varied, parts):
    if jax.config.jax_remat3:
        # Its checkpoint pulls zeros back through an unused carry, which is NaN in stock JAX too.
        parts = [name for name in parts if name not in ("ignored norm", "running statistic")]
    rng = np.random.default_rng([length, len(parts)])
    shapes = (WIDTH, WIDTH), (WIDTH,), (length, WIDTH)
    args = [rng.normal(size=shape).astype("float32") / 10 for shape in shapes]

    def gradient(scan):
        return jax.jit(jax.value_and_grad(partial(loss, parts, length == 96, scan), varied))

    def within(limit):
        return gradient(partial(loop, memory=limit, **options)).lower(*args).compile()

    def stock(*args, **kwargs):
        carry, ys = lax.scan(*args, **kwargs)
        return carry, ys if loop is SCAN else {}

    # The gradient of `xs` belongs to the rest of the step.
    allowance = args[2].nbytes if 2 in varied else 0
    least = least_named(lambda: within(1))
    for limit in (least, int(least * 20 ** rng.random())):
        with warnings.catch_warnings(action="error"):
            compiled = within(limit)
        assert compiled.memory_analysis().temp_size_in_bytes <= limit + allowance
    assert_same_but_for_rounding(compiled(*args), gradient(stock)(*args), rounding_of(parts))


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def costly_test(memory, w, h):
    def is_far(h):
        gram = h @ h.T
        return jnp.abs(jnp.cumsum(gram, 0) - gram.T).max() > 1e-3

    return loopcost.while_loop(is_far, lambda h: jnp.tanh(h * w), h, memory=memory).sum()


def noisy(loop, memory, w, h):
    def step(h, i):
        return h * w + h * jax.random.normal(
            jax.random.fold_in(jax.random.key(0), i), h.shape
        ), None

    return loop(step, h, jnp.arange(200), memory=memory)[0].sum()


def recurrence(loop, memory, w, h):
    h, _ = loop(lambda h, _: (jnp.tanh(h * w), None), h, None, 200, memory=memory)
    return h.astype("float32").sum()


def shots(memory, speed):
    def shot(source):
        start = jnp.full_like(speed, source)
        return lax.scan(lambda u, _: (jnp.sin(speed * u), None), start, length=3000)[0].sum()

    limited = partial(loopcost.scan, memory=memory)
    return loopcost.with_scan(lambda: lax.map(shot, jnp.arange(8.0)).sum(), limited)()


NARROW = shaped(4096, dtype="bfloat16")
CASES = {
    "the work of cond": (costly_test, shaped(), shaped(512, 8)),
    "noise in a scan": (partial(noisy, SCAN), shaped(), shaped(4096)),
    "noise in a while loop": (partial(noisy, WHILE), shaped(), shaped(4096)),
    "bfloat16 in a scan": (partial(recurrence, SCAN), NARROW, NARROW),
    "bfloat16 in a while loop": (partial(recurrence, WHILE), NARROW, NARROW),
    "shots around a long scan": (shots, shaped(10_000)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_least_is_true_and_not_far_above_what_is_held(name):
    function, *args = CASES[name]

    def held(limit):
        return temp_bytes(jax.grad(partial(function, limit)), *args)

    least = least_named(lambda: held(1))
    assert least / 5 < held(least) <= least < 10_000_000
    assert held(10 * least) <= 10 * least


@pytest.mark.parametrize("loop", [SCAN, WHILE])
def test_a_limit_is_for_one_element_of_a_vmap_around_the_loop(loop):
    def held(limit):
        batch = jax.vmap(partial(recurrence, loop, limit), (None, 0))
        return temp_bytes(jax.grad(lambda *args: batch(*args).sum()), shaped(512), shaped(8, 512))

    least = least_named(lambda: held(1))
    assert least < held(least) <= 8 * least
