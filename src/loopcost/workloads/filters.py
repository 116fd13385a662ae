"""Loops of small linear algebra, as their textbooks write them.

Each takes its number of steps and the size of its matrices, and gives a loss and its arguments.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from loopcost.workloads.recurrent import random_array

Pair = tuple[jax.Array, jax.Array]
PROCESS_NOISE, SENSOR_NOISE = 0.1, 0.5
"""The variances of the two noises."""
MANY_SENSORS = "kalman, a sensor a state"
"""The name of the Kalman filter whose sensors' matrices are as large as its states'."""


class Problem(NamedTuple):
    loss: Callable[..., jax.Array]
    """The loss, which is differentiated in its first argument."""
    args: tuple[object, ...]


def state_space(n: int, size: int, sensors: int | None = None) -> tuple[Pair, jax.Array]:
    """A stable transition, sensors, and `n` readings. By default two states have one sensor."""
    seen = sensors or max(size // 2, 1)
    transition = 0.7 * jnp.eye(size) + random_array(0, size, size, scale=0.1 / size**0.5)
    return (transition, random_array(1, seen, size, scale=size**-0.5)), random_array(2, n, seen)


def _update(
    mean: jax.Array, cov: jax.Array, sensor: jax.Array, error: jax.Array
) -> tuple[Pair, jax.Array]:
    """The state's mean and covariance given a reading, and that reading's negative log density."""
    spread = sensor @ cov @ sensor.T + SENSOR_NOISE * jnp.eye(len(error))
    root = jnp.linalg.cholesky(spread)
    gain = cho_solve((root, True), sensor @ cov).T
    surprise = jnp.sum(solve_triangular(root, error, lower=True) ** 2) / 2
    return (mean + gain @ error, cov - gain @ spread @ gain.T), surprise + jnp.log(
        jnp.diag(root)
    ).sum()


def kalman_loss(model: Pair, readings: jax.Array) -> jax.Array:
    transition, sensor = model
    size = len(transition)

    def step(state: Pair, reading: jax.Array) -> tuple[Pair, jax.Array]:
        (mean, cov), surprise = _update(*state, sensor, reading - sensor @ state[0])
        cov = transition @ cov @ transition.T + PROCESS_NOISE * jnp.eye(size)
        return (transition @ mean, cov), surprise

    return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), readings)[1].mean()


def kalman(n: int, size: int) -> Problem:
    return Problem(kalman_loss, state_space(n, size))


def many_kalmans(n: int, size: int, count: int = 256) -> Problem:
    """A batch of Kalman filters. Each has a model of its own, so that no covariance is shared."""
    (transition, sensor), readings = state_space(n, size)
    scales = jnp.linspace(0.8, 1.2, count)[:, None, None]

    def loss(models: Pair, readings: jax.Array) -> jax.Array:
        return jax.vmap(kalman_loss)(models, readings).mean()

    return Problem(loss, ((scales * transition, scales * sensor), scales * readings))


def extended_kalman(n: int, size: int) -> Problem:
    def loss(model: Pair, readings: jax.Array) -> jax.Array:
        def move(x: jax.Array) -> jax.Array:
            return model[0] @ jnp.sin(x)

        def sense(x: jax.Array) -> jax.Array:
            return jnp.tanh(model[1] @ x)

        def step(state: Pair, reading: jax.Array) -> tuple[Pair, jax.Array]:
            sensor = jax.jacfwd(sense)(state[0])
            (mean, cov), surprise = _update(*state, sensor, reading - sense(state[0]))
            slope = jax.jacfwd(move)(mean)
            return (move(mean), slope @ cov @ slope.T + PROCESS_NOISE * jnp.eye(size)), surprise

        return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), readings)[1].mean()

    return Problem(loss, state_space(n, size))


def square_root_filter(n: int, size: int) -> Problem:
    """A Kalman filter that carries a factor of the covariance, and updates that by QR."""

    def loss(model: Pair, readings: jax.Array) -> jax.Array:
        transition, sensor = model
        seen = len(sensor)

        def step(state: Pair, reading: jax.Array) -> tuple[Pair, jax.Array]:
            mean, root = state
            noise = SENSOR_NOISE**0.5 * jnp.eye(seen + size, seen)
            joint = jnp.hstack([noise, jnp.vstack([sensor @ root, root])])
            joint = jnp.linalg.qr(joint.T, mode="r").T
            error = solve_triangular(joint[:seen, :seen], reading - sensor @ mean, lower=True)
            surprise = error @ error / 2 + jnp.log(abs(jnp.diag(joint)[:seen])).sum()
            moved = jnp.hstack(
                [transition @ joint[seen:, seen:], PROCESS_NOISE**0.5 * jnp.eye(size)]
            )
            mean = transition @ (mean + joint[seen:, :seen] @ error)
            return (mean, jnp.linalg.qr(moved.T, mode="r").T), surprise

        return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), readings)[1].mean()

    return Problem(loss, state_space(n, size))


def riccati(n: int, size: int) -> Problem:
    """The cost to go of a linear-quadratic regulator."""
    (transition, sensor), _ = state_space(n, size)

    def loss(model: Pair) -> jax.Array:
        a, b = model

        def step(cost: jax.Array, _: None) -> tuple[jax.Array, None]:
            gain = jnp.linalg.solve(jnp.eye(b.shape[1]) + b.T @ cost @ b, b.T @ cost @ a)
            return jnp.eye(size) + a.T @ cost @ (a - b @ gain), None

        return jnp.trace(lax.scan(step, jnp.eye(size), length=n)[0])

    return Problem(loss, ((transition, sensor.T),))


def implicit_euler(n: int, size: int) -> Problem:
    """A stiff system, with two of Newton's iterations in each step."""
    dt, decay = 0.01, jnp.logspace(0, 3, size)

    def loss(coupling: jax.Array, forcing: jax.Array) -> jax.Array:
        def step(y: jax.Array, force: jax.Array) -> Pair:
            def residual(z: jax.Array) -> jax.Array:
                return z - y - dt * (coupling @ jnp.tanh(z) - decay * z + force)

            z = y
            for _ in range(2):
                z -= jnp.linalg.solve(jax.jacfwd(residual)(z), residual(z))
            return z, z @ z

        return lax.scan(step, jnp.ones(size), forcing)[1].mean()

    return Problem(loss, (random_array(0, size, size, scale=size**-0.5), random_array(1, n, size)))


