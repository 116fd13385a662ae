"""Every derivative, in any order and on any mesh, whatever the schedule."""

import re
import warnings
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import assert_close, temp_bytes

import loopcost


def by_while(step, x, n, **options):
    def body(held):
        return held[0] + 1, step(held[1])

    return loopcost.while_loop(lambda held: held[0] < n, body, (n * 0, x), **options)[1]


def by_scan(scan, step, x, n, **options):
    return scan(lambda h, _: (step(h), None), x, None, n, **options)[0]


STOCK = partial(by_scan, lax.scan)
LOOPS = {
    "while_loop": by_while,
    "bounded and unrolled": partial(by_while, max_steps=40, unroll=3),
    "binomial": partial(by_scan, loopcost.scan, checkpoint="binomial", slots=3),
}
MODES = {"f": jax.jacfwd, "r": jax.jacrev}


def derivative(order, function):
    """The last letter of `order` is the innermost derivative."""
    return jax.jit(reduce(lambda f, mode: MODES[mode](f), reversed(order), function))


@jax.custom_jvp
def straight_through(h):
    return jnp.sin(h)


straight_through.defjvp(lambda primals, tangents: (jnp.sin(*primals), *tangents))


def orbit(loop, w):
    """That rule gives it a Hessian that is not symmetric."""

    def step(h):
        return 0.6 * h + 0.2 * jnp.sin(w[0] * h) + 0.3 * w[1] * straight_through(h)

    return loop(step, 0.5 * w[1], 14) ** 2


W = jnp.array([1.3, 0.7])


@pytest.mark.parametrize("order", ["f", "ff", "fr", "rf", "rr"])
@pytest.mark.parametrize("loop", LOOPS)
def test_first_and_second_derivatives(loop, order):
    found, expected = (derivative(order, partial(orbit, f))(W) for f in (LOOPS[loop], STOCK))
    assert_close(found, expected, rtol=1e-3)
    assert len(order) == 1 or abs(expected[0, 1] / expected[1, 0] - 1) > 0.01


@pytest.mark.parametrize(
    ("loop", "order"), [("while_loop", "rrr"), ("while_loop", "rfr"), ("binomial", "frr")]
)
@pytest.mark.slow
def test_third_derivatives(loop, order):
    found, expected = (derivative(order, partial(orbit, f))(W) for f in (LOOPS[loop], STOCK))
    assert_close(found, expected, rtol=2e-3)


@pytest.mark.parametrize("options", [{"block": 4}, {"hoist": True, "unroll": 2}], ids=str)
@pytest.mark.slow
def test_meta_learning_through_xs_and_ys_with_steps_left_over(options):
    """The outer gradient is in values that the inner one holds fixed."""

    def loss(scan, w, xs):
        final, ys = scan(lambda h, x: (jnp.tanh(w * h + x), h * x), jnp.ones(2), xs, reverse=True)
        return final.sum() + (ys**2).sum()

    def after_a_step(scan, xs):
        return loss(scan, W - 0.1 * jax.grad(partial(loss, scan))(W, xs), xs)

    xs = jnp.linspace(-1, 1, 46).reshape(23, 2)
    scans = partial(loopcost.scan, checkpoint="binomial", **options), lax.scan
    assert_close(*(jax.jit(jax.grad(partial(after_a_step, s)))(xs) for s in scans), rtol=1e-3)


@pytest.mark.parametrize("loop", ["while_loop", "binomial"])
def test_a_backward_rule_is_differentiated_if_it_is_linear_and_else_refused(loop):
    def second(loop, backward):
        sine = jax.custom_vjp(jnp.sin)
        sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda slope, ct: (backward(slope * ct),))
        return jax.jit(jax.grad(jax.grad(lambda w: loop(lambda h: sine(w * h), 0.5, 6))))(1.3)

    assert_close(*(second(f, lambda ct: 0.9 * ct) for f in (LOOPS[loop], STOCK)))
    with pytest.raises(TypeError, match="write that as a custom_jvp"):
        second(LOOPS[loop], jnp.tanh)


