"""`fuse` rewrites only what it can reproduce, and `explain` promises of it only what it does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.experimental.ode import odeint

import loopcost
from loopcost._jax import algebra, jaxprs
from loopcost.workloads.other_packages import ROBERTSON_RATES, diffrax_loss


def looped(step, init, length=3):
    return lax.scan(lambda carry, _: (step(carry), None), init, length=length)[0]


def every_primitive(a):
    factors = lax.linalg.cholesky(a), lax.linalg.lu(a), lax.linalg.qr(a)
    factors += (lax.linalg.tridiagonal_solve(*a, a),)
    return a @ a, factors, lax.linalg.triangular_solve(a, a), a.sort(), a.at[0].set(1).at[1].add(1)


def test_this_jax_gives_those_primitives_no_parameter_that_fuse_does_not_know():
    eqns = jaxprs.equations(jax.make_jaxpr(every_primitive)(jnp.eye(3)).eqns)
    found = {eqn.primitive: eqn for eqn in eqns if eqn.primitive in algebra.KNOWN_PARAMETERS}
    assert found.keys() == algebra.KNOWN_PARAMETERS.keys()
    for primitive, eqn in found.items():
        assert not eqn.params.keys() - algebra.KNOWN_PARAMETERS[primitive], primitive
        assert algebra.read(eqn)
        assert not algebra.read(eqn.replace(params=eqn.params | {"new": True}))


STEPS = [
    lambda h, i: h.at[i].apply(jnp.cos),
    lambda h, i: h.at[i].set(h[0], mode="drop"),
    lambda h, i: h.at[jnp.stack([i, i])].add(h[:2], mode="clip"),
    lambda h, i: h.at[i].multiply(2.0),
    lambda h, i: h.at[:, i].max(0.5),
    lambda h, i: h.at[i].get(mode="fill", fill_value=1.0) + h,
    lambda h, i: jnp.sort(h, axis=0, descending=True),
    lambda h, i: lax.sort((h.T, h), num_keys=1)[1],
    lambda h, i: jnp.matmul(h, h.T, precision="highest") / 3,
    lambda h, i: jnp.einsum("ij,kj", h, h, preferred_element_type="float32") / 3,
    lambda h, i: jnp.tanh(h),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_body_gives_jaxs_answer_on_finite_values_and_on_others(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[place] for place in rng.integers(len(STEPS), size=3)]

    def function(h, indices):
        def body(h, i):
            for step in steps:
                h = step(h, i)
            return h, h[:2] @ h[0]

        return lax.scan(body, h, indices)

    finite, indices = rng.normal(size=(3, 3)).astype("float32"), rng.integers(-4, 5, size=2)
    other = finite.copy()
    other[rng.integers(3), rng.integers(3)] = rng.choice([np.nan, np.inf, -np.inf])
    plain, fused = jax.jit(function), jax.jit(loopcost.fuse(function))
    for h in (finite, other):
        for ours, theirs in zip(fused(h, indices), plain(h, indices), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_scatter_that_applies_a_function():
    def function(a):
        return looped(lambda h: (a @ h).at[0].apply(jnp.exp), jnp.ones(3))

    a = 0.3 * jnp.eye(3) + 0.1
    np.testing.assert_allclose(jax.jit(loopcost.fuse(function))(a), function(a), rtol=1e-5)


@pytest.mark.parametrize(
    "algorithm",
    [lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), lax.DotAlgorithmPreset.F32_F32_F32],
)
@pytest.mark.filterwarnings("ignore:loopcost.fuse makes no loop one GPU kernel")
def test_a_product_keeps_the_algorithm_that_it_names(algorithm):
    def function(a):
        return looped(lambda h: lax.dot(jnp.sort(h), a, precision=algorithm), a)

    traced = jax.jit(loopcost.fuse(function)).trace(jnp.eye(4))
    assert "algorithm" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("errors", "first", "index"),
    [(checkify.index_checks, 1.0, 7), (checkify.nan_checks, jnp.inf, 0)],
    ids=["an index", "a NaN"],
)
def test_checkify_around_it_loses_no_check_or_is_refused(errors, first, index):
    def function(a, h, i):
        return looped(lambda h: a @ h + h[i], h, length=1)

    def error(f, first, index):
        checked = jax.jit(checkify.checkify(f, errors))
        return checked(jnp.eye(2), jnp.array([first, 1.0]), index)[0].get()

    assert error(function, first, index) is not None
    if jax.__version_info__ >= (0, 12, 2):
        with pytest.raises(NotImplementedError, match=r"loopcost\.fuse"):
            error(loopcost.fuse(function), first, index)
        return
    assert error(loopcost.fuse(function), first, index) == error(function, first, index)
    assert error(loopcost.fuse(function), 1.0, 0) is None


def exact_sum(v):
    """In float32 it is 0."""
    return v @ jnp.ones(3, v.dtype)


def in_a_step(rows):
    def step(row):
        with jax.enable_x64(True):
            return exact_sum(row.astype("float64")).astype("float32")

    return lax.map(step, rows)[0]


def around_the_loop(rows):
    with jax.enable_x64(True):
        wide = rows.astype("float64")
        total, _ = lax.scan(lambda s, row: (s + exact_sum(row), None), 0 * wide[0, 0], wide)
        return total.astype("float32")


@pytest.mark.parametrize("wrap", [loopcost.fuse, loopcost.with_scan])
@pytest.mark.parametrize("function", [in_a_step, around_the_loop])
def test_a_local_float64_stays_float64(wrap, function):
    rows = jnp.array([[1e8, 1.0, -1e8]])
    assert jax.jit(function)(rows) == jax.jit(wrap(function))(rows) == wrap(function)(rows) == 1


@pytest.mark.parametrize("array", [jnp.array, np.array], ids=["jnp", "np"])
def test_the_gradient_of_odeint_with_literal_times(array):
    def loss(a):
        return odeint(lambda y, t, a: a @ y, jnp.ones(2), array([0.0, 1.0]), a).sum()

    a = -0.5 * jnp.eye(2)
    found, wanted = (jax.jit(jax.grad(f))(a) for f in (loopcost.fuse(loss), loss))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_stiff_diffrax_solve():
    pytest.importorskip("diffrax")
    rates = jnp.array(ROBERTSON_RATES)
    found, wanted = (
        jax.jit(jax.grad(f))(rates) for f in (loopcost.fuse(diffrax_loss), diffrax_loss)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-2)


@pytest.mark.parametrize("size", [4, 10, 24])
def test_explain_promises_what_fuse_then_does(size):
    def function(a):
        def step(h, x):
            return jnp.linalg.solve(a + h, a), x[:2] @ h[:2, :2]

        return lax.scan(step, a, jnp.ones((50, 4)))[1].sum()

    before, after = (
        loopcost.explain(f, 2 * jnp.eye(size), card="cpu").loops.iloc[0]
        for f in (function, loopcost.fuse(function))
    )
    assert (before.fuse == "makes it one kernel") == after.one_kernel == (size == 4)
    assert (before.fuse == "cannot help") == (len(after.kept_out_by) == len(before.kept_out_by))
    if size > 4:
        line = f"step (test_fuse_answers.py:{function.__code__.co_firstlineno + 2})"
        assert f"the LU of size {size} at {line}, where up to size" in str(before.fuse_leaves)


def test_explain_promises_no_kernel_for_a_loop_with_an_svd():
    def loss(a):
        def step(h, _):
            return jnp.linalg.svd(a @ h)[0], None

        return loopcost.scan(step, a, None, 100, checkpoint="nested")[0].sum()

    loops = loopcost.explain(jax.grad(loss), jnp.eye(4), card="cpu").loops
    with_svd = loops[loops.kept_out_by.map(lambda why: "an SVD" in str(why))]
    assert len(with_svd) and "makes it one kernel" not in list(with_svd.fuse)


def test_a_local_float64_loop_with_a_custom_rule():
    def function(rows):
        with jax.enable_x64(True):
            wide = rows.astype("float64")
            step = lambda total, row: (total + jax.nn.relu(exact_sum(row)), None)  # noqa: E731
            return lax.scan(step, 0 * wide[0, 0], wide)[0].astype("float32")

    assert jax.jit(loopcost.fuse(function))(jnp.array([[1e8, 1.0, -1e8]])) == 1


def test_explain_takes_a_loop_with_a_ref_and_a_custom_rule():
    def function(xs):
        total = jax.new_ref(0.0)

        def step(x):
            total[...] += jax.nn.relu(x)

        lax.map(step, xs)
        return total[...]

    assert len(loopcost.explain(function, jnp.ones(9), card="cpu").loops) == 1
