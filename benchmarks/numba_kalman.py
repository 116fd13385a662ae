"""A Kalman filter's likelihood under `fuse`, beside the same filter written well in numba."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from loopcost.fusing.fuse import fuse
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.bench import Entry
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point
from loopcost.workloads import filters, other_packages
from loopcost.workloads.filters import PROCESS_NOISE, SENSOR_NOISE, Pair

STEPS = 20_000
"""So many that the call from JAX into numba takes a negligible share of the time."""
STATES_AND_SENSORS = ((4, 2), (6, 3), (8, 4), (10, 3), (10, 5), (12, 12), (20, 10), (4, 20))


def points(plan: Plan) -> Iterator[Point]:
    for states, sensors in STATES_AND_SENSORS if plan.full and not plan.gpu else ():
        yield Point({"n": STEPS, "size": states, "sensors": sensors})


def _filter_for(states: int, sensors: int) -> Callable[..., float]:
    """Its sizes are constants, and a step allocates nothing. Like JAX's, it is in float32."""
    other_packages.require("numba")
    import numba

    process_noise, sensor_noise = np.float32(PROCESS_NOISE), np.float32(SENSOR_NOISE)

    def loss(transition: np.ndarray, sensor: np.ndarray, readings: np.ndarray) -> float:
        mean, moved_mean = np.zeros(states, np.float32), np.zeros(states, np.float32)
        cov, moved = np.eye(states, dtype=np.float32), np.zeros((states, states), np.float32)
        root, error = np.zeros((sensors, sensors), np.float32), np.zeros(sensors, np.float32)
        seen, zero, total = np.zeros((sensors, states), np.float32), np.float32(0), 0.0
        for reading in readings:
            for i in range(sensors):  # seen = sensor @ cov
                error[i] = reading[i]
                for j in range(states):
                    error[i] -= sensor[i, j] * mean[j]
                    term = zero
                    for k in range(states):
                        term += sensor[i, k] * cov[j, k]
                    seen[i, j] = term
            for i in range(sensors):  # A row of the Cholesky factor of the reading's covariance.
                for j in range(i + 1):
                    term = sensor_noise if i == j else zero
                    for k in range(states):
                        term += seen[i, k] * sensor[j, k]
                    for k in range(j):
                        term -= root[i, k] * root[j, k]
                    root[i, j] = np.sqrt(term) if i == j else term / root[j, j]
            for i in range(sensors):  # Whiten the error and `seen`, and update by that row.
                for k in range(i):
                    error[i] -= root[i, k] * error[k]
                    for j in range(states):
                        seen[i, j] -= root[i, k] * seen[k, j]
                error[i] /= root[i, i]
                total += error[i] * error[i] / 2 + np.log(root[i, i])
                for j in range(states):
                    seen[i, j] /= root[i, i]
                for j in range(states):
                    mean[j] += seen[i, j] * error[i]
                    for k in range(states):
                        cov[j, k] -= seen[i, j] * seen[i, k]
            for i in range(states):  # moved = transition @ cov
                moved_mean[i] = zero
                for j in range(states):
                    moved_mean[i] += transition[i, j] * mean[j]
                    term = zero
                    for k in range(states):
                        term += transition[i, k] * cov[j, k]
                    moved[i, j] = term
            for i in range(states):
                mean[i] = moved_mean[i]
                for j in range(i + 1):
                    term = process_noise if i == j else zero
                    for k in range(states):
                        term += moved[i, k] * transition[j, k]
                    cov[i, j] = cov[j, i] = term
        return total / len(readings)

    return numba.njit(loss, fastmath=True, error_model="numpy")


def work(plan: Plan, n: int, size: int, sensors: int) -> Timings:
    def by_numba(model: Pair, readings: jax.Array) -> jax.Array:
        compiled = _filter_for(size, sensors)

        def call(*arrays: jax.Array) -> np.float32:
            return np.float32(compiled(*map(np.asarray, arrays)))

        return jax.pure_callback(call, jax.ShapeDtypeStruct((), "float32"), *model, readings)

    functions = {
        "numba": by_numba,
        "lax.scan": filters.kalman_loss,
        "fuse": fuse(filters.kalman_loss),
    }
    args, check = filters.state_space(n, size, sensors), AgreesWithFirst()
    return Timings({name: Entry(function, args, check) for name, function in functions.items()})
