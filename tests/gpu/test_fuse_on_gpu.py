"""`fuse`, `tune` and `race` on a card. tests/library has the same cases in the emulator."""

import jax
import kernel_cases as cases
import pytest
from emulator import with_threads

import loopcost
from loopcost.fusing.kernel import launch
from loopcost.workloads import field, filters

pytestmark = pytest.mark.gpu


def on_the_card(function, *args):
    with jax.default_device(card := jax.devices("gpu")[0]):
        args = jax.device_put(args, card)
        compiled = jax.jit(function).lower(*args).compile()
        assert launch.TARGET in compiled.as_text()
        return jax.device_get(compiled(*args))


def test_the_trial_kernel_runs():
    assert launch.why_it_cannot() is None


@pytest.mark.parametrize("dtype", cases.ON_ELEMENTS)
def test_each_operation_agrees_at_its_edge_values(dtype):
    with jax.enable_x64(True), with_threads(1):
        function, args = cases.ON_ELEMENTS[dtype]()
        cases.assert_agree(on_the_card(loopcost.fuse(function), *args), jax.jit(function)(*args))


@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("name", cases.ON_ARRAYS)
def test_a_loop_agrees(name, threads):
    function, args = cases.ON_ARRAYS[name]()
    with with_threads(threads):
        cases.assert_agree(on_the_card(loopcost.fuse(function), *args), jax.jit(function)(*args))


@pytest.mark.parametrize("seed", range(8))
def test_a_random_loop_and_its_gradient_agree(seed):
    loss, args = cases.random_loss(seed)
    with with_threads((1, 32, 96)[seed % 3]):
        found = on_the_card(jax.value_and_grad(loopcost.fuse(loss)), *args)
    cases.assert_agree(found, jax.jit(jax.value_and_grad(loss))(*args))


@pytest.mark.parametrize("states", [4, 12])
def test_race_finds_the_fused_filter_right(states):
    with jax.default_device(jax.devices("gpu")[0]):
        loss, args = filters.kalman(100, states)
        steps = {"as written": jax.grad(loss), "fused": jax.grad(loopcost.fuse(loss))}
        assert set(loopcost.race(steps, *args, seconds=0.1, progress=False).status) == {"ok"}


def test_tune_tries_fuse():
    with jax.default_device(jax.devices("gpu")[0]):
        loss, args = field.epidemic(400)
        tried = loopcost.tune(loss, *args, budget=20, progress=False).candidates
    assert {candidate.status for candidate in tried if candidate.plan.is_fused} == {"ok"}
