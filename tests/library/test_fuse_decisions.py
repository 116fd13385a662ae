"""`fuse` decides for a whole loop, and asks XLA for one kernel only where that is safe."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close

import loopcost
from loopcost._jax import jaxprs, kinds, one_kernel, versions
from loopcost.fusing import chunks
from loopcost.workloads import filters, operations

pytestmark = pytest.mark.filterwarnings("ignore:loopcost.fuse changed nothing")
on_an_older_xla = pytest.mark.skipif(
    versions.LOOPS_BECOME_ONE_KERNEL, reason="this XLA need not be asked"
)


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def is_one_kernel(function, *args):
    return loopcost.explain(function, *args, card="cpu").loops.query("depth == 0").one_kernel.all()


def test_the_same_cholesky_is_written_out_in_a_long_step_and_not_in_a_short_one():
    short, args = operations.one_operation("Cholesky", 5, 12)
    assert "lapack" in lowered(loopcost.fuse(short), *args)
    long = jax.grad(loopcost.fuse(filters.kalman_loss))
    assert "lapack" not in lowered(long, *filters.state_space(5, 10, sensors=10))


def test_what_gains_by_itself_is_written_out_in_a_loop_that_stays_out():
    def loss(a):
        def step(h, _):
            return jnp.linalg.svd(jnp.linalg.solve(a + h, a))[0], None

        return lax.scan(step, a, length=5)[0]

    text = lowered(loopcost.fuse(loss), 3 * jnp.eye(3))
    assert "gesdd" in text and "getrf" not in text and one_kernel.ATTRIBUTE not in text


@pytest.mark.skipif(not versions.LOOPS_BECOME_ONE_KERNEL, reason="a scatter keeps a loop out")
@pytest.mark.parametrize("name", ["histogram", "setting rows"])
def test_a_loop_that_is_one_kernel_already_keeps_its_scatter(name):
    loss, args = operations.one_operation(name, 5, 8)
    assert '.scatter"' in lowered(loopcost.fuse(loss), *args)


def test_a_loop_with_no_algebra_is_one_kernel_in_both_passes():
    loss, args = filters.orbits(20, 8)
    assert is_one_kernel(jax.grad(loopcost.fuse(loss)), *args)
    assert is_one_kernel(jax.grad(loss), *args) == (jax.__version_info__ >= (0, 12))


def test_a_later_vmap_that_makes_the_step_large_still_compiles():
    loss, (masses, start) = filters.orbits(3, 8)
    starts = start * jnp.linspace(1, 2, 200)[:, None, None]

    def gradient(loss):
        return jax.jit(jax.grad(lambda m: jax.vmap(partial(loss, m))(starts).sum()))(masses)

    assert_close(gradient(loopcost.fuse(loss)), gradient(loss))


def test_what_is_the_same_at_every_step_is_saved_once():
    def loss(a):
        def step(h, _):
            return jnp.tanh(jnp.linalg.cholesky(h @ jnp.cos(a).T + 9 * jnp.eye(4))), None

        return lax.scan(step, a, length=77)[0].sum()

    jaxpr = jax.make_jaxpr(jax.grad(loopcost.fuse(loss)))(jnp.eye(4)).jaxpr
    forward = next(filter(kinds.is_scan, jaxprs.equations(jaxprs.pruned(jaxpr).eqns)))
    stacks = [var.aval for var in forward.outvars if var.aval.shape[:1] == (77,)]
    assert 0 < len(stacks) <= 4 and all(aval.dtype == "float32" for aval in stacks)


def test_a_loop_with_a_ref_has_its_algebra_written_out_one_by_one():
    def function(a):
        total = jax.new_ref(0.0)

        def step(h, _):
            total[...] += h.sum()
            return jnp.linalg.solve(a + h, a), None

        return lax.scan(step, a, length=4)[0], total[...]

    a = 2 * jnp.eye(3)
    assert "lapack" not in lowered(loopcost.fuse(function), a)
    assert_close(jax.jit(loopcost.fuse(function))(a), jax.jit(function)(a))


def test_sharded_arguments_get_no_kernel_that_would_have_to_hold_a_collective():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    loss, (masses, start) = filters.orbits(5, 8)
    start = jax.device_put(start, jax.NamedSharding(mesh, jax.P("d")))
    assert_close(jax.jit(loopcost.fuse(loss))(masses, start), jax.jit(loss)(masses, start))


READINGS = np.random.default_rng(0).normal(size=(3000, 4)).astype("float32")


@on_an_older_xla
@pytest.mark.parametrize(
    "xs", [READINGS, np.ones_like(READINGS), READINGS[:, :0]], ids=["large", "uniform", "empty"]
)
def test_a_constant_operand_does_not_abort_the_compiler(xs):
    def function(h, unread):
        return lax.scan(lambda h, x: (jnp.sin(h) + x.sum() + 0 * unread, None), h, xs)[0]

    assert one_kernel.ATTRIBUTE in lowered(loopcost.fuse(function), jnp.ones(4), 1)
    assert_close(*(jax.jit(f)(jnp.ones(4), 1) for f in (loopcost.fuse(function), function)))


def of_every_plain_kind(x, key):
    i = lax.convert_element_type(9 * x, "int32")
    unary = "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp"
    unary += " exp2 expm1 floor is_finite lgamma log log1p logistic neg round rsqrt sign sin sinh"
    unary += " sqrt square tan tanh cumlogsumexp cummax cummin cumprod cumsum"
    found = [getattr(lax, name)(x) for name in unary.split()]
    found += [getattr(lax, n)(x, x[::-1]) for n in ("atan2", "pow", "rem", "nextafter", "complex")]
    found += [i >> 1, i << 1, lax.shift_right_logical(i, 1), ~i ^ i, lax.reduce_precision(x, 5, 10)]
    found += [x.argmax(), x.argmin(), x.prod(), x.max(), (x > 0).all(), x[i], x.at[i[0]].mul(2.0)]
    keys = jax.random.split(jax.random.fold_in(key, i[0]))
    return [*found, jax.random.normal(keys[0], (4,)), jax.random.randint(keys[1], (), 0, 9)]


@on_an_older_xla
def test_each_primitive_that_becomes_plain_operations_compiles_in_a_kernel():
    def function(xs, key):
        return lax.map(lambda x: of_every_plain_kind(x, key), xs)

    args = jnp.linspace(0.1, 0.4, 8).reshape(2, 4), jax.random.key(0)
    assert one_kernel.ATTRIBUTE in lowered(loopcost.fuse(function), *args)
    for ours, theirs in zip(
        *(jax.jit(f)(*args) for f in (loopcost.fuse(function), function)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@on_an_older_xla
def test_explain_blames_the_size_and_not_a_product():
    def function(a):
        return lax.scan(lambda h, _: (jnp.sin(h @ a) @ h + jnp.cos(a @ h) @ a, None), a, length=9)[
            0
        ]

    (loop,) = loopcost.explain(function, jnp.eye(6), card="cpu").loops.itertuples()
    assert loop.kept_out_by == ["the memory that a step touches"]
    assert loop.fuse == "makes it one kernel"


@pytest.mark.parametrize(
    ("function", "shape"), [(jnp.sort, (64, 8)), (lambda a: jnp.linalg.qr(a)[0], (128, 6, 1))]
)
def test_no_kernel_is_requested_for_what_sums_a_large_array_once_written_out(function, shape):
    def looped(a):
        return lax.scan(lambda h, _: (function(jnp.sin(h + a)), None), a, length=3)[0]

    assert one_kernel.ATTRIBUTE not in lowered(loopcost.fuse(looped), jnp.ones(shape))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [64, 67])
def test_a_scan_in_chunks_gives_the_same_outputs_and_gradient(monkeypatch, length, reverse):
    monkeypatch.setattr(versions, "DECLINES_LARGE_STACKS", True)
    monkeypatch.setattr(chunks, "BYTES_IN_A_CHUNK", 1500)
    split, sizes = chunks.scan_in_chunks, []
    monkeypatch.setattr(chunks, "scan_in_chunks", lambda *a: sizes.append(a[-1]) or split(*a))

    def function(w, xs):
        def step(h, x):
            h = jnp.sort(jnp.tanh(w * h + x))
            return h, (h, h[0] > 0)

        last, (states, flags) = lax.scan(step, w, xs, reverse=reverse)
        return last.sum() + (states * xs).sum(), (states, flags)

    args = READINGS[0], READINGS[:length]
    steps = (
        jax.jit(jax.grad(f, (0, 1), has_aux=True)) for f in (loopcost.fuse(function), function)
    )
    assert_close(*(step(*args) for step in steps))
    assert sizes


ORDINARY_FUNCTIONS = {
    "norm.cdf": jax.scipy.stats.norm.cdf,
    "log2": lambda e: jnp.log2(1 + e * e),
    "interp": lambda e: jnp.interp(e, jnp.linspace(-3, 3, 9), jnp.arange(9.0)),
    "gammaln": lambda e: jax.scipy.special.gammaln(1 + e * e),
    "t.logpdf": lambda e: jax.scipy.stats.t.logpdf(e, 3 + e * e),
    "vonmises.pdf": lambda e: jax.scipy.stats.vonmises.pdf(e, 1 + e * e),
    "ldexp": lambda e: jnp.ldexp(e, 2),
}


@pytest.mark.parametrize("name", ORDINARY_FUNCTIONS)
def test_an_ordinary_function_does_not_keep_a_filter_out_of_its_kernel(name):
    def loss(a):
        def step(h, _):
            root = jnp.linalg.cholesky(h @ h.T + 5 * jnp.eye(4))
            return jnp.tanh(jnp.linalg.solve(root, a)), ORDINARY_FUNCTIONS[name](root[3, :2])

        return lax.scan(step, a, length=5)[1].sum()

    fused, a = jax.value_and_grad(loopcost.fuse(loss)), jnp.asarray(READINGS[:4])
    assert is_one_kernel(loopcost.fuse(loss), a) and "custom_call" not in lowered(fused, a)
    assert_close(jax.jit(fused)(a), jax.jit(jax.value_and_grad(loss))(a))


@pytest.mark.skipif(not versions.BARRIERS_HOLD, reason="this XLA fuses through a barrier")
def test_a_written_out_product_computes_a_costly_operand_once():
    def oscillators(h, w):
        return lax.scan(lambda h, _: (h + w @ jnp.sin(h), None), h, length=9)[0]

    def sines(function):
        compiled = jax.jit(function).lower(jnp.ones((8, 20)), jnp.eye(8)).compile()
        return compiled.cost_analysis()["transcendentals"]

    assert (
        " dot("
        not in jax.jit(loopcost.fuse(oscillators))
        .lower(jnp.ones((8, 20)), jnp.eye(8))
        .compile()
        .as_text()
    )
    assert sines(loopcost.fuse(oscillators)) == sines(oscillators)


def test_a_complex_qr_is_left_to_lapack_where_a_real_one_is_not():
    def iterate(a):
        return lax.scan(lambda q, _: (jnp.linalg.qr(a @ q)[0], None), a, length=9)[0]

    assert "geqrf" in lowered(loopcost.fuse(iterate), jnp.eye(11, dtype="complex64"))
    assert "geqrf" not in lowered(loopcost.fuse(iterate), jnp.eye(6))


@pytest.mark.filterwarnings("error:loopcost.fuse")
@pytest.mark.skipif(not versions.LOOPS_BECOME_ONE_KERNEL, reason="fuse asks for the kernel")
def test_it_warns_of_a_loop_whose_dot_is_in_one_kernel_already_unless_that_is_batched():
    def shrink(q):
        return lax.scan(lambda q, _: (q / (1 + q @ q), None), q, length=100)[0]

    with pytest.warns(UserWarning, match="changed nothing in shrink"):
        jax.jit(loopcost.fuse(shrink))(jnp.ones(6))
    assert "dot_general" not in lowered(jax.vmap(loopcost.fuse(shrink)), jnp.ones((3, 6)))


def test_a_loop_of_no_steps_has_no_nan_in_its_gradient():
    def loss(a):
        return lax.scan(lambda h, _: (jnp.sqrt(a) @ h, None), a + 1, length=0)[0].sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loopcost.fuse(loss)))(jnp.zeros((4, 4))), 1)


def test_an_inverse_in_a_local_float64():
    def inverse(a):
        with jax.enable_x64(True):
            return jnp.linalg.inv(a.astype("float64")).astype("float32")

    function, stack = partial(lax.map, inverse), jnp.asarray(READINGS[:20].reshape(5, 4, 4))
    assert_close(jax.jit(loopcost.fuse(function))(stack), jax.jit(function)(stack))
