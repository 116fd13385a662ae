"""The judge calls no wrong answer right, whatever its scale, and does not cry wolf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import verdicts
from jax import lax

import loopcost
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.records import WrongAnswerError
from loopcost.measure.timing import Effort


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), "float32")


def statuses(functions, *args):
    """After the first's. `race` and the study's own check must say the same."""
    named = dict(enumerate(functions))
    raced = list(loopcost.race(named, *args, seconds=1e-3, progress=False).status)
    bench, check = Bench(Effort(0, 1, 1)), AgreesWithFirst()
    assert raced == [bench.enter(str(i), Entry(f, args, check)).status for i, f in named.items()]
    return raced[1:]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fill", "kept"), [(-1e9, 0.5), (-1e4, 0.05), (-np.inf, 0.5), (-3e38, 0.9)], ids=str
)
def test_wrong_logits_are_seen_beside_a_mask(fill, kept, dtype):
    mask = np.random.default_rng(0).random((16, 16)) < kept
    q, k = normal(0, 16, 8).astype(dtype), normal(1, 16, 8).astype(dtype)

    def logits(scale):
        return lambda q, k: jnp.where(mask, scale * q @ k.T, fill)

    def reordered(q, k):
        return jnp.where(mask, 0.3 * (q[:, ::-1] @ k.T[::-1]), fill)

    assert statuses([logits(0.3), logits(1), logits(0), reordered], q, k) == ["wrong"] * 2 + ["ok"]


@pytest.mark.parametrize("join", [jnp.concatenate, tuple], ids=["one array", "two"])
def test_large_values_hide_no_small_ones(join):
    def both(factor):
        return lambda x, y: join([1e8 * jnp.cumsum(x), factor * jnp.sin(y)])

    assert statuses([both(1), both(1.01), both(0)], normal(0, 999), normal(1, 3)) == ["wrong"] * 2


def rnn(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w @ h + x), None), jnp.zeros(8), xs)[0].mean()


@pytest.mark.parametrize("form", [lambda w: w, lambda w: {"w": w.ravel()}], ids=["same", "flat"])
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_an_update_is_judged_by_its_change(form, is_closed_over):
    w, xs = 0.3 * normal(0, 8, 8), normal(1, 20, 8)

    def step(rate, loss=rnn):
        def of_both(w, xs):
            return form(w - rate * jax.grad(loss)(w, xs))

        return (lambda _, xs: of_both(w, xs)) if is_closed_over else of_both

    right = step(1e-3 / 3, lambda *args: 3 * rnn(*args))
    found = statuses(
        [step(1e-3), step(-1e-3), step(0), step(1.2e-3), right], w + is_closed_over, xs
    )
    assert found == ["wrong"] * 3 + ["ok"]


def test_outputs_go_by_their_names_where_both_have_names():
    functions = [
        lambda x: {"max": x.max(), "min": x.min()},
        lambda x: {"min": x.max(), "sum": x.min()},
        lambda x: {"a": {"max": x.max()}, "min": x.min()},
        lambda x: (x.max(), x.min()),
    ]
    assert statuses(functions, normal(0, 100)) == ["wrong", "wrong", "ok"]


@pytest.mark.parametrize("shape", [(), (50,)])
@pytest.mark.parametrize("beside", [0, 1, 1e9])
def test_a_chaotic_output_that_differs_is_never_ok(beside, shape):
    def orbit(step):
        return lambda x: (beside * x, lax.fori_loop(0, 200, lambda _, x: step(x), x))

    steps = [lambda x: 3.9 * x * (1 - x)] * 2 + [lambda x: 3.9 * (x - x * x), lambda x: x / x / 9]
    found = statuses(list(map(orbit, steps)), 0.3 + 0.01 * normal(0, *shape))
    assert found[:2] == ["ok", "undecided"] and found[2] in ("undecided", "wrong")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_one_wrong_value_in_a_million_is_seen(dtype):
    functions = [lambda x: 2 * x, lambda x: (2 * x).at[5].set(3.8)]
    assert statuses(functions, jnp.ones(10**6, dtype)) == ["wrong"]


def test_a_sum_of_random_numbers_in_another_order_is_right_though_nothing_can_be_nudged():
    def total(order):
        return lambda key: jax.random.normal(key, (10_000, 30))[:, order].sum(axis=1)

    assert statuses([total(np.arange(30)), total(np.arange(30)[::-1])], jax.random.key(0)) == ["ok"]


def test_a_cards_fast_products_are_rounding(monkeypatch):
    def in_tensor_floats(x, y):
        return lax.reduce_precision(x, 8, 10) @ lax.reduce_precision(y, 8, 10)

    functions, args = [jnp.matmul, in_tensor_floats], (normal(0, 64, 64), normal(1, 64, 64))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert statuses(functions, *args) == ["wrong"]
    with jax.default_matmul_precision("default"):
        assert statuses(functions, *args) == ["ok"]


@pytest.mark.parametrize(
    ("scale", "wrong"),
    [
        (1e-30, lambda x: 2 * x),
        (1e30, lambda x: 2 * x),
        (0, lambda x: x + 1e-30),
        (1, lambda x: x.at[7].set(np.nan)),
        (np.where(np.arange(99) == 3, np.inf, 1), lambda x: x.at[3].multiply(-1)),
    ],
)
def test_extreme_values_are_judged_without_their_program(scale, wrong):
    right, check = scale * normal(0, 99), AgreesWithFirst()
    assert check(right)["error"] == check(right + 0)["error"] == 0
    with pytest.raises(WrongAnswerError):
        check(wrong(right))


@pytest.mark.parametrize("seed", range(12))
def test_a_seeded_program_passes_in_another_order_and_fails_with_a_fault(seed):
    assert verdicts.trial(seed) == {"reordered": "ok", "with a fault": "wrong"}
