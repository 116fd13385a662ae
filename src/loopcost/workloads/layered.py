"""The second thread's model, in which each of n steps is itself a scan over a stack of layers.

It has the structure and the proportions of https://github.com/neel04/ReAct_Jax at commit a1001f3,
without that model's dropout.
"""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from loopcost.workloads import transformer
from loopcost.workloads.loop import Loop, Scan
from loopcost.workloads.shapes import Shape

AUTHORS = Shape(n=5, width=384, length=512, batch=8, dtype="bfloat16", layers=7)
"""The sizes in the author's launch script, but for the batch, which there is 512 over a TPU pod."""
HEADS, VOCABULARY = 8, 50_304

Loss = Callable[..., jax.Array]
Carry = tuple[jax.Array, jax.Array]
"""The state and the context, each of shape (batch, length, width)."""


def per_token(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.vmap(jax.vmap(function))


class Layer(eqx.Module):
    """Causal attention from `h` to `memory`, and then an MLP."""

    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]

    def __init__(self, width: int, key: jax.Array) -> None:
        keys = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(math.gcd(HEADS, width), width, key=keys[0])
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])
        self.norms = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)

    def __call__(self, h: jax.Array, memory: jax.Array) -> jax.Array:
        attend = functools.partial(
            self.attention, mask=jnp.tri(h.shape[1], dtype=bool), inference=True
        )
        h += jax.vmap(attend)(per_token(self.norms[0])(h), memory, memory)
        return h + per_token(self.mlp)(per_token(self.norms[1])(h))


class Gate(eqx.Module):
    """What a step adds to one token's context."""

    merge: eqx.nn.Linear
    value: eqx.nn.Linear
    gate: eqx.nn.Linear
    widen: eqx.nn.Linear

    def __init__(self, width: int, key: jax.Array) -> None:
        keys, narrow = jax.random.split(key, 4), max(width // 4, 1)
        self.merge = eqx.nn.Linear(2 * width, width, key=keys[0])
        self.value = eqx.nn.Linear(width, narrow, key=keys[1])
        self.gate = eqx.nn.Linear(width, narrow, key=keys[2])
        self.widen = eqx.nn.Linear(narrow, width, key=keys[3])

    def __call__(self, summary: jax.Array, context: jax.Array) -> jax.Array:
        merged = jax.nn.gelu(self.merge(jnp.concatenate([summary, context])))
        return self.widen(jax.nn.gelu(self.value(merged)) * jax.nn.silu(self.gate(merged)))


class LayeredTransformer(eqx.Module):
    embedding: eqx.nn.Embedding
    mix: eqx.nn.MLP
    layers: Layer
    """The layers, stacked so that each weight has a leading axis."""
    gate: Gate
    norm: eqx.nn.LayerNorm
    readout: eqx.nn.Linear

    def __init__(self, width: int, layers: int, key: jax.Array) -> None:
        keys = jax.random.split(key, 5)
        # A narrower model gets fewer words, so that the head keeps its share of the work.
        words = min(VOCABULARY * width // AUTHORS.width, VOCABULARY)
        self.embedding = eqx.nn.Embedding(words, width, key=keys[0])
        self.mix = eqx.nn.MLP(2 * width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])
        self.layers = eqx.filter_vmap(Layer)(width, jax.random.split(keys[2], layers))
        self.gate = Gate(width, keys[3])
        self.norm = eqx.nn.LayerNorm(width)
        self.readout = eqx.nn.Linear(width, words, key=keys[4])

    def __call__(
        self, tokens: jax.Array, n: int, scan: Scan, layer_scan: Scan, cond: bool
    ) -> jax.Array:
        embedded = per_token(self.embedding)(tokens)
        embedded += transformer.sinusoids(jnp.arange(tokens.shape[1]), embedded.shape[2])
        embedded = embedded.astype(self.readout.weight.dtype)
        stacked, structure = eqx.partition(self.layers, eqx.is_array)
        indices = jnp.arange(len(jax.tree.leaves(stacked)[0]))

        def step(carry: Carry, _: jax.Array) -> tuple[Carry, jax.Array]:
            state, context = carry

            def one_layer(h: jax.Array, x: tuple[jax.Array, Layer]) -> tuple[jax.Array, jax.Array]:
                is_first, layer = x[0] == 0, eqx.combine(x[1], structure)
                if cond:
                    h = lax.cond(is_first, lambda: layer(h, context), lambda: layer(h, h))
                else:
                    h = layer(h, jnp.where(is_first, context, h))
                return h, h

            h = per_token(self.mix)(jnp.concatenate([embedded, state], axis=-1))
            h, outputs = layer_scan(one_layer, h, (indices, stacked))
            state = per_token(self.norm)(h)
            return (state, context + per_token(self.gate)(outputs.mean(0), context)), state

        (last, _), states = scan(step, (embedded, embedded), jnp.arange(n))
        return per_token(self.readout)((last + states.mean(0)) / 2)


@functools.lru_cache(maxsize=2)
def _initial_model(width: int, layers: int) -> LayeredTransformer:
    return transformer.initial_model(LayeredTransformer, width, layers)


def loss_and_arguments(
    shape: Shape, mesh: Mesh | None = None, cond: bool = True
) -> tuple[Loss, tuple[object, ...]]:
    """`loss(scan, layer_scan, weights, tokens)`, and the arguments of an AdamW step."""
    weights, structure = eqx.partition(_initial_model(shape.width, shape.layers), eqx.is_array)
    weights, tokens = transformer.placed(weights, shape, mesh)

    def loss(
        scan: Scan, layer_scan: Scan, weights: LayeredTransformer, tokens: jax.Array
    ) -> jax.Array:
        model = eqx.combine(transformer.computing_in(shape.dtype, weights), structure)
        logits = model(tokens[:, :-1], shape.n, scan, layer_scan, cond)
        return transformer.next_token_loss(logits, tokens)

    return loss, (weights, transformer.initial_state(transformer.OPTIMIZER, weights), tokens)


def training(shape: Shape, mesh: Mesh | None = None, cond: bool = True) -> Loop:
    """A whole AdamW step. Without `cond`, a `where` picks what a layer attends to."""
    loss, args = loss_and_arguments(shape, mesh, cond)

    def make_step(
        scan: Scan, layer_scan: Scan = lax.scan, rewrite: Callable[[Loss], Loss] = lambda f: f
    ) -> Callable[..., tuple]:
        return transformer.adamw_step(rewrite(functools.partial(loss, scan, layer_scan)))

    return Loop(make_step, args)
