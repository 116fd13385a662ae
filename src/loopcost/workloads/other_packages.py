"""Loops of small linear algebra that other packages run. The test extra installs those."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

from loopcost.workloads.filters import PROCESS_NOISE, SENSOR_NOISE, Pair

LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
"""A Gaussian's normalising constant for each dimension, which `kalman_loss` leaves out."""


def require(package: str) -> None:
    """Import a package now, so that no build's time includes that."""
    if importlib.util.find_spec(package.partition(".")[0]) is None:
        raise NotImplementedError(f"{package} is not installed")
    precision = jax.config.jax_default_matmul_precision
    importlib.import_module(package)
    # dynamax sets this for the whole process, which would change every program traced later.
    jax.config.update("jax_default_matmul_precision", precision)


def dynamax_loss(model: Pair, readings: jax.Array) -> jax.Array:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    transition, sensor = model
    sensors, size = sensor.shape
    start, noise = (jnp.zeros(size), jnp.eye(size)), PROCESS_NOISE * jnp.eye(size)
    params = make_lgssm_params(*start, transition, noise, sensor, SENSOR_NOISE * jnp.eye(sensors))
    return -lgssm_filter(params, readings).marginal_loglik / len(readings)


def statsmodels_loss(model: Pair, readings: jax.Array, settles: bool) -> jax.Array:
    """The loss by statsmodels' compiled filter.

    With `settles`, as by statsmodels' default, it stops updating a covariance that has converged.
    """
    require("statsmodels")
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    sensors, size = model[1].shape
    kalman = KalmanFilter(sensors, size, **({} if settles else {"tolerance": 0}))
    kalman.initialize_known(np.zeros(size), np.eye(size))
    kalman["selection"], kalman["state_cov"] = np.eye(size), PROCESS_NOISE * np.eye(size)
    kalman["obs_cov"] = SENSOR_NOISE * np.eye(sensors)

    def loss(model: Pair, readings: jax.Array) -> np.float32:
        if kalman.endog is None:  # Once, as in a fit, where only the model changes.
            kalman.bind(np.array(readings, float))
        kalman["transition"], kalman["design"] = (np.array(matrix, float) for matrix in model)
        return np.float32(-kalman.loglike() / len(readings) - sensors * LOG_ROOT_TWO_PI)

    return jax.pure_callback(loss, jax.ShapeDtypeStruct((), "float32"), model, readings)


ROBERTSON_RATES = 0.04, 3e7, 1e4


def diffrax_loss(rates: jax.Array) -> jax.Array:
    """Robertson's stiff reactions, by an implicit solver that chooses its own steps."""
    import diffrax

    def change(time: object, y: jax.Array, rates: jax.Array) -> jax.Array:
        slow, fast, back = rates * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.stack([back - slow, slow - fast - back, fast])

    term, solver, start = diffrax.ODETerm(change), diffrax.Kvaerno5(), jnp.array([1.0, 0, 0])
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-7)
    solution = diffrax.diffeqsolve(
        term, solver, 0, 100, 1e-3, start, rates, stepsize_controller=controller
    )
    return jnp.asarray(solution.ys)[0, 2]