def density_matrix(n: int, size: int) -> Problem:
    """A driven quantum oscillator that loses energy, by Euler's steps of the Lindblad equation."""
    dt, lowering = 0.002, jnp.diag(jnp.sqrt(jnp.arange(1, size) / size), 1).astype(complex)
    number = lowering.T @ lowering

    def loss(drives: jax.Array) -> jax.Array:
        def step(rho: jax.Array, drive: jax.Array) -> tuple[jax.Array, None]:
            energy = number + drive * (lowering + lowering.T)
            decay = lowering @ rho @ lowering.T - (number @ rho + rho @ number) / 2
            return rho + dt * (decay - 1j * (energy @ rho - rho @ energy)), None

        rho, _ = lax.scan(step, jnp.zeros_like(number).at[0, 0].set(1), drives)
        return jnp.trace(number @ rho).real

    return Problem(loss, (1 + random_array(0, n),))


def rigid_chain(n: int, size: int) -> Problem:
    """A damped pendulum of `size` links, whose mass matrix is factorised at each step."""
    dt, gravity = 0.002, 9.8

    def loss(masses: jax.Array, torques: jax.Array) -> jax.Array:
        reaches = jnp.tril(jnp.ones((size, size)))
        carried = reaches.T @ (masses[:, None] * reaches)

        def step(state: Pair, torque: jax.Array) -> tuple[Pair, jax.Array]:
            angles, speeds = state
            between = angles[:, None] - angles
            force = torque - speeds - (carried * jnp.sin(between)) @ speeds**2
            force -= gravity * jnp.diag(carried) * jnp.sin(angles)
            root = jnp.linalg.cholesky(carried * jnp.cos(between))
            speeds += dt * cho_solve((root, True), force)
            return (angles + dt * speeds, speeds), angles @ angles

        return lax.scan(step, (jnp.full(size, 0.3), jnp.zeros(size)), torques)[1].mean()

    return Problem(loss, (jnp.linspace(1, 2, size), random_array(0, n, size)))


def orbits(n: int, size: int) -> Problem:
    """`size` bodies that attract one another, by leapfrog steps. It has no linear algebra."""
    dt, softening = 0.001, 0.1

    def loss(masses: jax.Array, start: jax.Array) -> jax.Array:
        def step(state: Pair, _: None) -> tuple[Pair, None]:
            places, speeds = state
            apart = places - places[:, None]
            squares = (apart**2).sum(-1, keepdims=True) + softening
            speeds += dt * (masses[:, None] * apart / (squares * jnp.sqrt(squares))).sum(1)
            return (places + dt * speeds, speeds), None

        return (lax.scan(step, (start, jnp.zeros_like(start)), length=n)[0][0] ** 2).mean()

    return Problem(loss, (jnp.linspace(0.5, 1, size), random_array(0, size, 3)))


SIX = (extended_kalman, square_root_filter, riccati, implicit_euler, density_matrix, rigid_chain)
PROBLEMS: dict[str, Callable[[int, int], Problem]] = {
    build.__name__: build for build in (kalman, many_kalmans, *SIX, orbits)
}
