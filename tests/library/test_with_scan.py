"""`loopcost.with_scan` reaches every scan, and changes no answer."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import assert_close, examples, needs_nnx, python, temp_bytes

import loopcost

XS = jnp.linspace(0, 1, 80).reshape(20, 4)


def inner(w):
    return lax.scan(lambda h, x: (jnp.sin(w * h + x), None), w, XS, reverse=True)[0]


def sharded(w):
    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    return jax.shard_map(
        lambda w: inner(jnp.tile(w, 2)), mesh=mesh, in_specs=P("i"), out_specs=P("i")
    )(w)


PLACES = {
    "jit": (jax.jit(inner), 1),
    "cond": (lambda w: lax.cond(w[0] > 0, inner, jnp.cos, w), 1),
    "checkpoint": (jax.checkpoint(inner), 1),
    "shard_map": (sharded, 1),
    "map": (lambda w: lax.map(lambda x: jnp.sin(w * x), XS), 1),
    "fori_loop in scan": (lambda w: lax.fori_loop(0, 3, lambda _, w: inner(w), w), 2),
}


@pytest.mark.parametrize("place", PLACES)
def test_scans_are_reached_under_grad_and_vmap(place):
    (function, count), bodies = PLACES[place], set()

    def counting(f, init, xs=None, length=None, **options):
        bodies.add(length or len(xs[0]))
        return loopcost.scan(f, init, xs, length, **options, checkpoint="nested")

    def gradients(f):
        return jax.jit(jax.vmap(jax.grad(lambda w: f(w).sum())))(XS[5:7])

    assert_close(gradients(loopcost.with_scan(function, counting)), gradients(function))
    assert len(bodies) == count


def test_a_scan_in_a_while_loop_is_reached():
    def function(w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, inner(c[1])), (0, w))[1]

    assert_close(loopcost.with_scan(function)(XS[3]), function(XS[3]))


def test_a_custom_rule_keeps_its_meaning_and_the_warning_names_it():
    function = jax.custom_vjp(inner)
    function.defvjp(lambda w: (inner(w), None), lambda _, ct: (7 * ct,))
    with pytest.warns(UserWarning, match="all lie behind custom derivative rules"):
        gradient = jax.grad(lambda w: loopcost.with_scan(function)(w).sum())(XS[3])
    assert gradient.tolist() == [7] * 4


def test_modules_with_static_fields_go_in_and_come_out():
    def run(model, n):
        return model, lax.fori_loop(0, n, lambda _, h: model(h), jnp.ones(4))

    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0))
    returned, h = loopcost.with_scan(run)(model, n=5)
    assert returned.activation is model.activation
    assert_close(h, run(model, 5)[1])


@pytest.mark.slow
def test_a_linen_lstm_takes_a_quarter_of_the_memory():
    nn = pytest.importorskip("flax.linen")
    model, xs = nn.RNN(nn.LSTMCell(32)), jnp.sin(jnp.arange(32_000.0)).reshape(4, 1000, 8)
    params = model.init(jax.random.key(0), xs[:, :1])

    def loss(params, xs):
        return jnp.mean(model.apply(params, xs) ** 2)

    plain, ours = (jax.jit(jax.grad(f)) for f in (loss, loopcost.with_scan(loss)))
    assert_close(ours(params, xs), plain(params, xs))
    assert temp_bytes(ours, params, xs) <= temp_bytes(plain, params, xs) / 4


@needs_nnx
@pytest.mark.slow
def test_the_recipes_run():
    pytest.importorskip("flax")
    done = python("-W", "error:loopcost", "-c", "\n".join(examples("docs/recipes.md")))
    assert done.returncode == 0, done.stderr


def test_options_reach_the_loops():
    scan = partial(loopcost.scan, hoist=True, memory="1 MB")
    found = jax.grad(loopcost.with_scan(lambda w: inner(w).sum(), scan))(XS[3])
    assert_close(found, jax.grad(lambda w: inner(w).sum())(XS[3]))


@needs_nnx
def test_what_the_function_changes_in_an_nnx_module_is_put_back():
    nnx = pytest.importorskip("flax.nnx")

    def changed(wrap):
        norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        wrap(lambda norm: inner(norm(XS)[0]))(norm)
        return norm.mean[...]

    assert changed(lambda f: f).any()
    assert_close(changed(loopcost.with_scan), changed(lambda f: f))
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(Exception, match=r"with_scan.*Pass an NNX model as an argument"):
        loopcost.with_scan(lambda: inner(norm(XS)[0]))()


@needs_nnx
def test_a_numpyro_model_is_told_what_to_wrap():
    numpyro = pytest.importorskip("numpyro")

    def model():
        numpyro.factor(
            "fit", inner(numpyro.sample("w", numpyro.distributions.Normal()) * XS[1]).sum()
        )

    with pytest.raises(Exception, match=r"with_scan.*log density"):
        numpyro.infer.util.log_density(loopcost.with_scan(model), (), {}, {"w": 0.5})


@needs_nnx
def test_a_module_keeps_the_mode_that_the_function_gave_it():
    nnx = pytest.importorskip("flax.nnx")

    def loss(model):
        model.eval()
        return lax.scan(lambda h, _: (model(h), None), jnp.ones(2), length=3)[0].sum()

    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert loopcost.with_scan(loss)(model) == 2 and model.layers[0].deterministic


def test_a_loop_inside_what_it_cannot_rebuild_is_a_warning():
    def loss(w):
        return inner(jax.custom_batching.sequential_vmap(inner)(w))

    with pytest.warns(UserWarning, match=r"cannot see into .* at .*test_with_scan.py"):
        loopcost.with_scan(loss)(XS[3])


def root(a):
    return lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, 2.0)


def root_with_a_flag(a):
    def step(held):
        return jnp.abs(held[1] ** 2 - a) < 1e-5, (held[1] + a / held[1]) / 2

    return lax.while_loop(lambda held: ~held[0], step, (False, 2.0))[1]


@pytest.mark.parametrize("solver", [root, root_with_a_flag])
def test_a_solvers_gradient_stays_refused_and_its_forward_mode_stays_jaxs(solver):
    """Started at its answer, `root` takes no step, so its steps have a gradient of 0, not 0.25."""
    line = rf"test_with_scan.py:\d+.*{solver.__name__}"
    with pytest.raises(ValueError, match=rf"{line}.*while_loop=loopcost.while_loop.*custom_root"):
        jax.grad(loopcost.with_scan(solver))(4.0)
    assert jax.jacfwd(loopcost.with_scan(solver))(9.0) == jax.jacfwd(solver)(9.0)


PARTS = ["rbg keys", "a mean", "a root", "a constant of its own", "an inner scan"]


@pytest.mark.parametrize("seed", range(5))
def test_around_a_vmap_it_changes_no_value_and_keeps_forward_mode(seed):
    rng = np.random.default_rng(seed)
    parts = {PARTS[seed % len(PARTS)], *(name for name in PARTS if rng.random() < 0.2)}
    counts = rng.permutation([0, *rng.integers(1, 8, 3)])
    keys = jax.random.split(jax.random.key(0, impl="rbg" if "rbg keys" in parts else None), 4)
    are_independent = not parts & {"rbg keys", "a mean"}

    def walk(w, key, n, own):
        def step(held):
            left, key, x = held
            key, now = jax.random.split(key)
            x = jnp.sin(w * x) + jax.random.normal(now)
            if "a mean" in parts:
                x += lax.pmean(x, "batch")
            if "a root" in parts and are_independent:
                x *= jnp.sqrt(w * left)  # Its derivative is infinite once no step is left.
            if "a constant of its own" in parts:
                x *= own
            if "an inner scan" in parts:
                x = lax.scan(lambda x, _: (jnp.sin(x), None), x, length=3)[0]
            return left - 1, key, x

        return lax.while_loop(lambda held: held[0] > 0, step, (n, key, own))[2]

    def walks(w):
        return jax.vmap(walk, (None, 0, 0, 0), axis_name="batch")(w, keys, counts, XS[9])

    ours = loopcost.with_scan(walks)
    assert_close(jax.jit(ours)(0.7), walks(0.7))
    assert_close(jax.jit(jax.jacfwd(ours))(0.7), jax.jacfwd(walks)(0.7), rtol=1e-3)


def test_a_scan_is_reached_in_a_while_loop_that_writes_to_a_ref():
    def function(w):
        total = jax.new_ref(jnp.zeros(4))

        def step(i):
            total[...] += inner(w)
            return i + 1

        lax.while_loop(lambda i: i < 2, step, 0)
        return total[...]

    assert_close(loopcost.with_scan(function)(XS[3]), 2 * inner(XS[3]))


UNDEFINED_ONCE_STOPPED = [
    lambda w, x, i, n, h: w * x[i] / n,
    lambda w, x, i, n, h: jnp.sqrt(w * x[i]),
    lambda w, x, i, n, h: w * jnp.log(x[i]),
    lambda w, x, i, n, h: jnp.sin(h) * w / (n - i),
    lambda w, x, i, n, h: jnp.sqrt(w * (n - i) * (1 + h * h)),
    lambda w, x, i, n, h: w / jnp.linalg.norm(w * x),
    lambda w, x, i, n, h: lax.fori_loop(0, n - i, lambda _, t: t + jnp.sqrt(w * x[i]), 0 * h),
    lambda w, x, i, n, h: lax.cond(x[i] < 1, jnp.sqrt, jnp.log, w * x[i]),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_body_that_is_undefined_on_stopped_rows_is_right_inside_a_vmap_and_refused_around(seed):
    """Rows are padded with zeros. One is empty, and under two `vmap`s so is a whole group."""
    rng = np.random.default_rng(seed)
    places = [seed % len(UNDEFINED_ONCE_STOPPED), rng.integers(len(UNDEFINED_ONCE_STOPPED))]
    ns = rng.integers(1, 4, (3, 3)[: 1 + seed % 2])
    ns.flat[rng.integers(ns.size)] = ns[rng.integers(3)] = 0
    xs = rng.uniform(0.5, 2, (*ns.shape, 3)).astype("float32") * (np.arange(3) < ns[..., None])

    def row(w, x, n):
        def step(i, h):
            return h / 2 + sum(UNDEFINED_ONCE_STOPPED[k](w, x, i, n, h) for k in places)

        return lax.fori_loop(0, n, step, jnp.float32(0))

    def over_rows(row):
        for _ in ns.shape:
            row = jax.vmap(row, (None, 0, 0))
        return lambda w, xs: row(w, xs, ns).sum()

    of_a_row = jax.jit(jax.jacfwd(row, (0, 1)))
    by_rows = [of_a_row(0.7, x, n) for x, n in zip(xs.reshape(-1, 3), ns.flat, strict=True)]
    of_w, of_xs = map(jnp.stack, zip(*by_rows, strict=True))
    inside = jax.jit(jax.grad(over_rows(loopcost.with_scan(row)), (0, 1)))(0.7, xs)
    assert_close(inside, (of_w.sum(), of_xs.reshape(xs.shape)), rtol=1e-3)
    with pytest.raises(ValueError, match=r"test_with_scan.py.*Put the wrapper inside the vmap"):
        jax.grad(loopcost.with_scan(over_rows(row)))(0.7, xs)


def test_around_a_vmap_a_loop_whose_rows_all_take_the_same_steps_has_its_gradient():
    def loss(w, n):
        return jax.vmap(lambda x: lax.fori_loop(0, n, lambda _, h: w * h, x))(XS[:, 0]).sum()

    assert_close(jax.jit(jax.grad(loopcost.with_scan(loss)))(0.5, 2), XS[:, 0].sum())


@pytest.mark.parametrize("wrap", [loopcost.with_scan, loopcost.fuse])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_a_second_call_outside_jit_compiles_nothing(wrap, transform):
    @jax.jit
    def function(a):
        return lax.scan(lambda h, _: (jnp.tanh(a @ h), None), a, length=20)[0].sum()

    def note(event, seconds, **_):
        compiles.extend([seconds] * event.endswith("backend_compile_duration"))

    wrapped, a, compiles = transform(wrap(function)), jnp.eye(3), []
    first = wrapped(a)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert_close(wrapped(a), first)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not compiles
