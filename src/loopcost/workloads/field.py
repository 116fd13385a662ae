"""Loops that people have reported to be slow, each rebuilt in a few lines from its report.

Each takes its number of steps, and gives a function and its arguments. Sizes that a report does not
state are ours.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.scipy.linalg import solve_triangular

from loopcost.workloads.filters import Pair, Problem
from loopcost.workloads.recurrent import random_array


def epidemic(n: int) -> Problem:
    """The Poisson likelihood of an SIR model's cases, by Runge-Kutta steps of a quarter day."""
    people, dt = 10_000, 0.25

    def loss(log_rates: jax.Array, cases: jax.Array) -> jax.Array:
        contact, recovery = jnp.exp(log_rates)

        def slope(state: jax.Array) -> jax.Array:
            falling_ill, recovering = contact * state[0] * state[1] / people, recovery * state[1]
            return jnp.array([-falling_ill, falling_ill - recovering, recovering])

        def step(state: jax.Array, _: jax.Array) -> Pair:
            slopes = [slope(state)]
            for share in (0.5, 0.5, 1):
                slopes.append(slope(state + share * dt * slopes[-1]))
            state += dt * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6
            return state, 1 + state[1] / 10

        expected = lax.scan(step, jnp.array([people - 10.0, 10, 0]), cases)[1]
        return -jax.scipy.stats.poisson.logpmf(cases, expected).mean()

    return Problem(loss, (jnp.log(jnp.array([0.3, 0.12])), jnp.round(20 + 4 * random_array(0, n))))


class _Particle(NamedTuple):
    place: jax.Array
    momentum: jax.Array
    leaps: jax.Array


def sampler(n: int) -> Problem:
    """Hamiltonian Monte Carlo on four groups' binomial counts. A path ends at its U-turn."""
    dt, most_leaps = 0.12, 12

    def mean_of_the_draws(wins: jax.Array, trials: jax.Array, key: jax.Array) -> jax.Array:
        def potential(place: jax.Array) -> jax.Array:
            logits = place[0] + jnp.exp(place[1]) * place[2:]
            return place @ place / 2 + (trials * jax.nn.softplus(logits) - wins * logits).sum()

        def energy(particle: _Particle) -> jax.Array:
            return potential(particle.place) + particle.momentum @ particle.momentum / 2

        def leap(old: _Particle) -> _Particle:
            halfway = old.place + dt / 2 * old.momentum
            momentum = old.momentum - dt * jax.grad(potential)(halfway)
            return _Particle(halfway + dt / 2 * momentum, momentum, old.leaps + 1)

        def draw(place: jax.Array, key: jax.Array) -> Pair:
            def moves_away(now: _Particle) -> jax.Array:
                return (now.leaps < most_leaps) & ((now.place - place) @ now.momentum >= 0)

            for_momentum, for_accepting = random.split(key)
            start = _Particle(place, random.normal(for_momentum, place.shape), jnp.int32(0))
            end = lax.while_loop(moves_away, leap, start)
            is_accepted = random.exponential(for_accepting) > energy(end) - energy(start)
            place = lax.cond(is_accepted, lambda: end.place, lambda: place)
            return place, place

        return lax.scan(draw, jnp.zeros(6), random.split(key, n))[1].mean(0)

    counts = jnp.array([1.0, 2, 8, 11]), jnp.array([20.0, 20, 35, 35])
    return Problem(mean_of_the_draws, (*counts, random.PRNGKey(0)))


def macro_model(n: int) -> Problem:
    """A linear model of nine variables, solved by iteration, and then filtered from four series."""
    size, series, iterations = 9, 4, 60

    def loss(model: tuple[jax.Array, ...], readings: jax.Array) -> jax.Array:
        forward, backward, shocks, sensor = model

        def iterate(_: int, law: jax.Array) -> jax.Array:
            return jnp.linalg.solve(jnp.eye(size) - forward @ law, backward)

        law = lax.fori_loop(0, iterations, iterate, jnp.zeros((size, size)))

        def step(belief: Pair, reading: jax.Array) -> tuple[Pair, jax.Array]:
            mean, cov = law @ belief[0], law @ belief[1] @ law.T + shocks @ shocks.T
            root = jnp.linalg.cholesky(sensor @ cov @ sensor.T)
            error = solve_triangular(root, reading - sensor @ mean, lower=True)
            gain = solve_triangular(root, sensor @ cov, lower=True).T
            surprise = error @ error / 2 + jnp.log(jnp.diag(root)).sum()
            return (mean + gain @ error, cov - gain @ gain.T), surprise

        return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), readings)[1].mean()

    shapes = [((size, size), 0.05), ((size, size), 0.15), ((size, 5), 0.5), ((series, size), 1)]
    model = tuple(random_array(i, *shape, scale=scale) for i, (shape, scale) in enumerate(shapes))
    return Problem(loss, (model, random_array(4, n, series)))


def conditional_update(n: int) -> Problem:
    """Each step changes one element of a long vector, or leaves it, under a `cond`."""

    def updated(values: jax.Array, is_due: jax.Array) -> jax.Array:
        def step(i: jax.Array, values: jax.Array) -> jax.Array:
            return lax.cond(is_due[i], lambda: values.at[i].multiply(2), lambda: values)

        return lax.fori_loop(0, n, step, values)

    return Problem(updated, (random_array(0, n), random_array(1, n) > 0))


class _World(NamedTuple):
    grid: jax.Array
    agent: jax.Array


def grid_worlds(n: int) -> Problem:
    """Eight agents pick up coins on grids of their own, which are laid anew once they are empty."""
    side, sight, worlds = 9, 5, 8

    def new_world(key: jax.Array) -> _World:
        agent, *coins = random.randint(key, (3, 2), 0, side)
        rows, columns = jnp.array(coins).T
        return _World(jnp.zeros((side, side), int).at[rows, columns].set(1), agent)

    def coins_of_one(policy: jax.Array, key: jax.Array) -> jax.Array:
        def step(world: _World, key: jax.Array) -> tuple[_World, jax.Array]:
            for_acting, for_resetting = random.split(key)
            view = lax.dynamic_slice(jnp.pad(world.grid, sight // 2), world.agent, (sight, sight))
            action = random.categorical(for_acting, view.ravel() @ policy)
            moves = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
            agent = jnp.clip(world.agent + moves[action], 0, side - 1)
            found, rest = world.grid[*agent], _World(world.grid.at[*agent].set(0), agent)
            return lax.cond(rest.grid.any(), lambda: rest, lambda: new_world(for_resetting)), found

        return lax.scan(step, new_world(key), random.split(key, n))[1].sum()

    def coins(policy: jax.Array, key: jax.Array) -> jax.Array:
        return jax.vmap(coins_of_one, (None, 0))(policy, random.split(key, worlds))

    return Problem(coins, (random_array(0, sight**2, 4), random.PRNGKey(0)))


class Report(NamedTuple):
    build: Callable[[int], Problem]
    of: str
    """What was slow: the "value", or the "gradient"."""
    thread: str


REPORTS = {
    report.build.__name__: report
    for report in (
        Report(epidemic, "gradient", "patrick-kidger/diffrax/issues/338"),
        Report(sampler, "value", "pyro-ppl/numpyro/issues/1466"),
        Report(macro_model, "gradient", "QuantEcon/lecture-python.myst/issues/1022"),
        Report(conditional_update, "value", "jax-ml/jax/issues/19972"),
        Report(grid_worlds, "value", "dunnolab/xland-minigrid/issues/17"),
    )
}
