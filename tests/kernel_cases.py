"""Loops for `fuse`'s GPU kernel. tests/library runs them in the emulator, and tests/gpu on a card.

Each case gives `(function, args)`, and its answer is that of the same function without `fuse`.
"""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.scipy import special
from jax.scipy.linalg import cho_solve, solve_triangular

import loopcost

STEPS = 3
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")


def normal(seed, *shape, dtype="float32"):
    draw = np.random.default_rng(seed).normal
    values = draw(size=shape) + (1j * draw(size=shape) if "complex" in dtype else 0)
    return jnp.asarray(values, dtype)


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.min, -1, -7]
        return np.array([value % 2**64 for value in values], "uint64").astype(dtype)
    if "complex" in dtype:
        parts = [0.0, 1.0, -2.5, np.inf, np.nan]
        return np.array([*itertools.starmap(complex, itertools.product(parts, parts))], dtype)
    values = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3.25, 200, np.inf, -np.inf, np.nan]
    return np.array(values, jnp.dtype(dtype))


def on_every_pair(dtype, operations):
    """Each operation, as a step of a loop over all pairs of edge values."""
    a, b = (grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 2))
    return partial(lax.map, lambda pair: {name: f(*pair) for name, f in operations.items()}), (
        (jnp.asarray(a), jnp.asarray(b)),
    )


def named(module, unary="", binary=""):
    found = {name: lambda a, _, name=name: getattr(module, name)(a) for name in unary.split()}
    return found | {name: getattr(module, name) for name in binary.split()}


def casts(*dtypes):
    return {f"to {dtype}": lambda a, _, dtype=dtype: a.astype(dtype) for dtype in dtypes}


COMPARISONS = named(lax, binary="eq ne lt le gt ge max min")


def truths():
    operations = named(lax, "bitwise_not", "bitwise_and bitwise_or bitwise_xor") | COMPARISONS
    return on_every_pair("bool", operations | casts("int8", "float32", "bfloat16"))


def integers(dtype):
    operations = COMPARISONS | casts("bool", "int8", "uint16", "int64", "float32", "float16")
    operations |= named(
        lax,
        "neg sign bitwise_not population_count clz" + " abs" * (dtype[0] == "i"),
        "add sub mul div rem bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical "
        "shift_right_arithmetic",
    )
    operations |= named(jnp, binary="floor_divide mod")
    return on_every_pair(dtype, operations | {"clamp": lambda a, b: lax.clamp(b, a, b + b)})


def floats(dtype):
    operations = COMPARISONS | casts("bool", *INTEGERS, *FLOATS, "complex64")
    operations |= named(
        lax,
        "neg abs sign floor ceil round is_finite sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic "
        "sin cos tan tanh sinh asin acos atan asinh erf erfc erf_inv square",
        "add sub mul div rem pow atan2 nextafter",
    )
    operations |= named(jnp, "rint log2 signbit", "copysign logaddexp")
    operations |= {
        "huge to int": lambda a, b: (a * b * b * b * b * b * b * b * b * b).astype("int64"),
        "far angle": lambda a, _: (
            jnp.sin(a.astype("float32") * 1024) + jnp.cos(a.astype("float32") * 1024)
        ),
        "in total order": lambda a, b: jnp.searchsorted(a[None], b, method="compare_all"),
        "bits": lambda a, _: lax.bitcast_convert_type(a, f"uint{8 * a.itemsize}"),
        "gamma": lambda a, _: (special.gammaln(abs(a) + 1), special.digamma(abs(a) + 1)),
    }
    return on_every_pair(dtype, operations)


def complex_numbers(dtype):
    operations = named(lax, "neg abs real imag conj", "add sub div eq ne")
    return on_every_pair(dtype, operations | casts("complex64", "complex128"))


def over_steps(step, *stacks):
    return partial(lax.map, lambda rows: step(*rows)), (stacks,)


def complex_functions(dtype="complex64"):
    def step(a, b):
        functions = jnp.exp, jnp.log, jnp.log1p, jnp.sqrt, jnp.sin, jnp.cos, jnp.angle, jnp.sum
        return [f(a) for f in functions], a * b, a**3, a @ b.conj(), a / b

    return over_steps(step, *(normal(seed, STEPS, 5, dtype=dtype) for seed in (0, 1)))


WILD = np.array([[-9, 2, 2], [1, 4, 99], [2**31 - 1, -(2**31), 0]], "int32")
"""For each step, indices that repeat or lie out of bounds."""


def moves(rows=5, columns=6):
    def step(x, i):
        ramp = np.arange(x.size, dtype="float32").reshape(x.shape)
        raw = {"allow_negative_indices": False}
        return (
            (x.T.reshape(rows, columns) + ramp)[::-1, 1::2],
            lax.pad(x[:3, :3], -1.0, [(1, -1, 1), (-2, 2, 2)]),
            jnp.concatenate([x[:0, :2], x[:1, :2], 2 * x[:3, :2], x[:0, :2]]),
            lax.dynamic_slice(x, i[:2], (2, 3), **raw),
            lax.dynamic_update_slice(x, -x[:2, :3], i[1:], **raw),
            [x.at[i, :2].get(mode=mode) for mode in ("fill", "clip")],
            x[i[0], i[1]] + jnp.asarray(ramp)[i[1], i[2]] + x[i[2].astype("uint8"), 0],
            jnp.take_along_axis(x, jnp.resize(i, (rows, 2)), axis=1),
            jnp.tril(x[:4, :4]) + jnp.roll(x[0, :4], i[1]),
        )

    return over_steps(step, normal(0, STEPS, rows, columns), jnp.asarray(WILD))


