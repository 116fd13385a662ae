"""Which loops `fuse` makes one GPU kernel, with what threads, and what it says of the others."""

import warnings
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import kernel_cases as cases
import numpy as np
import pytest
from emulator import call_on_the_cpu, emulated, lowering_for_a_card
from jax import lax
from kernel_cases import normal

import loopcost
from loopcost._jax import avals
from loopcost.fusing.kernel import barriers, launch, nvrtc, outcomes, source
from loopcost.fusing.kernel.program import DeclinedError
from loopcost.measure import digest
from loopcost.workloads import filters

LONG = 50


def outcomes_of(function, *args):
    with lowering_for_a_card() as recorded, mock.patch.object(launch, "call", no_kernel):
        jax.jit(function).lower(*args)
    return [outcome.result for outcome in recorded]


def no_kernel(kernel, operands, results):
    return [jnp.zeros(like.shape, like.dtype) for like in results]


def repeated(step):
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=LONG)[0]


ORDERS = {
    "grad of fuse": lambda loss: jax.vmap(jax.grad(loopcost.fuse(loss))),
    "fuse of grad": lambda loss: jax.vmap(loopcost.fuse(jax.grad(loss))),
    "fuse of vmap": lambda loss: loopcost.fuse(jax.vmap(jax.grad(loss))),
}


@pytest.mark.parametrize("order", ORDERS)
def test_each_instance_of_a_filter_gets_a_thread_in_any_order(order):
    loss, (model, *rest) = filters.kalman(20, 3)
    models = jax.tree.map(lambda x: jnp.stack([x * scale for scale in (1, 0.9, 0.8)]), model)

    def of_a_model(model):
        return loss(model, *rest)

    fused = emulated(ORDERS[order](of_a_model))
    cases.assert_agree(fused(models), jax.jit(jax.vmap(jax.grad(of_a_model)))(models), 1e-4)
    assert [(k.instances, k.threads_for_an_instance) for k in fused.kernels] == [(3, 1), (3, 1)]


def test_a_batch_inside_the_loss_is_instances_in_both_passes():
    loss, args = cases.rnn(32, (100,))
    kernels = outcomes_of(jax.grad(loopcost.fuse(loss)), *args)
    assert [(k.instances, k.threads_for_an_instance) for k in kernels] == [(100, 32), (100, 32)]


def test_each_while_loop_of_a_batch_stops_by_itself():
    function, args = cases.while_loops_of_many_lengths()
    (kernel,) = outcomes_of(loopcost.fuse(function), *args)
    assert kernel.instances == args[0].size


@pytest.mark.parametrize(
    ("step", "instances"),
    [
        (lambda x: jnp.sin(x), 16),
        (lambda x: x / x.sum(1, keepdims=True), 4),
        (lambda x: x + x.T, 1),
        (lambda x: jnp.roll(x, 1, 0)[:, ::-1], 1),
        (lambda x: x.at[0].set(x[:, 0]), 1),
        (lambda x: x * jnp.arange(4)[:, None] + np.arange(16.0).reshape(4, 4) % 3, 16),
        (lambda x: jnp.cos(x.reshape(2, 2, 4)[::-1]).reshape(4, 4), 4),
    ],
)
def test_only_axes_that_are_never_mixed_are_instances(step, instances):
    function, x = repeated(lambda x: step(x) / 3), normal(0, 4, 4)
    fused = emulated(loopcost.fuse(function))
    cases.assert_agree(fused(x), function(x))
    assert fused.kernels[0].instances == instances


def test_a_loop_behind_a_custom_rule_becomes_a_kernel_in_both_passes():
    from jax.experimental.ode import odeint

    def loss(rate):
        return odeint(lambda y, _, rate: -rate * y, 1.0, jnp.linspace(0, 1, 4), rate).sum()

    fused = emulated(jax.grad(loopcost.fuse(loss)))
    np.testing.assert_allclose(fused(0.7), jax.grad(loss)(0.7), rtol=1e-4)
    assert len(fused.kernels) == 2


def with_a_callback(x):
    return jax.pure_callback(np.sin, x, x)


def with_an_fft(x):
    return jnp.fft.fft(x).real


def with_a_long_sort(x):
    return jnp.sort(jnp.tile(x, 50))[:4]


def with_eight_bit_floats(x):
    return x.astype(jnp.float8_e4m3fn).astype(x.dtype) * 1.1


def with_a_print(x):
    jax.debug.print("{}", x)
    return x + 1


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (with_a_callback, "pure_callback"),
        (with_an_fft, "fft"),
        (with_a_long_sort, "sort"),
        (with_eight_bit_floats, "f8E4M3FN"),
        (with_a_print, "debug_"),
    ],
)
def test_what_is_not_understood_declines_the_loop_and_names_its_line(step, named):
    (declined,) = outcomes_of(loopcost.fuse(repeated(step)), jnp.ones(4))
    assert named in declined.reason
    assert declined.line.startswith(f"{step.__name__} (test_kernel_decisions.py:")


def test_a_large_step_is_declined_but_a_small_loop_inside_it_is_not():
    def step(x):
        return x @ x * repeated(jnp.cos)(x[0, 0])

    outer, inner = outcomes_of(loopcost.fuse(repeated(step)), jnp.ones((256, 256)))
    assert "too large" in outer.reason
    assert inner.threads_for_an_instance == 1


