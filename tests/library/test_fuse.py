"""`fuse` changes only rounding, keeps every derivative, and makes one kernel."""

import itertools
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.scipy.linalg import cho_solve

import loopcost
from loopcost._jax import versions
from loopcost.fusing import decision
from loopcost.workloads import filters

A = jnp.array([[4.0, 1, 0], [2, 5, 1], [0, 6, 3]])


def in_a_loop(function):
    """`function` of the first slice of each argument, so that XLA cannot hoist it."""
    return lambda *stacks: lax.map(lambda some: function(*some), stacks)


def leaves_the_kernel(function, *args):
    text = jax.jit(function).lower(*args).as_text()
    scatters = '.scatter"' in text and not versions.LOOPS_BECOME_ONE_KERNEL
    return scatters or "lapack" in text or ".sort" in text


def with_a_sort(function):
    """It then has an obstacle, so that its products and scatters are written out on any JAX."""
    return lambda *args: (function(*args), jnp.sort(args[0].real.ravel()[:2]))


def assert_close(ours, theirs, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        np.testing.assert_array_equal(np.isfinite(a), np.isfinite(b))
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a[np.isfinite(b)], b[np.isfinite(b)], 0, tolerance * scale)


def both(function, *stacks):
    looped = in_a_loop(function)
    fused = loopcost.fuse(in_a_loop(with_a_sort(function)))
    assert not leaves_the_kernel(fused, *stacks)
    assert "dot_general" not in jax.jit(fused).lower(*stacks).as_text()
    return jax.jit(fused)(*stacks)[0], jax.jit(looped)(*stacks)


def drawn(rng, shape, dtype):
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def adjoint(a):
    return np.conj(np.swapaxes(a, -1, -2))


@pytest.fixture
def every_size(monkeypatch):
    """Whatever can be written out is, even where that does not pay."""
    monkeypatch.setattr(decision, "_pays", lambda *_: True)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_factorisations_match_lapack(seed, every_size):
    rng = np.random.default_rng(seed)
    dtype, batch = ("float32", "complex64")[seed % 2], (20, *rng.integers(1, 3, seed % 3))
    rows, columns = rng.integers(1, 7, 2)
    a, b = drawn(rng, (*batch, rows, columns), dtype), drawn(rng, (*batch, rows, rows), dtype)
    definite = b @ adjoint(b) + np.eye(rows, dtype=dtype)

    def factorise(a, b, definite):
        return (
            lax.linalg.lu(a),
            [lax.linalg.qr(a, full_matrices=full) for full in (False, True)],
            lax.linalg.cholesky(definite, symmetrize_input=False),
            jnp.linalg.solve(definite, a),
            jnp.linalg.inv(definite),
            jnp.linalg.slogdet(b),
        )

    assert_close(*both(factorise, a, b, definite))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow
def test_every_kind_of_triangular_solve(dtype):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, (5, 3, 3), dtype) + 3 * np.eye(3, dtype=dtype), drawn(rng, (5, 3, 2), dtype)
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"

    def solve_all(a, b):
        found = []
        for flags in itertools.product((False, True), repeat=5):
            options = dict(zip(names, flags, strict=True))
            is_read = jnp.tri(3, k=-options["unit_diagonal"], dtype=bool)
            only = jnp.where(is_read if options["lower"] else is_read.T, a, jnp.nan)
            found.append(lax.linalg.triangular_solve(only, b if flags[0] else b.T, **options))
        return found

    assert_close(*both(solve_all, a, b))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_ill_conditioned_matrices_leave_as_small_a_residual(seed):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(30, 4, 4)))[0] for _ in range(2))
    a = (left * np.logspace(0, -6, 4) @ right).astype("float32")
    b = drawn(rng, (30, 4, 1), "float32")

    def residuals(x, factors):
        x, q, r = (np.asarray(m, float) for m in (x, *factors))
        backward = abs(a @ x - b).max((1, 2)) / abs(x).max((1, 2))
        return np.array(
            [backward.max(), abs(q @ r - a).max(), abs(adjoint(q) @ q - np.eye(4)).max()]
        )

    ours, theirs = both(lambda a, b: (jnp.linalg.solve(a, b), jnp.linalg.qr(a)), a, b)
    assert (residuals(*ours) < 4 * residuals(*theirs)).all()