def scatters(rows=5, columns=4):
    def step(x, i):
        window = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        return (
            x.at[i].add(x[:3]),
            x.at[i, 1].max(x[:3, 0], mode="clip"),
            x.at[i[0], i[1]].multiply(3.0).at[i[1]].set(7.0),
            lax.scatter_add(x, i[:, None], jnp.ones((3, 2, columns)), window),
            jax.vmap(lambda row, j: row.at[j].add(1.0))(x, jnp.resize(i, (rows, 2))),
            jnp.zeros(3).at[jnp.arange(40) % 3 + i[0]].add(jnp.resize(x, 40)),
        )

    return over_steps(step, normal(0, STEPS, rows, columns), jnp.asarray(WILD))


def reductions(rows=3, columns=7):
    def step(x, y):
        holed = jnp.where(x > 1.5, jnp.nan, jnp.round(x))
        whole, narrow = (100 * x).astype("int8"), jnp.ones(300, "bfloat16") + (x[0, 0] > 9)
        return (
            [f(x, axis) for f in (jnp.sum, jnp.min) for axis in (0, 1, None)],
            [f(holed, 1) for f in (jnp.max, jnp.argmax, jnp.argmin)],
            ((x > 0).any(0), (x > -2).all(), x[:0].sum(0), x[:, :0] @ y[:, :0].T),
            (x @ y.T, jnp.einsum("ij,ij->i", x, y), whole @ whole.T, jnp.outer(x[:, 0], y[0])),
            (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True), narrow @ narrow),
            lax.cumsum(x, 1, reverse=True),
            lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), "SAME"),
        )

    return over_steps(step, *(normal(seed, STEPS, rows, columns) for seed in (0, 1)))


def algebra(size=3, dtype="float32"):
    def step(a, b):
        definite = a @ a.conj().T + size * jnp.eye(size)
        root = jnp.linalg.cholesky(definite)
        side = jnp.full(size, 1, dtype)
        return (
            (cho_solve((root, True), b), solve_triangular(root, b, trans="T", lower=True)),
            (jnp.linalg.solve(a + size * jnp.eye(size)[::-1], b), jnp.linalg.qr(a)[1]),
            jnp.argsort(b.real),
            jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(definite[::-1]), b),
            lax.linalg.tridiagonal_solve(
                side.at[0].set(0), 4 * side, side.at[-1].set(0), b[:, None]
            ),
        )

    return over_steps(
        step, normal(0, STEPS, size, size, dtype=dtype), normal(1, STEPS, size, dtype=dtype)
    )


def random_numbers():
    def draws(key):
        def step(key, i):
            key, a, b = random.split(random.fold_in(key, i), 3)
            found = random.bits(a, (3,)), random.randint(b, (), -5, 90), random.normal(a, (2,))
            return key, (*found, random.uniform(b, (), "bfloat16"), random.gamma(a, 0.7), b)

        return jax.tree.map(bits, lax.scan(step, key, jnp.arange(STEPS)))

    def bits(x):
        return random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return draws, (random.key(0),)


def collatz(n):
    """A while loop that holds a branch, and writes its path into a buffer."""

    def step(state):
        n, count, path = state
        n = lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return n, count + 1, path.at[count].set(n)

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0, jnp.zeros(100, "int32")))


def while_loops_of_many_lengths():
    return jax.vmap(jax.vmap(collatz)), (jnp.arange(1, 37, dtype="int32").reshape(3, 12),)


def inner_loops_and_branches():
    def run(starts, xs):
        def step(carry, x):
            a, b = carry
            shrunk = jax.vmap(lambda v: lax.while_loop(lambda v: v > 0.2, lambda v: v / 2, v))(a)
            summed = lax.scan(lambda s, v: (s + v, s), x, b, reverse=True, unroll=2)[1]
            counted = lax.fori_loop(0, (3 * x).astype(int), lambda i, v: v + i, a)
            branches = [lambda: shrunk, lambda: jnp.sin(summed), lambda: counted]
            return (b, abs(lax.switch((2 * x).astype(int), branches))), a

        return lax.scan(step, (starts, 2 * starts), xs)

    return run, (abs(normal(0, 5)), jnp.array([-4, 0.2, 0.7, 1.2, 3.0]))


