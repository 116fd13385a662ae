"""`loopcost.while_loop` gives the values of `lax.while_loop`, and a Python loop's derivatives."""

from functools import partial

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify, io_callback
from support import assert_close, least_named, temp_bytes

import loopcost
from loopcost.loops.reverse import online


def python_loop(cond, body, carry, max_steps=None):
    steps = 0
    while steps != max_steps and cond(carry):
        carry, steps = body(carry), steps + 1
    return carry


INGREDIENTS = [
    "keys",
    "product",
    "ring buffer",
    "ignored norm",
    "cond",
    "custom rule",
    "inner loop",
]


@jax.custom_vjp
def clipped(h):
    return h


clipped.defvjp(lambda h: (h, None), lambda _, ct: (jnp.clip(ct, -0.3, 0.3),))


def random_loss(parts, loop, w, h, end):
    def body(c):
        c, drive = dict(c), 0.9 * c["h"] + 0.1 * w[0]
        if "product" in parts:
            drive += 0.1 * w @ c["h"]
        if "keys" in parts:
            c["key"], key = jax.random.split(c["key"])
            drive += 0.1 * jax.random.normal(key, h.shape)
        if "ring buffer" in parts:
            drive += 0.1 * c["ring"][(c["i"] + 1) % 5]
            c["ring"] = c["ring"].at[c["i"] % 5].set(c["h"])
        if "cond" in parts:
            drive = lax.cond(c["i"] % 2 == 0, jnp.sin, jnp.tanh, drive)
        if "custom rule" in parts:
            drive = clipped(drive)
        if "inner loop" in parts:
            inner = loop.func if isinstance(loop, partial) else loop
            _, drive = inner(
                lambda s: s[0] < c["i"] % 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, drive)
            )
        if "ignored norm" in parts:
            c["norm"] = jnp.linalg.norm(0 * drive)
        return c | {
            "h": jnp.sin(drive),
            "i": c["i"] + 1,
            "total": c["total"] + jnp.cos(c["i"]) * drive[0],
        }

    init = {"h": h, "i": 0, "key": jax.random.key(0), "ring": jnp.ones((5, 4))}
    final = loop(lambda c: c["i"] < end, body, init | {"norm": 0.0, "total": 0.0})
    return final["h"].sum() + final["total"]


@pytest.mark.parametrize("seed", range(7))
def test_gradients_agree_with_a_python_loop(seed):
    rng = np.random.default_rng(seed)
    parts = {name for name in INGREDIENTS if rng.random() < 0.3}
    bound, unroll = [None, 1, 6, 25, 1000][rng.integers(5)], int(rng.choice([1, 1, 2, 3]))
    w, h = (rng.normal(size=shape).astype("float32") for shape in [(4, 4), (4,)])

    def ours(memory):
        loop = partial(loopcost.while_loop, max_steps=bound, unroll=unroll, memory=memory)
        return jax.jit(jax.value_and_grad(partial(random_loss, parts, loop), (0, 1)))

    limit = None
    if rng.random() < 0.5:
        limit = int(least_named(lambda: ours(1)(w, h, 1.0)) * 3 ** rng.random())
        assert temp_bytes(ours(limit), w, h, 1.0) <= limit
    gradient = ours(limit)
    expected = jax.value_and_grad(
        partial(random_loss, parts, partial(python_loop, max_steps=bound)), (0, 1)
    )
    for end in (0.0, float(rng.integers(1, 6)), float(rng.integers(6, 40))):
        assert_close(gradient(w, h, end), expected(w, h, end), rtol=1e-3)


def counted_loss(loop, w, n, on_step=None):
    def body(c):
        if on_step:
            jax.debug.callback(on_step, c[1])
        return c[0] + 1, c[1] + 0.01 * jnp.sin(w * c[1] + c[0])

    return loop(lambda c: c[0] < n, body, (0, jnp.float32(0.3)))[1]


@pytest.mark.parametrize(("slots", "unroll"), [(5, 1), (6, 4), (12, 1), (12, 2), (8, 4)])
def test_every_count_of_steps_with_few_slots(slots, unroll, monkeypatch):
    monkeypatch.setattr(online, "default_slots", lambda *_: slots)
    ours = jax.jit(jax.grad(partial(counted_loss, partial(loopcost.while_loop, unroll=unroll))))
    forward_mode = jax.jit(jax.jacfwd(partial(counted_loss, lax.while_loop)))
    for n in [*range(140), 1000, 5000]:
        assert_close(ours(0.7, n), forward_mode(0.7, n), rtol=2e-3)


@pytest.mark.parametrize(("n", "passes"), [(20, 2), (200, 3), (2000, 3.1)])
def test_work_follows_the_steps_taken(n, passes):
    calls = []
    loop = partial(loopcost.while_loop, max_steps=2000)
    jax.jit(jax.grad(lambda w: counted_loss(loop, w, n, calls.append)))(0.7).block_until_ready()
    jax.effects_barrier()
    assert 2 * n <= len(calls) <= passes * n


