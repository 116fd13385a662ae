"""Loops on which each of the three promises is easy to break."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from support import assert_close, least_named, temp_bytes

import loopcost

hoisted = partial(loopcost.scan, hoist=True)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def held(loss, scan, *args):
    return temp_bytes(jax.grad(partial(loss, scan)), *args)


def within(limit, **options):
    return partial(loopcost.scan, memory=limit, **options)


def checkpointed(f, *args, **options):
    return lax.scan(jax.checkpoint(f), *args, **options)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -1, 1),))


@pytest.mark.parametrize(
    ("term", "x", "gradient"),
    [
        (lambda w, x: clipped(w) * x, 0.5, 50),
        (lambda w, x: w.astype("float16") * x.astype("float16"), 1e4, 1e6),
        (jax.checkpoint(lambda w, x: w.astype("float16") * x.astype("float16")), 1e4, 1e6),
    ],
    ids=["a backward rule", "a cast", "a cast inside a call"],
)
def test_hoisted_a_weights_gradient_is_still_taken_step_by_step(term, x, gradient):
    def loss(w):
        return hoisted(lambda h, x: (h + term(w, x), None), jnp.float32(0), jnp.full(100, x))[0]

    assert float(jax.grad(loss)(jnp.float32(1))) == pytest.approx(gradient)


def test_hoisted_a_callback_that_reads_nothing_is_called_at_each_step():
    calls = []

    def draw(_):
        calls.append(None)
        return np.float32(len(calls))

    def total(scan):
        calls.clear()
        step = lambda h, x: (h + jnp.sin(x) + jax.pure_callback(draw, shaped(), 0.0), None)  # noqa: E731
        return scan(step, 0.0, jnp.ones(16))[0].block_until_ready()

    assert_close(total(hoisted), total(lax.scan))


def test_what_vmap_cannot_batch_stays_and_a_chunk_stays_a_loop():
    def loss(scan, w):
        def step(h, x):
            return jnp.tanh(x + lax.ragged_dot(h, w, jnp.array([1, 3]))), None

        return scan(step, jnp.ones((4, 3)), jnp.ones((64, 4, 3)))[0].sum()

    w, in_chunks = jnp.full((2, 3, 3), 0.1), partial(hoisted, block=32)
    assert_close(*(jax.grad(partial(loss, scan))(w) for scan in (in_chunks, lax.scan)))
    assert jax.jit(partial(loss, in_chunks)).lower(w).as_text().count("stablehlo.tanh") <= 2


def own_checkpoint(scan, w, xs):
    def step(h, x):
        return jnp.tanh(jax.nn.gelu(h @ w[0]) @ w[1] + x), None

    return scan(jax.checkpoint(step), xs[0], xs)[0].sum()


MLP = shaped(32, 512), shaped(512, 32)


def test_the_bodys_own_checkpoint_holds_under_a_limit_and_with_a_remainder():
    assert held(own_checkpoint, within(6_000_000), MLP, shaped(400, 128, 32)) <= 6_000_000
    plain, *ours = (
        held(own_checkpoint, partial(scan, unroll=2), MLP, shaped(13, 128, 32))
        for scan in (lax.scan, loopcost.scan, partial(loopcost.scan, checkpoint="none"))
    )
    assert max(ours) <= 1.1 * plain


def test_outputs_that_alone_break_a_limit_warn_unless_they_are_seen_to_be_dropped():
    def loss(scan, rates):
        return scan(lambda u, _: (jnp.tanh(rates * u),) * 2, jnp.ones(1024), None, 400)[0].sum()

    with pytest.warns(UserWarning, match="only if the loss drops its stacked outputs"):
        assert held(loss, within(800_000), shaped(1024)) <= 800_000
    seen = loopcost.with_scan(partial(loss, lax.scan), within(800_000))
    with warnings.catch_warnings(action="error"):
        assert temp_bytes(jax.grad(seen), shaped(1024)) <= 800_000


@pytest.mark.parametrize("rule", [lambda w: w, clipped], ids=["plain", "with a custom rule"])
def test_nested_scans_share_a_limit(rule):
    def frames(scan, w):
        def frame(u, _):
            return lax.scan(lambda u, _: (jnp.sin(rule(w) * u), None), u, length=40)[0], u.mean()

        return loopcost.with_scan(
            lambda: lax.scan(frame, jnp.ones(1024), length=40)[1].sum(), scan
        )()

    least = least_named(lambda: held(frames, within(1000), shaped()))
    for limit in (least, 3 * least, 20 * least):
        assert held(frames, within(limit), shaped()) <= limit
    assert_close(
        *(jax.jit(jax.grad(partial(frames, s)))(1.0) for s in (within(3 * least), lax.scan))
    )


def unread_carry(scan, w):
    def step(state, _):
        derived = jnp.tanh(jnp.sin(w @ state[0]))
        return (state[0] + 0.01 * derived @ w, derived), None

    return scan(step, (jnp.ones(4), jnp.zeros(2048)), None, 60)[0][0].sum()


def mapped(scan, w):
    return (
        scan(lambda _, x: (None, jnp.tanh(w @ jnp.sin(x))), None, jnp.ones((101, 4)))[1] ** 2
    ).sum()


@pytest.mark.parametrize("loss", [unread_carry, mapped])
def test_the_default_is_no_larger_than_either_stock_line(loss):
    ours, *stock = (held(loss, s, shaped(2048, 4)) for s in (loopcost.scan, lax.scan, checkpointed))
    assert ours <= 1.1 * min(stock)


@pytest.mark.parametrize("checkpoint", [None, "binomial"])
def test_a_check_fires_and_leaves_the_gradient_alone_under_strict_promotion(checkpoint):
    def checked(scan, w, last):
        def step(h, x):
            checkify.check(x < 2, "too large")
            return jnp.tanh(w * h + x), None

        return checkify.checkify(
            lambda: scan(step, jnp.ones(64), jnp.linspace(0, last, 300))[0].sum()
        )()

    ours = partial(loopcost.scan, checkpoint=checkpoint)
    with jax.numpy_dtype_promotion("strict"):
        gradients = [jax.grad(lambda w, s=s: checked(s, w, 1.0)[1])(0.5) for s in (ours, lax.scan)]
    assert_close(*gradients)
    assert (
        checked(ours, 0.5, 1.0)[0].get() is None and "too large" in checked(ours, 0.5, 3.0)[0].get()
    )


def test_a_backward_rule_that_logs_to_a_ref():
    watch = jax.custom_vjp(lambda total, h: h)

    def log(total, cotangent):
        total[...] += jnp.abs(cotangent)
        return None, cotangent

    watch.defvjp(lambda total, h: (h, total), log)

    def logged(scan):
        total = jax.new_ref(jnp.float32(0))

        def loss(w):
            return scan(lambda h, _: (jnp.sin(w * watch(total, h)), None), w, length=6)[0]

        return jax.grad(loss)(0.9), total[...]

    with pytest.warns(UserWarning, match="a ref"):
        assert_close(logged(loopcost.scan), logged(lax.scan))