def large_carries(size=5000):
    """They lie in memory, where two change places, and one is written in place and read back."""

    def run(a, b, log):
        def step(carry, i):
            a, b, log = carry
            before = log[7 * i]
            log = log.at[7 * i].add(a[i]).at[7 * i + 7].set(before + log[7 * i + 1])
            return (b[::-1], lax.cond(i % 2 == 0, lambda: a, lambda: jnp.roll(a, 1)), log), before

        return lax.scan(step, (a, b, log), jnp.arange(4))

    return run, tuple(normal(seed, size) for seed in range(3))


def rnn_loss(weights, xs):
    """The batch, if `xs` has one, lies inside the loss and shares the weights."""

    def step(h, x):
        h = jnp.tanh(h @ weights["w"] + x + weights["b"])
        return h, h

    return jnp.mean(lax.scan(step, jnp.zeros(xs.shape[1:]), xs)[1] ** 2)


def rnn(width=20, batch=()):
    weights = {"w": normal(0, width, width) / math.sqrt(width), "b": normal(1, width)}
    return rnn_loss, (weights, normal(2, 2 * STEPS, *batch, width))


def with_gradient(case, *args, **kwargs):
    loss, operands = case(*args, **kwargs)
    return jax.value_and_grad(loss), operands


def random_loss(seed):
    """A scan whose step is a random chain of operations on a matrix and a vector."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([2, 3, 5, 7, 9]))
    links = [
        lambda m, v, w: (jnp.tanh(m @ w), v),
        lambda m, v, w: (m, jnp.sin(m.T @ v)),
        lambda m, v, w: (m + jnp.outer(v, w[0]) / n, jax.nn.softmax(v)),
        lambda m, v, w: (m.T * v, jnp.cumsum(v) / n),
        lambda m, v, w: (m, jnp.linalg.solve(m @ m.T + jnp.eye(n), v)),
        lambda m, v, w: (jnp.linalg.cholesky(m @ m.T + jnp.eye(n)) / n, v),
        lambda m, v, w: (m.at[jnp.argmax(v)].add(v), jnp.roll(v, 1) + jnp.diag(m)),
        lambda m, v, w: lax.cond(v[0] > 0, lambda: (m * 0.5, v), lambda: (-m, v + w[1])),
        lambda m, v, w: (m, lax.scan(lambda u, row: (jnp.cos(u * row), None), v, m)[0]),
        lambda m, v, w: (m - m.mean(0), jnp.sort(v) * w.sum() / n),
        jax.checkpoint(lambda m, v, w: (jnp.sin(m) * w, special.gammaln(2 + jnp.tanh(v)))),
    ]
    chain = [links[i] for i in rng.integers(len(links), size=3)]
    reverse, instances = bool(rng.integers(2)), int(rng.choice([0, 0, 3, 35]))

    def loss(w, xs):
        def step(carry, x):
            m, v = carry[0], carry[1] + x
            for link in chain:
                m, v = link(m, v, w)
            return (m, v), v.sum()

        (m, _), ys = lax.scan(step, (w.T, xs[0]), xs, reverse=reverse)
        return ys.mean() + m.mean()

    w = normal(seed, n, n) / n
    if not instances:
        return loss, (w, normal(seed + 1, STEPS, n))
    batched = jax.vmap(loss, (None, 0))
    return lambda w, xs: batched(w, xs).mean(), (w, normal(seed + 1, instances, STEPS, n))


def our_while_loop():
    def loss(rate):
        shrink = loopcost.while_loop(
            lambda x: x > 0.1, lambda x: x * rate, 1.0 + rate, max_steps=20
        )
        return shrink**2

    return jax.value_and_grad(loss), (jnp.float32(0.6),)


ON_ELEMENTS = {
    "bool": truths,
    **{dtype: partial(integers, dtype) for dtype in INTEGERS},
    **{dtype: partial(floats, dtype) for dtype in FLOATS},
    **{dtype: partial(complex_numbers, dtype) for dtype in ("complex64", "complex128")},
}
"""These need 64-bit types turned on."""

ON_ARRAYS = {
    "complex functions": complex_functions,
    "moves": moves,
    "moves in memory": partial(moves, 30, 20),
    "scatters": scatters,
    "scatters in memory": partial(scatters, 40, 15),
    "reductions": reductions,
    "long reductions": partial(reductions, 5, 70),
    "algebra": algebra,
    "complex algebra": partial(algebra, 4, "complex64"),
    "larger algebra": partial(algebra, 10),
    "random numbers": random_numbers,
    "while loops of many lengths": while_loops_of_many_lengths,
    "inner loops and branches": inner_loops_and_branches,
    "large carries": large_carries,
    "an RNN's gradient": partial(with_gradient, rnn),
    "a batch inside the loss": partial(with_gradient, rnn, 6, (34,)),
    "our while loop's gradient": our_while_loop,
}
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-11, "complex128": 1e-11}


def assert_agree(found, wanted, tolerance=2e-5):
    """Integers and truths are equal. Floats are close, and have NaN in the same places."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b, err_msg=str(path))
            continue
        allowed = TOLERANCES.get(str(a.dtype), tolerance)
        for part in (np.real, np.imag):
            x, y = (part(np.asarray(v).astype(complex)) for v in (a, b))
            np.testing.assert_allclose(x, y, allowed, allowed, err_msg=str(path))
