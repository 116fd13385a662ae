"""`memory=` is kept, and `hoist` and `unroll` change the program as they promise to."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, least_named, temp_bytes

import loopcost
from loopcost._jax import versions
from loopcost.workloads import recurrent, small


def held(loop, scan):
    return temp_bytes(loop.make_step(scan), *loop.args)


@pytest.mark.parametrize("share", [1.5, 0.5, 0.1, 0.03])
@pytest.mark.parametrize("make", [partial(recurrent.mlp, 97, 32, 128), partial(small.wave, 500)])
def test_the_limit_is_kept_and_the_gradient_is_the_same(make, share):
    loop = make()
    limit = share * held(loop, lax.scan)
    ours = jax.jit(loop.make_step(partial(loopcost.scan, memory=limit)))
    assert 0.4 * limit < temp_bytes(ours, *loop.args) <= limit
    assert_close(ours(*loop.args), jax.jit(loop.make_step(lax.scan))(*loop.args), rtol=2e-2)


@pytest.mark.parametrize(("share", "most"), [(1.5, 1), (0.5, 1.7)])
def test_forward_passes(share, most):
    calls = []

    def loss(scan, h):
        def step(h, _):
            jax.debug.callback(lambda _: calls.append(1), h[0])
            return jnp.sin(jnp.tanh(h)), None

        return scan(step, h, length=400)[0].sum()

    h = jnp.ones(512)
    limit = share * temp_bytes(jax.grad(partial(loss, lax.scan)), h)
    jax.block_until_ready(jax.jit(jax.grad(partial(loss, partial(loopcost.scan, memory=limit))))(h))
    jax.effects_barrier()
    assert 400 <= len(calls) <= most * 400


@pytest.mark.parametrize("options", [{}, {"checkpoint": "nested"}, {"hoist": True}], ids=str)
def test_a_limit_that_cannot_be_met_names_one_that_can(options):
    loop = recurrent.mlp(97, 32, 128)
    least = least_named(lambda: held(loop, partial(loopcost.scan, memory="1 kB", **options)))
    assert held(loop, partial(loopcost.scan, memory=least, **options)) <= least
    with pytest.raises(ValueError, match="the least"):
        held(loop, partial(loopcost.scan, memory=least - 1, **options))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jacfwd,
        lambda f: lambda w, xs: jax.vmap(jax.grad(f, (0, 1)), (None, 0))(w, jnp.stack([xs, -xs])),
        lambda f: jax.grad(lambda w, xs: jax.vmap(f, (0, None))(jnp.stack([w, -w]), xs).sum()),
        jax.hessian,
    ],
)
def test_hoisting_changes_only_rounding(transform):
    def loss(scan, w, xs):
        def step(h, given):
            x, key = given
            h = jnp.tanh(w @ h + h @ w + jnp.sin(x @ w) + jax.random.normal(key, x.shape))
            return h, jnp.cos(w @ h)

        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(xs))
        return scan(step, jnp.ones(3), (xs, keys), reverse=True)[1].sum()

    args = recurrent.random_array(0, 3, 3, scale=0.3), recurrent.random_array(1, 23, 3)
    scans = partial(loopcost.scan, hoist=True, unroll=2), lax.scan
    assert_close(*(jax.jit(transform(partial(loss, scan)))(*args) for scan in scans), rtol=2e-3)


def test_hoisting_batches_a_chunks_inputs_and_is_a_no_op_where_nothing_can_move():
    loop = recurrent.gru(36, 8, 2, 4)
    hlo = jax.jit(loop.make_step(partial(loopcost.scan, hoist=True))).lower(*loop.args).as_text()
    assert re.search(r"dot_general.*tensor<6x2x4xf32>, tensor<4x24xf32>", hlo)

    def program(**options):
        def loss(h):
            return loopcost.scan(lambda h, _: (jnp.sin(h), None), h, length=99, **options)[0]

        return str(jax.make_jaxpr(jax.grad(loss))(1.0))

    assert program(hoist=True) == program()


@pytest.mark.skipif(not versions.BARRIERS_HOLD, reason="needs JAX 0.11")
def test_an_unrolled_stencil_grows_no_faster_than_its_steps():
    loop = small.wave(64)

    def size(scan):
        return jax.jit(loop.make_step(scan)).lower(*loop.args).compile().as_text().count("\n")

    ours = size(partial(loopcost.scan, checkpoint="none", unroll=8))
    assert ours < 8 * size(lax.scan) and 1.5 * ours < size(partial(lax.scan, unroll=8))