@pytest.mark.parametrize("loop", [by_while, partial(by_scan, loopcost.scan)])
def test_a_limit_is_for_a_first_derivative_and_a_second_says_so(loop):
    def loss(w):
        return loop(lambda h: jnp.sin(w * h), jnp.ones(1024), 2000, memory=200_000).sum()

    with warnings.catch_warnings(action="error"):
        assert temp_bytes(jax.grad(loss), 1.1) <= 200_000
        assert temp_bytes(jax.jacfwd(loss), 1.1) <= 200_000
    with pytest.warns(UserWarning, match="memory= limits a first derivative"):
        assert temp_bytes(jax.grad(jax.grad(loss)), 1.1) <= 4 * 200_000


def on_four_devices():
    return jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")))


XS, COUNTS = np.float32([0.3, 0.5, 0.7, 0.9]), np.int32([1, 3, 0, 150])


def each_by_itself(step):
    return lambda w: sum(STOCK(partial(step, w), x, n) for x, n in zip(XS, COUNTS, strict=True))


@pytest.mark.parametrize("options", [{}, {"unroll": 3, "max_steps": 200}], ids=str)
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_each_device_stops_at_its_own_step(how, options):
    def step(w, h):
        return jnp.sin(jnp.where(h > 0, h, jax.nn.softplus(w)) * jnp.exp(w))

    def local(w, x, n):
        return by_while(partial(step, w), x, n.reshape(()), **options)

    mapped = jax.vmap(local, (None, 0, 0))
    if how == "shard_map":
        mapped = jax.shard_map(local, in_specs=(P(), P("d"), P("d")), out_specs=P("d"))
    expected = jax.grad(each_by_itself(step))(0.2)
    with on_four_devices():
        args = jnp.float32(0.2), jax.device_put(XS, P("d")), jax.device_put(COUNTS, P("d"))
        gradient = jax.jit(jax.grad(lambda *args: mapped(*args).sum()))
        if how == "shard_map":
            assert not re.search(
                r'op_name="[^"]*while/body[^"]*psum', gradient.lower(*args).compile().as_text()
            )
        assert_close(gradient(*args), expected)


@jax.custom_jvp
def sine_by_a_rule(w, h):
    return jnp.sin(w * h)


sine_by_a_rule.defjvps(
    lambda dw, _, w, h: dw * h * jnp.cos(w * h), lambda dh, _, w, h: dh * w * jnp.cos(w * h)
)


def gradient_on_four_devices(step, w, cast=lambda w: w):
    def local(w, x, n):
        return by_while(partial(step, cast(w)), x, n[0])

    mapped = jax.shard_map(local, in_specs=(P(), P("d"), P("d")), out_specs=P("d"))
    with on_four_devices():
        args = jnp.float32(w), jax.device_put(XS, P("d")), jax.device_put(COUNTS, P("d"))
        return jax.jit(jax.grad(lambda *args: mapped(*args).sum()))(*args)


@pytest.mark.parametrize(
    "step",
    [lambda w, h: STOCK(lambda h: jnp.sin(w * h), h, 2), sine_by_a_rule],
    ids=["an inner loop", "a custom rule"],
)
def test_a_shared_weight_whose_cast_cannot_leave_the_loop(step):
    assert_close(gradient_on_four_devices(step, 0.7), jax.grad(each_by_itself(step))(0.7))


def test_a_gradient_in_which_devices_would_wait_for_one_another_is_refused():
    def step(w, h):
        return STOCK(lambda h: lax.cond(h.sum() > 0, lambda: jnp.sin(w * h), lambda: h), h, 2)

    with pytest.raises(ValueError, match=r"lax.pcast\(value, \('d',\), to='varying'\)"):
        gradient_on_four_devices(step, 0.7)
    as_advised = partial(lax.pcast, axis_name=("d",), to="varying")
    expected = jax.grad(each_by_itself(step))(0.7)
    assert_close(gradient_on_four_devices(step, 0.7, as_advised), expected)