def shrinking(loop, w, x):
    """A step from below 1 would take the root of a negative number."""
    return loop(lambda c: c > 1, lambda c: w * jnp.sqrt(c - 1) + 0.5 * c - 0.6, x) * w


STARTS = jnp.array([0.5, 1.5, 40.0, 3000.0])
TRANSFORMS = {
    "value": lambda f: lambda w: jax.vmap(f, (None, 0))(w, STARTS),
    "vmap of grad": lambda f: lambda w: jax.vmap(jax.grad(f, (0, 1)), (None, 0))(w, STARTS),
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(f, (None, 0))(w, STARTS).sum()),
    "grad of vmap of jit": lambda f: jax.grad(
        lambda w: jax.vmap(jax.jit(f), (None, 0))(w, STARTS).sum()
    ),
    "grad of two vmaps": lambda f: jax.grad(
        lambda w: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(jnp.stack([w, w / 2]), STARTS).sum()
    ),
    "jvp of vmap": lambda f: (
        lambda w: jax.jvp(lambda w: jax.vmap(f, (None, 0))(w, STARTS), (w,), (w,))
    ),
    "vmap of jacfwd": lambda f: lambda w: jax.vmap(jax.jacfwd(f, (0, 1)), (None, 0))(w, STARTS),
    "jacrev": lambda f: jax.jacrev(lambda w: jnp.stack([f(w, 40.0), f(w, 9.0)])),
    "grad of checkpoint": lambda f: jax.grad(lambda w: jax.checkpoint(f)(w, 40.0)),
    "grad of scan": lambda f: jax.grad(
        lambda w: loopcost.scan(lambda c, x: (f(w, x + c), None), 0.0, STARTS)[0]
    ),
    "hessian": lambda f: jax.hessian(lambda w: f(w, 40.0)),
    "grad of vmap of grad": lambda f: jax.grad(
        lambda w: jax.vmap(jax.grad(f), (None, 0))(w, STARTS).sum()
    ),
    "jacfwd of jacfwd": lambda f: jax.jacfwd(jax.jacfwd(lambda w: f(w, 40.0))),
}


def masked_scan(cond, body, init):
    """Differentiable by JAX in every way. A lane that has stopped steps from a safe value."""

    def step(c, _):
        return jnp.where(cond(c), body(jnp.where(cond(c), c, 2.0)), c), None

    return lax.scan(step, init, length=30)[0]


@pytest.mark.parametrize("options", [{}, {"unroll": 2, "max_steps": 30}], ids=str)
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_transformations_with_no_nan_from_a_step_not_taken(name, options):
    def run(loop):
        return jax.jit(TRANSFORMS[name](partial(shrinking, loop)))(jnp.float32(0.3))

    assert_close(run(partial(loopcost.while_loop, **options)), run(masked_scan))


def test_undifferentiated_it_is_one_plain_loop_and_stops_at_its_bound():
    def count(**options):
        return loopcost.while_loop(lambda i: i < 10, lambda i: i + 1, 0, **options)

    assert [count(), count(max_steps=0), count(max_steps=7, unroll=3), count(unroll=4)] == [
        10,
        0,
        7,
        10,
    ]
    assert count(max_steps=7, unroll=True) == 7
    text = jax.jit(partial(shrinking, loopcost.while_loop)).lower(0.3, 9.0).as_text()
    assert text.count("stablehlo.while") == 1 and "dynamic_update_slice" not in text


def test_what_only_cond_reads_has_a_zero_gradient_and_an_eager_jvp_works():
    def loss(end, w):
        return loopcost.while_loop(lambda c: c < end, lambda c: c * w, 1.0)

    assert jax.grad(loss)(7.0, 2.0) == 0
    assert jax.jvp(partial(loss, 7.0), (2.0,), (1.0,)) == (8, 12)


def test_an_effect_happens_once_a_step_and_refuses_only_a_gradient():
    calls = []

    def loss(w):
        def body(c):
            io_callback(calls.append, None, lax.stop_gradient(c), ordered=True)
            return c * w

        return loopcost.while_loop(lambda c: c < 20, body, 1.0, unroll=4)

    assert loss(2.0) == 32 and calls == [1, 2, 4, 8, 16]
    with pytest.raises(ValueError, match="uses an io_callback"):
        jax.grad(loss)(2.0)


def test_a_check_in_the_body_fires_and_leaves_the_gradient_alone():
    def loss(w):
        def body(c):
            checkify.check(c < 10, "too large")
            return c * w

        return loopcost.while_loop(lambda c: c < 12, body, 1.0)

    checked = checkify.checkify(loss)
    assert checked(2.0)[0].get() is None and "too large" in checked(11.0)[0].get()
    assert jax.grad(lambda w: checked(w)[1])(2.0) == 32


