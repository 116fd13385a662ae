"""`explain` ends with the loop that costs, and with one thing to try."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pandas as pd
import pytest
from jax import lax, random

import loopcost
from loopcost import shipped
from loopcost._jax import affine, versions
from loopcost.codegen import graphs
from loopcost.workloads import filters, recurrent, small

compiles = pytest.mark.codegen


def resample(x, us):
    def step(x, u):
        weights = jnp.cumsum(jax.nn.softmax(x))
        return x[jnp.searchsorted(weights, (u + jnp.arange(4096)) / 4096)], None

    return lax.scan(step, x, us)[0]


PARTICLES = jnp.zeros(4096), jnp.zeros(100)
LINE_OF_THE_SEARCH = f"test_next_step.py:{resample.__code__.co_firstlineno + 3}"


@compiles
def test_both_tools_name_the_loop_inside_searchsorted():
    advice = loopcost.tune(
        resample, *PARTICLES, step=lambda f: f, card="H100", budget=0, progress=False
    )
    for said in (repr(loopcost.explain(resample, *PARTICLES)).splitlines()[-1], advice.diagnosis):
        assert "the loop that searchsorted makes" in said and LINE_OF_THE_SEARCH in said


@compiles
def test_without_fuses_kernel_a_search_is_written_out_and_a_bound_made_known(monkeypatch):
    monkeypatch.setattr("loopcost.fusing.kernel.launch.why_it_cannot", lambda: "no NVRTC")
    assert 'Try method="scan_unrolled"' in loopcost.explain(resample, *PARTICLES).advice
    counted = loopcost.explain(
        lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x), 1.0, jnp.int32(9)
    )
    assert counted.advice.startswith("Suppose") and "Try a length" in counted.advice


@compiles
def test_nothing_is_advised_for_a_loop_of_large_products():
    large = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    found = loopcost.explain(lambda w: lax.scan(lambda h, _: (h @ w, None), w, length=9)[0], large)
    assert found.advice == "It is limited by arithmetic, so neither fuse nor unroll will help much."


@pytest.mark.parametrize(
    ("step", "is_affine"),
    [
        (lambda h, x: jnp.exp(x) * h + jnp.sin(x), True),
        (lambda h, x: jnp.where(x > 0, h, 0) @ jnp.outer(x, x) / 2, True),
        (lambda h, x: h * h + x, False),
        (lambda h, x: x / h, False),
        (lambda h, x: jnp.where(h > 0, h, x), False),
        (lambda h, x: jnp.floor(h) + x, False),
        (lambda h, x: x, False),
    ],
)
def test_which_steps_are_affine(step, is_affine):
    traced = jax.make_jaxpr(lambda xs: lax.scan(lambda h, x: (step(h, x), jnp.tanh(h)), xs[0], xs))
    assert affine.is_affine(traced(jnp.ones((5, 3))).eqns[-1]) == is_affine


@compiles
def test_associative_scan_is_mentioned_only_for_an_affine_carry():
    def advice(step):
        return loopcost.explain(
            lambda xs: lax.scan(lambda h, x: (step(h, x), h), 0.0, xs), jnp.ones(999)
        ).advice

    assert "associative_scan" in advice(lambda h, x: 0.9 * h + x)
    assert "associative_scan" not in advice(lambda h, x: jnp.tanh(h) + x)


@compiles
@pytest.mark.parametrize("name", small.LOOPS)
@pytest.mark.slow
def test_where_the_h100_gained_from_unroll_something_is_advised(name):
    run = loopcost.results(shipped.RESULTS / "h100-jax-0.11.2")
    rows = run.query("experiment == 'small_loops' and loop == @name and unroll == 8")
    (measured,) = rows.itertuples()
    loop = small.LOOPS[name](int(measured.n))
    advice = loopcost.explain(loop.make_step(lax.scan), *loop.args).advice
    assert ("Try " in advice) == (measured.ratio < 1), advice


@compiles
@pytest.mark.parametrize("name", ["kalman4", "gru"])
def test_the_advice_is_what_was_faster_on_the_h100_of_a_kernel_and_unroll(name):
    times = pd.read_csv(shipped.PROTOTYPE).set_index(["loop", "variant"]).seconds[name]
    problem, gru = filters.kalman(1000, 4), recurrent.gru(500)
    function, args = {
        "kalman4": (jax.value_and_grad(problem.loss), problem.args),
        "gru": (gru.make_step(lax.scan), gru.args),
    }[name]
    faster = "loopcost.fuse" if times["prototype kernel"] < times["unroll=8"] else "unroll=8"
    assert f"Try {faster}" in loopcost.explain(function, *args).advice


def noisy(key, w, ways):
    def step(carry, _):
        return (random.split(carry[0], ways)[0], jnp.tanh(carry[1] @ w)), None

    return lax.scan(step, (key, w), length=50)[0]


def test_on_a_cpu_neither_the_generators_rounds_nor_an_earlier_function_is_named():
    def earlier(key, w):
        return random.split(key, 7), jnp.searchsorted(w[0], w[1]), jnp.linalg.solve(w, w)

    def later(key, w):
        return noisy(key, w, 7), lax.map(
            lambda row: jnp.searchsorted(row, row), jnp.linalg.solve(w, w)
        )

    args = random.PRNGKey(0), jnp.ones((32, 32))
    loopcost.explain(earlier, *args, card="cpu")
    found = loopcost.explain(later, *args, card="cpu")
    assert "earlier (" not in repr(found) and 5 not in set(found.loops.trips)


def test_on_a_cpu_a_size_that_would_gain_does_and_a_large_array_is_named():
    def explained(width):
        def step(grid, _):
            logits = grid[:, :width] @ jnp.arange(4.0 * width).reshape(width, 4)
            return jnp.roll(jnp.tanh(grid + logits[:, :1] * logits[:, 3:]), 1, 1), None

        return loopcost.explain(
            lambda g: lax.scan(step, g, length=99)[0], jnp.ones((8, 169)), card="cpu"
        )

    first = repr(explained(25))
    assert "an array of 1,352 elements" in first
    promised = int(first.partition("up to size ")[2].split()[0])
    assert "It leaves the product" not in repr(explained(promised))


@compiles
def test_top_k_and_a_loop_under_its_flag_lie_in_a_graph():
    def step(h, _):
        for _ in range(3):
            h = jnp.tanh(h @ h.T @ h) + lax.top_k(h, 4)[0].sum(1, keepdims=True)
        return h, None

    found = loopcost.explain(lambda h: lax.scan(step, h, length=100)[0], jnp.ones((8, 2048)))
    assert found.launches_in_graphs > 0.9 * found.launches and found.graph_launches >= 100
    flag = "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL --xla_gpu_graph_min_graph_size=1"
    assert graphs.Rules.under(flag).holds_loops
    assert replace(found, xla_flags=flag).graph_launches == 1


@compiles
@pytest.mark.skipif(not versions.SIZES_CUB_WITH_NO_CARD, reason="this XLA needs a card for that")
def test_a_long_sort_is_cubs_as_on_a_card():
    found = loopcost.explain(jnp.argsort, jax.ShapeDtypeStruct((1 << 22,), "float32"))
    assert "cub_sort" in found.hlo and not found.uncounted


@compiles
@pytest.mark.parametrize(("card", "bandwidth"), [("NVIDIA B200", 7672e9), ("l40s", 864e9)])
def test_the_newer_cards_compile(card, bandwidth):
    found = loopcost.explain(jnp.sin, jax.ShapeDtypeStruct((1 << 28,), "float32"), card=card)
    assert 1 < found.seconds / (found.bytes_moved / bandwidth) < 2