def test_stacks_of_over_two_billion_elements_have_wide_offsets():
    stack = jax.ShapeDtypeStruct((1 << 22, 1024), "int8")
    (kernel,) = outcomes_of(loopcost.fuse(partial(lax.map, jnp.negative)), stack)
    assert "* 1024ll" in kernel.source


def lowered_for_a_gpu(function, *args):
    with avals.for_a_card(True), outcomes.recording() as recorded:
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text, [outcome.result for outcome in recorded]


def test_without_nvrtc_the_loop_stays_and_the_user_is_told_once(monkeypatch):
    monkeypatch.setattr(nvrtc, "is_installed", lambda: False)
    monkeypatch.setattr(
        launch, "why_it_cannot", launch.functools.cache(launch.why_it_cannot.__wrapped__)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = [lowered_for_a_gpu(loopcost.fuse(repeated(f)), 1.0)[0] for f in (jnp.sin, jnp.cos)]
    assert all("stablehlo.while" in text and launch.TARGET not in text for text in texts)
    assert ["pip install cuda-bindings" in str(warning.message) for warning in caught] == [True]


def test_an_exported_program_holds_no_kernel():
    with avals.for_a_card(True), outcomes.recording() as recorded:
        exported = jax.export.export(jax.jit(loopcost.fuse(repeated(jnp.sin))), platforms=["cuda"])
        assert launch.TARGET not in exported(1.0).mlir_module()
    assert "exported" in recorded[0].result.reason


def test_over_several_devices_only_a_loop_inside_shard_map_becomes_a_kernel():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(normal(0, 6, 3), jax.NamedSharding(mesh, jax.P("d")))

    def function(x):
        return lax.fori_loop(
            0, LONG, lambda i, x: jnp.sin(x) + x.sum(1, keepdims=True) / (9 + i), x
        )

    (declined,) = outcomes_of(loopcost.fuse(function), x)
    assert isinstance(declined, DeclinedError)
    on_each = partial(jax.shard_map, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    for fused in (on_each(loopcost.fuse(function)), loopcost.fuse(on_each(function))):
        cases.assert_agree(emulated(fused)(x), function(x))
    (declined,) = outcomes_of(loopcost.fuse(on_each(repeated(lambda x: x + lax.psum(x, "d")))), x)
    assert "psum" in declined.reason


def test_the_emulator_fails_if_there_is_no_kernel():
    with pytest.raises(AssertionError, match="no loop became a kernel"):
        emulated(repeated(jnp.sin))(1.0)


def test_the_emulator_finds_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(barriers, "add_barriers", lambda *_: None)
    with pytest.raises(Exception, match="the order of the threads matters"):
        emulated(loopcost.fuse(repeated(lambda x: x + jnp.roll(x, 1) / 9)), 64)(normal(0, 64))


def test_the_emulator_finds_a_read_out_of_bounds(monkeypatch):
    made = source.kernel_for

    def overrunning(*args):
        kernel = made(*args)
        return kernel._replace(source=kernel.source.replace("aligned(in0)", "aligned(in0) + 1"))

    monkeypatch.setattr("loopcost.fusing.kernel.planning.kernel_for", overrunning)
    with pytest.raises(Exception, match="heap-buffer-overflow"):
        emulated(loopcost.fuse(repeated(jnp.sin)))(1.0)


@pytest.mark.parametrize("works", [True, False])
def test_the_trial_kernel_tells_whether_a_launch_works(works, monkeypatch):
    cpus = jax.local_devices(backend="cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: cpus)
    monkeypatch.setattr(launch, "call", call_on_the_cpu if works else no_kernel)
    assert (launch._failure_of_a_trial() is None) == works


def test_a_programs_digest_has_its_kernel_only_where_a_card_may_run_it(monkeypatch):
    monkeypatch.setattr(launch, "why_it_cannot", lambda: None)
    function = loopcost.fuse(repeated(lambda x: jnp.linalg.solve(x, x.T)))

    def digest_for_a_card():
        with avals.for_a_card(True):
            return digest.of_function(function, [jnp.eye(3)])

    with outcomes.recording() as recorded:
        digest.of_function(function, [jnp.eye(3)])
    assert not recorded
    first = digest_for_a_card()
    assert digest_for_a_card() == first
    monkeypatch.setattr(source, "NAME", "another")
    assert digest_for_a_card() != first


def test_a_step_of_very_many_updates_is_declined_and_raises_nothing():
    def step(x):
        for i in range(400):
            x = lax.dynamic_update_slice(x, jnp.ones(1), [i])
        return x[::-1]

    (declined,) = outcomes_of(loopcost.fuse(repeated(step)), jnp.ones(5000))
    assert "too long" in declined.reason


def test_a_sum_of_a_deep_stencil_is_not_expanded_term_by_term():
    def function(x):
        def step(carry, _):
            x, total = carry
            for _ in range(40):
                x = x + -x.T
            return (jnp.cos(x), total + x), None

        return lax.scan(step, (x, x), length=LONG)[0]

    x = jnp.full((2, 2), 0.5)
    cases.assert_agree(emulated(loopcost.fuse(function))(x), function(x))