def test_awkward_matrices_give_nan_where_lapack_does():
    singular = [[1, 2, 0], [2, 4, 0], [0, 0, 1]]
    tied, reduced = [[1, 2, 3], [-1, 0, 1], [1, 5, 2]], [[-2, 1, 1], [0, 3, 1], [0, 0, -1]]
    cases = [np.zeros((3, 3)), singular, tied, reduced, -np.eye(3), 1e25 * A, 1e-25 * A]

    def factorise(a):
        return jnp.linalg.cholesky(a), lax.linalg.lu(a), jnp.linalg.qr(a), jnp.linalg.inv(a)

    ours, theirs = both(factorise, np.array(cases, "float32"))
    for case in range(len(cases)):
        assert_close(*jax.tree.map(lambda stack, case=case: stack[case], (ours, theirs)))
    assert np.isnan(ours[0][4, 0, 0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_never_lost(bad):
    cases = np.array([(A @ A.T).at[i, j].set(bad) for i in range(3) for j in range(3)])
    factorise = lambda a: (jnp.linalg.cholesky(a), lax.linalg.lu(a)[0], jnp.linalg.qr(a)[1], a @ a)  # noqa: E731
    for ours, theirs in zip(*both(factorise, cases), strict=True):
        assert (np.isfinite(ours).all((1, 2)) == np.isfinite(theirs).all((1, 2))).all()


def test_empty_matrices():
    def body(a, empty):
        square = empty.T @ empty
        return a @ a + empty @ empty.T, jnp.linalg.cholesky(square), jnp.linalg.qr(empty)

    args = A[None], jnp.zeros((1, 3, 0))
    assert_close(loopcost.fuse(in_a_loop(body))(*args), in_a_loop(body)(*args))


@pytest.mark.parametrize("spec", ["ij,jk", "ji,kj->ki", "bij,jbk->kbi", "ijk,kj", "i,j", "i,i"])
def test_products(spec):
    rng, sizes = np.random.default_rng(0), {"i": 3, "j": 2, "k": 2, "b": 4}
    shapes = [[2, *map(sizes.get, letters)] for letters in spec.split("->")[0].split(",")]
    assert_close(*both(partial(jnp.einsum, spec), *(drawn(rng, s, "complex64") for s in shapes)))


@pytest.mark.parametrize("result", ["bfloat16", "float32"])
def test_bfloat16_is_summed_in_float32(result):
    a, b = jnp.array([[[256, 1, 1, -256]] * 2], "bfloat16"), jnp.ones((1, 4, 2), "bfloat16")
    ours, _ = both(partial(jnp.matmul, preferred_element_type=result), a, b)
    assert ours.dtype == result and (ours == 2).all()


@pytest.mark.parametrize("seed", range(2))
def test_sorts_are_stable_and_put_nan_last(seed):
    rng = np.random.default_rng(seed)
    floats = rng.choice([-np.inf, -1, -0.0, 0.0, 2, np.inf, np.nan], (50, 4, 3)).astype("float32")
    whole = rng.integers(0, 2, floats.shape)

    def sorts(x, k):
        pairs = lax.sort((k, x, -x), num_keys=2)
        return jnp.argsort(x, 0), jnp.argsort(lax.complex(x, x[::-1])), jnp.argsort(k > 0), pairs

    jax.tree.map(np.testing.assert_array_equal, *both(sorts, floats, whole))


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters(mode, every_size):
    rng = np.random.default_rng(0)
    x, rows = drawn(rng, (20, 4, 3), "float32"), rng.integers(-6, 6, (20, 4, 2))

    def scatters(x, rows):
        each = jax.vmap(lambda row, at: row.at[at].add(row[:2], mode=mode))(x, rows)
        many = jnp.tile(x.ravel(), 4).at[9 * rows.ravel()].add(x.ravel()[:8], mode=mode)
        one = x.at[rows[0], 1:].set(7, mode=mode)
        return x.at[rows[0]].add(x[:2], mode=mode), one, each, many

    assert_close(*both(scatters, x, rows))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_tridiagonal_solve_pivots_and_gives_nan_where_lapack_does(dtype):
    rng = np.random.default_rng(0)
    diagonals, b = drawn(rng, (8, 3, 5), dtype), drawn(rng, (8, 5, 2), dtype)
    diagonals[1, 1, ::3] = 0  # Thomas's algorithm would divide by these.
    diagonals[2, :, 2] = 0
    diagonals[3, 0, 0] = diagonals[3, 2, -1] = np.nan  # These lie outside the matrix.
    ours, theirs = both(lambda d, b: lax.linalg.tridiagonal_solve(*d, b), diagonals, b)
    for case in range(len(b)):
        assert_close(ours[case], theirs[case], 1e-3)
    assert np.isfinite(ours[1]).all() and np.isnan(ours[2]).all()


def step(h, w):
    solved = jnp.linalg.solve(h + 8 * jnp.eye(3), w) + jnp.linalg.slogdet(h + A)[1]
    root = jnp.linalg.cholesky(h @ h.T + jnp.eye(3))
    return jnp.tanh(solved + cho_solve((root, True), jnp.linalg.qr(w + h)[1]) + jnp.sort(h)) / 2


def loss(w, scan=lax.scan):
    return scan(lambda h, _: (step(h, w), None), w / 9, length=3)[0].sum()


TRANSFORMS = {
    "gradient": jax.grad,
    "forward": lambda f: lambda w: jax.jvp(f, (w,), (w.T,)),
    "Hessian product": lambda f: lambda w: jax.jvp(jax.grad(f), (w,), (w.T,)),
    "reverse twice": lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f)(w) ** 2)),
    "vmap": lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, w.T])),
    "vmap inside": lambda f: jax.grad(lambda w: jax.vmap(f)(jnp.stack([w, w.T])).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "with_scan": lambda f: jax.grad(loopcost.with_scan(f)),
    "limited": lambda f: jax.grad(loopcost.with_scan(f, partial(loopcost.scan, memory="1 MB"))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_inside_or_outside_a_transform(name):
    transform = TRANSFORMS[name]
    inside, outside = transform(loopcost.fuse(loss)), loopcost.fuse(transform(loss))
    assert_close(jax.jit(inside)(A), jax.jit(transform(loss))(A), 1e-3)
    assert not leaves_the_kernel(inside, A)
    assert not leaves_the_kernel(outside, A)


def solving(h, w):
    return jnp.tanh(jnp.linalg.solve(h + A, w))


def counted(while_loop, w):
    return while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, solving(c[1], w)), (0, w))[1].sum()