@pytest.mark.parametrize("inside", [False, True], ids=["grad of vmap", "vmap of grad"])
@pytest.mark.parametrize("loop", ["while_loop", "binomial"])
def test_a_mean_over_the_batch_in_the_body(loop, inside):
    def gradient(loop):
        def one(x):
            return loop(lambda h: jnp.sin(h) + 0.1 * lax.pmean(h, "batch"), x, 12)

        if inside:
            return jax.vmap(jax.grad(one), axis_name="batch")(XS)
        return jax.grad(lambda xs: jax.vmap(one, axis_name="batch")(xs).sum())(XS)

    assert_close(gradient(LOOPS[loop]), gradient(STOCK))


@pytest.mark.parametrize("loop", ["while_loop", "binomial"])
def test_a_shared_weight_has_one_gradient_for_the_whole_batch(loop):
    def one(w, x, n):
        steps = n if loop == "while_loop" else 20
        return LOOPS[loop](lambda z: jnp.tanh(w @ z + x), x, steps).sum()

    w, xs = jnp.ones((256, 256)), jnp.ones((128, 256))
    gradient = jax.grad(lambda *args: jax.vmap(one, (None, 0, 0))(*args).sum())
    assert temp_bytes(gradient, w, xs, jnp.arange(128)) < len(xs) * w.nbytes / 2


@pytest.mark.parametrize("max_steps", [None, 5])
def test_with_jit_disabled_it_is_as_lax_is(max_steps):
    loop, start = partial(loopcost.while_loop, max_steps=max_steps), np.ones(2)

    def body(carry):
        term, total = carry
        term *= 2
        return term, total + term

    with jax.disable_jit():
        halved = jax.vmap(lambda x: loop(lambda v: v > 1, lambda v: v / 2, x))(jnp.array([3.0, 40]))
        total = loop(lambda carry: carry[0][0] < 8, body, (start, start))[1]
    assert halved.tolist() == [3 / 4, 40 / 2 ** (max_steps or 6)]
    assert total.tolist() == [15, 15] and start.tolist() == [1, 1]


def test_an_empty_batch_and_one_of_a_symbolic_size():
    def one(w, x):
        return loopcost.while_loop(lambda v: v > 1, lambda v: w * v, x, memory="1 MB")

    gradient = jax.jit(jax.grad(lambda w, xs: jax.vmap(one, (None, 0))(w, xs).sum()))
    assert gradient(0.5, jnp.ones(0)) == 0
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32")
    exported = jax.export.export(gradient)(jnp.float32(0.5), any_size)
    assert exported.call(jnp.float32(0.5), jnp.array([0.5, 2, 4])) == 2 + 4


@jax.custom_vjp
def normalized(x):
    return x


normalized.defvjp(lambda x: (x, None), lambda _, ct: (ct / jnp.abs(ct) + 0.1,))


def printing(x):
    jax.debug.print("")
    return x


@pytest.mark.parametrize("inside", [False, True], ids=["grad of vmap", "vmap of grad"])
@pytest.mark.parametrize("extra", [normalized, printing, "a mean"])
def test_a_step_not_taken_adds_nothing_whatever_the_body_holds(extra, inside):
    counts = [1, 3, 0, 4]

    def step(w, x, left):
        if extra == "a mean":
            return jnp.sin(w * x) + lax.pmean(x, "batch")
        return extra(jnp.sin(x) * jnp.sqrt(w * left))

    def ours(w, x, n):
        held = loopcost.while_loop(
            lambda h: h[0] > 0, lambda h: (h[0] - 1, step(w, h[1], h[0])), (n, x)
        )
        return held[1]

    def masked(w, x, n):
        return reduce(lambda x, i: jnp.where(i < n, step(w, x, n - i), x), range(max(counts)), x)

    def gradient(one):
        batch = partial(jax.vmap, in_axes=(None, 0, 0), axis_name="batch")
        if inside:
            return batch(jax.grad(one))(0.7, XS, jnp.array(counts)).sum()
        return jax.grad(lambda w: batch(one)(w, XS, jnp.array(counts)).sum())(0.7)

    def by_itself(w, x, n):
        return reduce(lambda x, i: step(w, x, n - i), range(n), x)

    if extra == "a mean":
        expected = gradient(masked)
    else:
        expected = sum(jax.grad(by_itself)(0.7, x, n) for x, n in zip(XS, counts, strict=True))
    assert_close(gradient(ours), expected)
