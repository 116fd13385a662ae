"""The workloads compute what they should, and the checks on them can fail."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from early_stop_code import mean_trips
from jax import lax

import loopcost
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.records import WrongAnswerError
from loopcost.measure.variant import Variant
from loopcost.workloads import (
    attention,
    catalogue,
    halting,
    layered,
    small,
    tile,
    tile_answer,
    transformer,
)
from loopcost.workloads.catalogue import step_of, strategy
from loopcost.workloads.shapes import Shape

FORI, SCALAR = Variant("fori_loop"), Variant("scalar carry")


def run(name, T=512, dtype="float32"):
    x = tile.normal_input((2, T, 64), dtype)
    return x, jax.jit(tile.triton_kernel(tile.program(name), interpret=True))(x)


@pytest.mark.parametrize(
    "name", [*map(Variant, tile.PROGRAMS), Variant("loopcost fori_loop", unroll=3)], ids=str
)
def test_every_tile_program_has_the_closed_form(name):
    assert tile_answer.check(name, *run(name)) == {"overflow": 0}


@pytest.mark.parametrize("wrong", [1.0, np.nan, np.inf])
def test_one_wrong_element_of_the_last_tile_is_found(wrong):
    x, y = run(FORI)
    with pytest.raises(WrongAnswerError, match="tile 3 of row 1"):
        tile_answer.check(FORI, x, y.at[-1, -1, -1].add(wrong))


def test_an_index_off_by_one_is_found_at_the_largest_size():
    x = tile.normal_input((1, 65536, 64), "float32")

    def off_by_one(block, n, spread):
        return spread(lax.fori_loop(1, n + 1, lambda j, total: total + (block.sum() + j), 0.0))

    with pytest.raises(WrongAnswerError):
        tile_answer.check(FORI, x, jax.jit(tile.triton_kernel(off_by_one, True))(x))


@pytest.mark.slow
def test_float16_overflow_is_counted():
    x, y = run(SCALAR, T=32768, dtype="float16")
    share = np.isinf(y[:, ::128, 0]).mean()
    assert 0.5 < share < 1
    assert tile_answer.check(SCALAR, x, y)["overflow"] == pytest.approx(share)


@pytest.mark.parametrize("unroll", [1, 2])
def test_flash_attention(unroll):
    qkv = jax.random.normal(jax.random.key(0), (3, 2, 320, attention.HEAD))
    output = attention.flash_attention(unroll, interpret=True)(*qkv)
    np.testing.assert_allclose(output, attention.reference(*qkv), atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        Variant("Equinox", inner=2),
        Variant("Equinox", inner=9),
        Variant("Python loop", barrier=1),
        Variant("two-level scan"),
    ],
    ids=str,
)
def test_peers_handle_tuples_remainders_and_no_xs(name):
    def loss(scan, xs):
        h, ys = scan(lambda h, x: (jnp.sin(h * x[0] - x[1]), h), jnp.ones(()), (xs, xs**2))
        return scan(lambda h, _: (jnp.cos(h), None), h, None, length=3)[0] + ys @ xs, ys

    agrees = AgreesWithFirst()
    for scan in (lax.scan, strategy(name)):
        output = jax.jit(jax.grad(partial(loss, scan), has_aux=True))(jnp.arange(5.0) / 5)
        assert agrees(output)["error"] < 1e-5


@pytest.mark.parametrize("name", small.LOOPS)
def test_the_small_loops_under_the_default_schedule(name):
    loop, agrees = small.LOOPS[name](21), AgreesWithFirst()
    for scan in map(Variant, ("lax.scan", "loopcost nested")):
        assert agrees(jax.jit(loop.make_step(strategy(scan)))(*loop.args))["error"] < 1e-4


def test_another_tiling_has_its_own_closed_form():
    tiling, x = (
        tile.Tiling(columns=16, block_rows=32, step_rows=8),
        tile.normal_input((2, 64, 16), "float32"),
    )
    y = tile.triton_kernel(tile.program(FORI), True, tiling)(x)
    np.testing.assert_allclose(y[0, 0, 0], 8 * x[0, :32].sum() + 28, rtol=1e-4)
    assert tile_answer.check(FORI, x, y, tiling) == {"overflow": 0}


def test_an_unrolled_gradient_advances_by_whole_trips():
    def loss(w):
        def body(c):
            return c[0] + 1, jnp.sin(w * c[1])

        return loopcost.while_loop(lambda c: c[0] < 1024, body, (0, 0.3), unroll=8)[1]

    forward, _, _, advanced_singly, _, reversed_singly = mean_trips(jax.grad(loss), (0.9,))
    assert (forward, advanced_singly, reversed_singly) == (1024 / 8, 0, 0)


@pytest.mark.parametrize("model", ["one block", "layers", "halting"])
@pytest.mark.slow
def test_the_embeddings_gradient_does_not_saturate_in_bfloat16(model):
    """One sequence, repeated, has the same gradient at any batch."""
    shape = Shape(1, 8, 64, 1, "bfloat16", 2 if model == "layers" else 1)

    def gradient(batch):
        if model == "halting":
            make_step, (weights, tokens) = halting.gradient(shape, share=1)
            step = jax.jit(make_step(strategy(catalogue.UNDER_COND)))
            return step(weights, tokens.repeat(batch, 0))[1].base.embedding.weight
        loop = (layered if model == "layers" else transformer).training(shape)
        output = jax.jit(loop.make_step(lax.scan))(*loop.args[:2], loop.args[2].repeat(batch, 0))
        return transformer.loss_and_gradient(output)[1].embedding.weight

    one, many = gradient(1), gradient(512)
    assert jnp.linalg.norm(many - one) < 0.03 * jnp.linalg.norm(one)


@pytest.mark.slow
def test_a_model_with_layers_learns_alike_however_its_two_loops_are_written():
    shape = Shape(n=3, width=16, length=8, batch=16, layers=3)
    loop = layered.training(shape)

    def losses(step):
        step, (weights, state, _), found = jax.jit(step), loop.args, []
        for seed in range(20):
            weights, state, loss = step(weights, state, transformer.counting_task(shape, seed))
            found.append(float(loss))
        return found

    expected = losses(step_of(loop, catalogue.LAX_SCAN))
    assert expected[-1] < 0.85 * expected[0]
    steps = [step_of(loop, v) for v in (catalogue.PYTHON_AND_LAYER, catalogue.WITH_SCAN)]
    for step in [*steps, layered.training(shape, cond=False).make_step(lax.scan)]:
        assert losses(step) == pytest.approx(expected, rel=1e-3)
