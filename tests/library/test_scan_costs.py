"""`loopcost.scan` recomputes what it promises to, and holds no more."""

from functools import partial
from itertools import count
from math import comb

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import loopcost
from loopcost.loops.reverse import revolve
from loopcost.loops.schedules.nested import levels
from loopcost.workloads import recurrent


def fewest_advances(n, slots):
    """Griewank and Walther's minimum of steps taken only to reach a state."""
    repeats = next(r for r in count() if comb(slots + r, slots) >= n)
    return repeats * n - comb(slots + repeats, slots + 1)


def test_the_binomial_table_is_optimal_and_reverses_every_step_within_its_slots():
    for n in range(2, 90):
        for slots in range(1, 9):
            table, held, reversed_steps = revolve.moves(n, slots), [0], []
            for move in table:
                assert held[move.slot] == move.start
                end = move.start + move.advance
                held[move.slot + 1 :] = range(end - move.keep + 1, end + 1)
                assert len(held) <= slots + 1
                reversed_steps += [held.pop() for _ in range(move.reverse)]
            assert reversed_steps == list(range(n))[::-1]
            assert sum(move.advance for move in table) == fewest_advances(n, slots)


@pytest.mark.parametrize(("n", "slots", "unroll"), [(10, 1, 1), (37, 3, 2), (100, 10, 1)])
def test_binomial_evaluates_the_body_the_fewest_times(n, slots, unroll):
    calls = []

    def step(h, _):
        jax.debug.callback(lambda h: calls.append(h), h)
        return jnp.sin(h), None

    scan = partial(loopcost.scan, checkpoint="binomial", slots=slots, unroll=unroll)
    jax.jit(jax.grad(lambda h: scan(step, h, length=n)[0]))(1.0).block_until_ready()
    jax.effects_barrier()
    # Each step runs once more to be differentiated, and the last once more for the loop's value.
    assert len(calls) == fewest_advances(n, slots) + n + 1


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs JAX 0.11")
def test_the_constant_cotangent_of_a_mean_is_not_stored():
    loop = recurrent.rnn(10_000, 32)
    compiled = jax.jit(loop.make_step(loopcost.scan)).lower(*loop.args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * 10_000


def test_nested_levels_cover_the_length_within_their_slots():
    for n in (17, 100, 1009, 100_000):
        for slots in (34, 60, 700):
            trips = levels(n, slots, checkpoint_units=True)
            assert sum(trips) <= slots
            assert jnp.prod(jnp.array(trips)) >= n


def temp_bytes(target, function, *shapes):
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    if target == "cpu":
        return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
    return loopcost.explain(function, *args, card=target).temp_bytes


WIDE_STEP = 512 * 16384 * 4
"""The bytes of one intermediate of `wide_gradient`'s step."""


def wide_gradient(scan, n):
    def loss(w, h):
        return (scan(lambda h, _: (jnp.tanh(h @ w) @ w.T, None), h, length=n)[0] ** 2).sum()

    return jax.value_and_grad(loss, 1)


@pytest.mark.parametrize("target", ["cpu", pytest.param("H100", marks=pytest.mark.codegen)])
@pytest.mark.parametrize(
    ("n", "options"),
    [
        (6, {"checkpoint": "step", "unroll": True}),
        (7, {"checkpoint": "step", "unroll": 4}),
        (19, {"checkpoint": "nested", "unroll": 4}),
        (7, {"checkpoint": "nested", "block": 2, "unroll": True}),
        (7, {"checkpoint": "binomial", "unroll": True}),
        (7, {"checkpoint": "binomial", "block": 2}),
    ],
    ids=str,
)
def test_checkpoints_survive_the_compiler(target, n, options):
    ours, plain = (
        temp_bytes(target, wide_gradient(scan, n), (16, 16384), (512, 16))
        for scan in (partial(loopcost.scan, **options), lax.scan)
    )
    steps_held = options.get("block", 1)
    if target == "cpu" and jax.__version_info__ < (0, 11) and "unroll" in options:
        steps_held = n // 2
    assert ours < (2.5 + steps_held) * WIDE_STEP < n * WIDE_STEP <= plain


@pytest.mark.parametrize("checkpoint", ["none", "step", "nested", "binomial"])
@pytest.mark.parametrize("options", [{"unroll": 4}, {"block": 3}], ids=str)
def test_a_remainder_copies_neither_xs_nor_its_gradient(checkpoint, options):
    def loss(layers, h):
        scan = partial(loopcost.scan, checkpoint=checkpoint, **options)
        return scan(lambda h, w: (jnp.tanh(w @ h), None), h, layers)[0].sum()

    assert temp_bytes("cpu", jax.grad(loss), (211, 128, 128), (128,)) < 211 * 128 * 128 * 4 / 5
