"""How often the judge cries wolf, and how often it misses a fault, on seeded programs.

Each program is set beside itself with its sums in another order, and then with a small fault too.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.records import Record
from loopcost.measure.timing import Effort
from loopcost.study.experiments import Job, Jobs
from loopcost.study.plan import Plan, Point

Product = Callable[[jax.Array, jax.Array], jax.Array]
Fault = Callable[[jax.Array], jax.Array]
DTYPES = ("float32", "bfloat16")
SMALL_SHARE = {"float32": 0.01, "bfloat16": 0.3}
"""The size of a fault in every value. One in a single value is ten times as large."""
TRIALS_A_POINT = 12


def _in_two_halves(x: jax.Array, y: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    return x[..., half:] @ y[half:] + x[..., :half] @ y[:half]


def _rnn(product: Product, w: jax.Array, xs: jax.Array) -> jax.Array:
    return lax.scan(lambda h, x: (jnp.tanh(product(h, w) + x),) * 2, xs[0], xs)[1]


def states(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    return fault(_rnn(product, w, xs))


def gradient(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    value, of_w = jax.value_and_grad(lambda w: (_rnn(product, w, xs) ** 2).sum())(w)
    return value, fault(of_w)


def update(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    of_w = jax.grad(lambda w: (_rnn(product, w, xs) ** 2).mean(axis=0).sum())(w)
    return w - (0.5 if w.dtype == "bfloat16" else 1e-2) * fault(of_w)


def masked_logits(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    logits = fault(product(product(xs, w), xs.T))
    return jnp.where(jnp.triu(jnp.ones(logits.shape, bool)), logits, -1e9)


def rows_of_many_scales(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    return fault(product(xs, w)) * jnp.logspace(-6, 6, len(xs), dtype=xs.dtype)[:, None]


def with_a_cancelled_bias(product: Product, fault: Fault, w: jax.Array, xs: jax.Array) -> object:
    def loss(w: jax.Array, bias: jax.Array) -> jax.Array:
        return (jax.nn.softmax(jax.nn.relu(product(xs, w)) + bias) * xs).sum()

    of_w, of_bias = jax.grad(loss, (0, 1))(w, xs[:, :1])
    return fault(of_w), of_bias


PROGRAMS = states, gradient, update, masked_logits, rows_of_many_scales, with_a_cancelled_bias


def _in_one_value(share: float, x: jax.Array) -> jax.Array:
    """In the largest of the first row, which no mask covers."""
    return x.at[0, jnp.argmax(abs(x[0]))].multiply(1 + 10 * share)


def dtype_of(seed: int) -> str:
    return DTYPES[seed // len(PROGRAMS) % len(DTYPES)]


def trial(seed: int) -> dict[str, str]:
    """The status of the right variant, and of the wrong one."""
    rng, dtype = np.random.default_rng(seed), dtype_of(seed)
    program, share = PROGRAMS[seed % len(PROGRAMS)], SMALL_SHARE[dtype]
    steps, width = (2 ** rng.uniform(2, 8, 2)).astype(int)
    w, xs = rng.normal(size=(width, width)) * 0.7 / width**0.5, rng.normal(size=(steps, width))
    args = jnp.asarray(w, dtype), jnp.asarray(xs, dtype)
    faults: list[Fault] = [
        lambda x: x * (1 + share),
        lambda x: x.at[0].multiply(1 + 3 * share),
        partial(_in_one_value, share),
    ]
    variants = {
        "reference": partial(program, jnp.matmul, jnp.asarray),
        "reordered": partial(program, _in_two_halves, jnp.asarray),
        "with a fault": partial(program, _in_two_halves, faults[rng.integers(len(faults))]),
    }
    bench, check = Bench(Effort(0, 1, 1)), AgreesWithFirst()
    found = {name: bench.enter(name, Entry(f, args, check)).status for name, f in variants.items()}
    return {name: status for name, status in found.items() if name != "reference"}


def points(plan: Plan) -> Iterator[Point]:
    for part in range(plan.pick(1, 5, 40)):
        yield Point({"trial": part})


def _record(seed: int) -> Record:
    right, wrong = trial(seed).values()
    return Record(
        "", facts={"dtype": dtype_of(seed), "alarm": right != "ok", "missed": wrong == "ok"}
    )


def work(plan: Plan, trial: int) -> Jobs:
    seeds = range(trial * TRIALS_A_POINT, (trial + 1) * TRIALS_A_POINT)
    return Jobs({f"seed {seed}": Job(partial(_record, seed)) for seed in seeds})