def wide_loss(loop, w, h):
    return loop(lambda c: c[0] < 50, lambda c: (c[0] + 1, jnp.tanh(w * c[1])), (0, h))[1].sum()


@pytest.mark.parametrize("bound", [64, 5000])
def test_the_default_holds_little_more_than_equinox(bound):
    rival = partial(eqxi.while_loop, kind="checkpointed")
    ours, theirs = (
        temp_bytes(
            jax.grad(partial(wide_loss, partial(loop, max_steps=bound))), 0.5, jnp.ones(4096)
        )
        for loop in (loopcost.while_loop, rival)
    )
    assert ours <= 1.5 * theirs


def test_a_scan_and_a_while_loop_inside_it_share_a_limit():
    def held(limit):
        def loss(w):
            inner = partial(loopcost.while_loop, memory=limit)
            step = lambda h, _: (h + wide_loss(inner, w, h) / 4096, None)  # noqa: E731
            return loopcost.scan(step, jnp.ones(4096), length=30, memory=limit)[0].sum()

        return temp_bytes(jax.grad(loss), 0.5)

    least = least_named(lambda: held(1000))
    assert held(least) <= least and held(4 * least) <= 4 * least


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_on_several_devices(mode):
    def loss(loop, w, h):
        return loop(lambda c: c[0] < 30, lambda c: (c[0] + 1, jnp.sin(w * c[1])), (0, h))[1].sum()

    args = jnp.float32(1.1), jnp.linspace(0, 1, 8)
    expected = jax.grad(partial(loss, python_loop), (0, 1))(*args)
    ours = local = partial(loss, partial(loopcost.while_loop, max_steps=40, unroll=2))
    specs, explicit = (P(), P("data")), (jax.sharding.AxisType.Explicit,)
    if mode == "shard_map":
        ours = jax.shard_map(lambda *a: lax.psum(local(*a), "data"), in_specs=specs, out_specs=P())
    with jax.set_mesh(jax.make_mesh((4,), ("data",), explicit, devices=jax.devices("cpu"))):
        found = jax.jit(jax.grad(ours, (0, 1)))(*map(jax.device_put, args, specs))
    assert found[1].addressable_shards[0].data.shape == (2,)
    assert_close(found, expected)


@pytest.mark.parametrize(
    "config", [partial(jax.numpy_dtype_promotion, "strict"), jax.enable_x64, jax.checking_leaks]
)
@pytest.mark.slow
def test_under_other_configurations(config):
    loop = partial(loopcost.while_loop, max_steps=60, unroll=2)
    with config():
        found = jax.jit(jax.grad(partial(wide_loss, loop)))(1.5, jnp.ones(2))
        assert_close(found, jax.grad(partial(wide_loss, python_loop))(1.5, jnp.ones(2)))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_steps": -1}, ValueError, "max_steps must be at least 0"),
        ({"max_steps": 2.5}, TypeError, "max_steps must be an int"),
        ({"unroll": -1}, ValueError, "unroll must be at least 1"),
        ({"unroll": True}, ValueError, "length must then be known"),
        ({"unroll": 10**6}, ValueError, "write out 1,000,000 steps"),
        ({"memory": "lots"}, ValueError, "memory must be"),
    ],
)
def test_bad_options_name_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        loopcost.while_loop(lambda i: i < 3, lambda i: i + 1, 0, **options)


@pytest.mark.parametrize("name", ["grad of vmap", "jacrev", "jvp of vmap"])
def test_with_scan_makes_a_librarys_loop_differentiable(name):
    ours = loopcost.with_scan(partial(shrinking, lax.while_loop), while_loop=loopcost.while_loop)
    assert_close(
        *(jax.jit(TRANSFORMS[name](f))(0.3) for f in (ours, partial(shrinking, masked_scan)))
    )


def test_with_scan_reaches_traced_bounds_and_loops_that_are_already_batched():
    def power(w, n):
        return lax.fori_loop(0, n, lambda _, c: c * w, 1.0)

    assert jax.jit(jax.grad(loopcost.with_scan(power)))(2.0, 4) == 32
    with (
        pytest.warns(UserWarning, match="found no scan"),
        pytest.raises(ValueError, match="Reverse"),
    ):
        jax.jit(jax.grad(loopcost.with_scan(power, while_loop=None)))(2.0, 4)

    def total(loop, w):
        return jax.vmap(partial(shrinking, loop, w))(STARTS).sum()

    ours = loopcost.with_scan(partial(total, lax.while_loop), while_loop=loopcost.while_loop)
    assert_close(ours(0.3), total(masked_scan, 0.3))
    with pytest.raises(ValueError, match="inside the vmap"):
        jax.grad(ours)(0.3)
