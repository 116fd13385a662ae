"""`fuse`'s GPU kernels, run in the emulator, give XLA's answers."""

import jax
import kernel_cases as cases
import pytest
from emulator import emulated

import loopcost

TEAMS = {"one thread": 1, "a block": 64}


@pytest.mark.parametrize("dtype", cases.ON_ELEMENTS)
def test_each_operation_agrees_at_its_edge_values(dtype):
    with jax.enable_x64(True):
        function, args = cases.ON_ELEMENTS[dtype]()
        cases.assert_agree(emulated(loopcost.fuse(function), 1)(*args), jax.jit(function)(*args))


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("name", cases.ON_ARRAYS)
def test_a_loop_agrees(name, team):
    function, args = cases.ON_ARRAYS[name]()
    fused = emulated(loopcost.fuse(function), TEAMS[team])
    cases.assert_agree(fused(*args), jax.jit(function)(*args))
    assert not fused.declined


@pytest.mark.parametrize("seed", range(8))
def test_a_random_loop_and_its_gradient_agree(seed):
    loss, args = cases.random_loss(seed)
    fused = emulated(jax.value_and_grad(loopcost.fuse(loss)), threads=(1, 32, 96)[seed % 3])
    cases.assert_agree(fused(*args), jax.jit(jax.value_and_grad(loss))(*args))
    assert not fused.declined
