"""Neither a mesh nor `disable_jit` is an obstacle to a batched while loop, or to a scan."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import assert_close

import loopcost

ROWS = np.array([[1.0, 2], [0.1, 0], [9, 1], [-2, 1]], "float32")
EXPLICIT = (jax.sharding.AxisType.Explicit,)


def shrink(loop, w, x):
    return loop(lambda h: jnp.abs(h).max() > 0.5, lambda h: 0.7 * jnp.tanh(w * h), x).sum()


def batched(w, xs, loop=loopcost.while_loop):
    return jax.vmap(partial(shrink, loop, w))(xs)


@pytest.fixture(scope="module")
def expected():
    with jax.disable_jit():
        return jax.grad(lambda w: sum(shrink(lax.while_loop, w, x) for x in ROWS))(1.1)


def test_with_scan_inside_a_vmap_in_a_shard_map(expected):
    def loss(w, xs):
        one = loopcost.with_scan(partial(shrink, lax.while_loop), while_loop=loopcost.while_loop)
        local = jax.vmap(one, (None, 0))
        return jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))(w, xs).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        gradient = jax.jit(jax.grad(loss))
        assert_close(gradient(np.float32(1.1), jax.device_put(ROWS, P("d"))), expected)


def test_a_python_float_under_a_vmap_over_an_explicit_mesh(expected):
    with jax.set_mesh(jax.make_mesh((4,), ("d",), EXPLICIT)):
        gradient = jax.jit(jax.grad(lambda w, xs: batched(w, xs).sum()))
        assert_close(gradient(1.1, jax.device_put(ROWS, P("d"))), expected)


def test_a_gradient_under_vmap_with_jit_disabled(expected):
    with jax.disable_jit():
        assert_close(jax.grad(lambda w: batched(w, ROWS).sum())(1.1), expected)


def test_a_carry_that_starts_the_same_on_devices_that_stop_apart():
    def local(w, n):
        return loopcost.while_loop(
            lambda c: c[0].max() < n[0], lambda c: (c[0] + 1, w * c[1]), (0, w)
        )[1]

    def loss(w, counts):
        mapped = jax.shard_map(lambda *a: local(*a)[None], in_specs=(P(), P("d")), out_specs=P("d"))
        return mapped(w, counts).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        found = jax.jit(jax.grad(loss))(np.float32(2), jax.device_put(np.array([1, 2]), P("d")))
    assert float(found) == 2 * 2 + 3 * 2**2


def by_while_loop(f, init, xs):
    def step(held):
        return held[0] + 1, f(held[1], xs[held[0]])[0]

    return loopcost.while_loop(lambda held: held[0] < len(xs), step, (0, init))[1], None


def fused(f, init, xs):
    return loopcost.fuse(partial(lax.scan, lambda s, x: f(s, x * jnp.sort(jnp.ones(3)))))(init, xs)


@pytest.mark.parametrize(
    "scan", [partial(loopcost.scan, checkpoint="binomial"), loopcost.scan, by_while_loop, fused]
)
def test_a_loop_that_adds_up_unreduced_gradients(scan):
    """From JAX 0.12.1 that is a high-level type, which each of our primitives has to lower."""

    def total(scan, w, xs):
        shared = jax.reshard(w, P(reduced={"d"}))

        def gradient(x):
            return jax.grad(lambda w: jnp.sin(x @ w).sum())(shared)

        summed, _ = scan(lambda s, x: (s + gradient(x), None), gradient(xs[0]), xs)
        return jax.reshard(summed, P())

    with jax.set_mesh(jax.make_mesh((2,), ("d",), EXPLICIT)):
        w = jax.device_put(np.eye(3, dtype="float32"), P())
        xs = jax.device_put(np.ones((9, 2, 3), "float32"), P(None, "d"))
        assert_close(*(jax.jit(partial(total, one))(w, xs) for one in (scan, lax.scan)))


def printing(h):
    jax.debug.callback(lambda _: None, h)
    return h


def with_an_inner_loop(h):
    return lax.while_loop(lambda h: h.max() > 20, lambda h: h / 2, h)


@pytest.mark.parametrize(
    ("inside", "spec"), [(printing, P()), (with_an_inner_loop, P()), (lambda h: h, P("d"))]
)
def test_around_a_vmap_it_refuses_a_gradient_that_might_be_nan(inside, spec):
    def padded(w, x):
        def step(held):
            return held[0] + 1, inside(held[1] + jnp.sqrt(w * x))

        return lax.while_loop(lambda held: held[0] < x, step, (0 * x, 0 * x))[1]

    def gradient(batched):
        return jax.jit(jax.grad(lambda w, xs: batched(w, xs).sum()))(np.float32(1), xs)

    wrap = partial(loopcost.with_scan, while_loop=loopcost.while_loop)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), EXPLICIT)):
        xs = jax.device_put(np.array([1, 4, 0, 0], "float32"), spec)
        with pytest.raises(ValueError, match="inside the vmap"):
            gradient(wrap(jax.vmap(padded, (None, 0))))
        assert float(gradient(jax.vmap(wrap(padded), (None, 0)))) == pytest.approx(0.5 + 4)
