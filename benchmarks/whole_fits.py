"""Whole fits, with and without `fuse`, timed from the call to the result and so with compiling."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp

from loopcost.fusing.fuse import fuse
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs
from loopcost.study.plan import Plan, Point
from loopcost.workloads import filters, other_packages

Function = Callable[..., jax.Array]
Wrapper = Callable[[Function], Function]
STEPS, STATES, SENSORS = 2000, 4, 2


def _fit_sgd(wrap: Wrapper, epochs: int) -> jax.Array:
    """The last loss."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(STATES, SENSORS)
    model.marginal_log_prob = wrap(model.marginal_log_prob)
    params, properties = model.initialize(jax.random.key(0))
    _, readings = filters.state_space(STEPS, STATES)
    return model.fit_sgd(params, properties, readings, num_epochs=epochs)[1][-1]


def _nuts(wrap: Wrapper, draws: int) -> jax.Array:
    """The posterior's mean. Half of the draws are the warm-up."""
    import numpyro
    from numpyro import distributions, infer

    (_, sensor), readings = filters.state_space(STEPS, STATES)
    mean_surprise = wrap(filters.kalman_loss)

    def model() -> None:
        decay = numpyro.sample("decay", distributions.Uniform(-1, 1).expand([STATES]))
        numpyro.factor("readings", -STEPS * mean_surprise((jnp.diag(decay), sensor), readings))

    half = draws // 2
    sampler = infer.MCMC(infer.NUTS(model), num_warmup=half, num_samples=half, progress_bar=False)
    sampler.run(jax.random.key(0))
    return sampler.get_samples()["decay"].mean()


FITS = {"fit_sgd": ("dynamax.linear_gaussian_ssm", _fit_sgd), "NUTS": ("numpyro", _nuts)}
LENGTHS = (10, 200)
"""Epochs or draws. A short fit and a long one tell what is spent once from what each costs."""


def points(plan: Plan) -> Iterator[Point]:
    for fit in FITS if plan.full and not plan.gpu else ():
        yield Point({"fit": fit})


def _timed(fit: str, wrap: Wrapper, length: int) -> Record:
    package, run = FITS[fit]
    other_packages.require(package)
    jax.clear_caches()
    start = time.perf_counter()
    result = float(run(wrap, length))
    return Record(
        "", facts={"elapsed_s": time.perf_counter() - start, "length": length, "result": result}
    )


def work(plan: Plan, fit: str) -> Jobs:
    wrappers: dict[str, Wrapper] = {"as written": lambda function: function, "fuse": fuse}
    jobs = {"warm-up": Job(partial(_timed, fit, wrappers["as written"], 2))}
    for name, wrap in wrappers.items():
        jobs |= {f"{name}, {n}": Job(partial(_timed, fit, wrap, n)) for n in LENGTHS}
    return Jobs(jobs, alone=True)
