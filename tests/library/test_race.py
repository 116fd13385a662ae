"""`loopcost.race` checks before it times, and tells each failure in its own row."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import needs_nnx, python

import loopcost
from loopcost.measure import program


def test_modules_and_pytrees_with_a_wrong_and_a_failing_variant(capsys):
    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0))
    functions = {
        "vmap": lambda model, batch: jax.vmap(model)(batch["x"]),
        "map": lambda model, batch: jax.lax.map(model, batch["x"]),
        "off by one": lambda model, batch: jax.vmap(model)(batch["x"] + 1),
        "not finite": lambda model, batch: jax.vmap(model)(batch["x"]) / 0,
        "mistaken": lambda model, batch: batch["y"],
    }
    table = loopcost.race(functions, model, {"x": jnp.ones((3, 4))}, seconds=0.01)
    assert list(table.variant) == list(functions)
    assert list(table.status) == ["ok", "ok", "wrong", "wrong", "failed"]
    assert list(table.seconds.notna()) == [True, True, False, False, False]
    assert table.ratio[0] == 1 and table.low[1] < table.ratio[1] < table.high[1]
    assert "KeyError" in table.detail[4] and "building map" in capsys.readouterr().err


def test_when_the_first_fails_the_baseline_is_named():
    functions = {"broken": lambda x: x @ 1, "sum": lambda x: x + x}
    assert set(loopcost.race(functions, 1.0, seconds=0.01).baseline) == {"sum"}


@pytest.mark.parametrize("functions", [{}, [jnp.sin], {"a": 1}, {"A/A": jnp.sin}])
def test_bad_input_is_refused(functions):
    with pytest.raises((TypeError, ValueError), match="names"):
        loopcost.race(functions, 1.0)


race = partial(loopcost.race, seconds=0.01, progress=False)


def test_a_donated_argument_is_donated_in_every_call_and_stays_the_users():
    def put(table, row):
        return table.at[3].set(row)

    table = jnp.zeros((1024, 64))
    donating = jax.jit(put, donate_argnums=0)
    found = race({"copies": put, "donates": donating}, table, jnp.ones(64))
    assert list(found.status) == ["ok", "ok"] and not table.any()
    built = program.build(donating, (table, jnp.ones(64)))
    assert built.executable.memory_analysis().alias_size_in_bytes == table.nbytes


@needs_nnx
def test_nnx_jit_agrees_with_its_function_and_tied_weights_stay_tied():
    from flax import nnx

    layer, tied = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), []

    def apply(model, x):
        tied.append(model.layers[0].kernel is model.layers[1].kernel)
        return model(x)

    def also_trains(model, x):
        output = model(x)
        model.layers[0].bias[...] += 1
        return output

    functions = {"plain": apply, "jitted": nnx.jit(apply), "also trains": also_trains}
    found = race(functions, nnx.Sequential(layer, layer), jnp.ones(4))
    assert list(found.status) == ["ok", "ok", "wrong"]
    assert tied and all(tied) and not layer.bias[...].any()


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_ref_is_the_same_for_each_call_and_is_left_as_it_was(closed_over):
    cache = jax.new_ref(jnp.zeros(4))

    def bump(x, given=cache):
        given[0] += x
        return given[0]

    found = race({"one": bump, "the same": bump}, 1.0, *[cache] * (not closed_over))
    assert list(found.status) == ["ok", "ok"] and not cache[...].any()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.log(-x), "NaN"),
        (lambda x: (jax.block_until_ready(x @ x), None)[1], "return"),
        (lambda x: np.linalg.inv(np.eye(8)), "tracing"),
    ],
)
def test_what_checks_or_times_nothing_is_refused(function, cause):
    (row,) = race({"it": function}, jnp.ones(8)).itertuples()
    assert row.status == "failed" and cause in row.detail


@pytest.mark.parametrize(
    ("right", "other", "status"),
    [
        (lambda x, _: 1e-10 * x, lambda x, _: -1e-10 * x, "wrong"),
        (lambda x, _: 2 * x, lambda x, _: 2.14 * x, "wrong"),
        (lambda x, y: x * y, lambda x, y: 1.07 * x * y, "wrong"),
        (lambda x, y: (y * y * y).astype(x.dtype), lambda x, y: y.astype(x.dtype) ** 3, "ok"),
    ],
)
def test_only_rounding_is_forgiven(right, other, status):
    x = jnp.linspace(1, 2, 64)
    assert race({"right": right, "other": other}, x, x.astype("bfloat16")).status[1] == status


@pytest.mark.parametrize(("inside", "status"), [("float64", "wrong"), ("float32", "ok")])
def test_a_float64_output_is_judged_by_the_type_that_it_was_computed_in(inside, status):
    def total(steps):
        def function(x):
            x = x.astype(inside)
            return jax.lax.fori_loop(0, steps, lambda _, s: s + jnp.sin(x), 0 * x).astype("float64")

        return function

    functions = {
        "all": total(5000),
        "one short": total(4999),
        "at once": lambda x: 5000 * jnp.sin(x),
    }
    with jax.enable_x64():
        found = loopcost.race(functions, jnp.ones(4), seconds=0.01, progress=False)
    assert list(found.status) == ["ok", status, "ok"]


def test_one_wrong_value_among_many_is_seen():
    functions = {"right": jnp.sqrt, "one off": lambda x: jnp.sqrt(x).at[54_321].set(1.5)}
    found = race(functions, jnp.ones(1_000_000))
    assert found.status[1] == "wrong" and "is 1.5 at [54321], not 1.0" in found.detail[1]


@pytest.mark.parametrize("by", [0.25, np.float32(0.25)])
def test_a_static_argument_stays_static_and_other_floats_are_traced(by):
    seen = []

    @partial(jax.jit, static_argnums=1)
    def scaled(x, by, shift):
        seen.append(isinstance(shift, jax.core.Tracer))
        return x * by + shift if by else x

    assert race({"scaled": scaled}, jnp.ones(4), by, 2.0).status[0] == "ok" and all(seen)


def test_a_compile_time_is_never_a_read_of_the_persistent_cache(tmp_path):
    code = f"""
import jax, loopcost
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, events = jax.numpy.ones(3), []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
for _ in range(2):
    loopcost.race({{"sin": jax.lax.sin}}, x, seconds=0.01)
print(any("cache_hits" in name for name in events))
for _ in range(2):
    jax.jit(lambda x: x + 1)(x)
print(any("cache_hits" in name for name in events))
"""
    done = python("-c", code)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_a_wrong_variant_is_told_with_a_weakly_typed_array_among_the_arguments():
    found = race({"right": lambda x: 2 * x, "wrong": lambda x: 3 * x}, jnp.full(8, 0.5))
    assert list(found.status) == ["ok", "wrong"]