@jax.custom_vjp
def behind_a_rule(w):
    return counted(lax.while_loop, w)


behind_a_rule.defvjp(
    lambda w: (behind_a_rule(w), w),
    lambda w, g: (g * lax.fori_loop(0, 2, lambda _, h: solving(h, w), w),),
)


def scanning(body, w, scan=lax.scan):
    return scan(lambda h, _: (body(h, w), None), w, length=4)[0].sum()


PLACES = {
    "while_loop": partial(counted, loopcost.while_loop),
    "binomial": partial(scanning, solving, scan=partial(loopcost.scan, checkpoint="binomial")),
    "cond": partial(scanning, lambda h, w: lax.cond(h[0, 0] > 0, solving, jnp.add, h, w)),
    "checkpoint": partial(scanning, jax.checkpoint(solving)),
    "custom_vjp": behind_a_rule,
}


@pytest.mark.parametrize("name", PLACES)
def test_it_reaches(name):
    function = PLACES[name]
    expected = jax.jit(jax.value_and_grad(function))(A)
    for fused in (
        jax.value_and_grad(loopcost.fuse(function)),
        loopcost.fuse(jax.value_and_grad(function)),
    ):
        assert_close(jax.jit(fused)(A), expected)
        assert not leaves_the_kernel(fused, A)


def test_a_recomputation_keeps_its_barrier():
    text = jax.jit(loopcost.fuse(jax.grad(PLACES["checkpoint"]))).lower(A).as_text()
    assert "optimization_barrier" in text


def test_under_strict_promotion():
    def factorise(a):
        return lax.linalg.cholesky(a), lax.linalg.qr(a), lax.linalg.lu(a)

    stack = (A @ A.T).astype("complex64")[None]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = both(factorise, stack)
    assert_close(*found)


