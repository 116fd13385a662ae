"""patrick-kidger/equinox#726 and its fix. Needs JAX and Equinox; without a GPU it is small."""

import timeit
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

STEPS, LAYERS = 5, 7
WIDTH, LENGTH, BATCH = (384, 512, 8) if jax.default_backend() == "gpu" else (32, 32, 2)


@eqx.filter_vmap
def make_layers(key):
    keys = jax.random.split(key)
    attention = eqx.nn.MultiheadAttention(8, WIDTH, key=keys[0])
    return attention, eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=keys[1])


layers = make_layers(jax.random.split(jax.random.key(0), LAYERS))
weights, static = eqx.partition(layers, eqx.is_array)
tokens = jax.random.normal(jax.random.key(1), (BATCH, LENGTH, WIDTH))


def layer(h, own_weights):
    attention, mlp = eqx.combine(own_weights, static)
    h = jax.nn.standardize(h + jax.vmap(attention)(h, h, h))
    return jax.nn.standardize(h + jax.vmap(jax.vmap(mlp))(h)), None


def as_in_the_thread(weights, h):
    def step(h, _):
        return lax.scan(layer, h, weights)

    return lax.scan(step, h, length=STEPS)[0]


def checkpointed_and_unrolled(weights, h):
    def step(h, _):
        return lax.scan(layer, h, weights)

    # Leave prevent_cse at its default, or unrolling brings the memory back.
    return lax.scan(jax.checkpoint(step), h, length=STEPS, unroll=2)[0]


def the_fix(weights, h):
    for _ in range(STEPS):
        h, _ = lax.scan(jax.checkpoint(layer), h, weights)
    return h


def loss(model, weights, tokens):
    return jnp.mean((model(weights, tokens) - tokens) ** 2)


for model in (as_in_the_thread, checkpointed_and_unrolled, the_fix):
    step = jax.jit(jax.value_and_grad(partial(loss, model))).lower(weights, tokens).compile()
    times = timeit.repeat(lambda s=step: jax.block_until_ready(s(weights, tokens)), number=1)
    held = step.memory_analysis().temp_size_in_bytes / 2**20
    value = step(weights, tokens)[0]
    print(f"{model.__name__:26} loss {value:.3f} {1e3 * min(times):8.1f} ms {held:8.1f} MiB")