def test_checks_that_are_made_inside_it_are_kept():
    def indexing(a, rows):
        return lax.scan(lambda h, i: (h @ a + a[i], None), a, rows)[0]

    checked = loopcost.fuse(checkify.checkify(indexing, checkify.index_checks))
    assert "out-of-bounds" in jax.jit(checked)(A, jnp.array([0, 7]))[0].get()


def test_without_jit():
    assert_close(jax.grad(loopcost.fuse(behind_a_rule))(A), jax.grad(behind_a_rule)(A))


def test_on_each_device_of_a_mesh():
    mesh = jax.make_mesh((2,), ("d",))
    stack = jax.device_put(jnp.stack([A, A.T]), jax.NamedSharding(mesh, jax.P("d")))
    mapped = jax.shard_map(lambda w: loss(w[0])[None], mesh=mesh, out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(loopcost.fuse(mapped))(stack), jax.jit(mapped)(stack))
        assert not leaves_the_kernel(loopcost.fuse(mapped), stack)
        batched = jax.vmap(partial(scanning, jnp.matmul))
        expected = jax.jit(batched)(stack / 9)
        fused = jax.vmap(loopcost.fuse(partial(scanning, jnp.matmul)))
        assert_close(jax.jit(fused)(stack / 9), expected)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (partial(scanning, jnp.matmul), "too large to gain"),
        (lambda w: w[:2, :2] @ w[:2], "no loop"),
    ],
)
def test_it_warns_when_it_changes_nothing(function, cause):
    large = jnp.eye(64)
    with pytest.warns(UserWarning, match=f"changed nothing.*{cause}"):
        assert str(jax.make_jaxpr(loopcost.fuse(function))(large)) == str(
            jax.make_jaxpr(function)(large)
        )


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        loopcost.fuse(A)


@pytest.mark.parametrize("name", [name for name in filters.PROBLEMS if name != "many_kalmans"])
@pytest.mark.filterwarnings("ignore:loopcost.fuse changed nothing")
@pytest.mark.slow
def test_both_passes_of_each_workload_are_one_kernel(name):
    function, args = filters.PROBLEMS[name](10, 4)
    found = loopcost.explain(jax.grad(loopcost.fuse(function)), *args, card="cpu")
    assert list(found.loops.query("trips == 10").one_kernel) == [True, True]


def test_explain_names_the_lines_that_keep_a_loop_out():
    def body(h, w):
        return jnp.fft.fft(jnp.linalg.cholesky(h + w)).real

    found = loopcost.explain(partial(scanning, body), A, card=" CPU")
    (loop,) = found.loops.itertuples()
    line = f"body (test_fuse.py:{body.__code__.co_firstlineno + 1})"
    assert sorted(loop.kept_out_by) == [f"a Cholesky factorisation at {line}", f"an FFT at {line}"]
    assert (loop.one_kernel, loop.trips, loop.fuse) == (False, 4, "removes some")
    assert found.seconds is None and found.total_bytes > found.temp_bytes > 0
    assert f"an FFT at {line}" in repr(found)


@pytest.mark.parametrize(
    ("body", "size", "help"),
    [
        (lambda h, w: jnp.sin(h * w), 2, "is not needed"),
        (lambda h, w: jnp.sort(h * w), 2, "makes it one kernel"),
        (jnp.matmul, 64, "cannot help"),
    ],
)
def test_explain_says_whether_fuse_can_help(body, size, help):
    shape = jax.ShapeDtypeStruct((size, size), "float32")
    with warnings.catch_warnings(action="error"):
        loops = loopcost.explain(partial(scanning, body), shape, card="cpu").loops
    assert list(loops.fuse) == [help]
    assert ("a matrix product" in str(loops.kept_out_by[0])) == (body is jnp.matmul)


def test_explain_tells_apart_loops_from_one_line():
    def eigenvectors(h, w):
        return jnp.linalg.eigh(h + w)[1]

    def twice(w):
        return scanning(lambda h, w: eigenvectors(solving(h, w), w), w) + scanning(eigenvectors, w)

    loops = loopcost.explain(twice, A, card="cpu").loops.query("depth == 0")
    assert sorted(loops.fuse) == ["cannot help", "removes some"]
