"""A chunk of steps, with all that need not be sequential done for the whole chunk at once."""

from loopcost._jax import jaxprs
from loopcost._jax.leaves import Leaves, Mask
from loopcost.loops.body import Body, State
from loopcost.loops.hoisting.chunk_loop import ChunkLoop
from loopcost.loops.hoisting.split import Split


def _split(body: Body, init: Leaves) -> Split:
    def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        out = jaxprs.evaluate(body.jaxpr, [*body.consts, *carry, *x])
        return out[: len(carry)], out[len(carry) :]

    return Split.of(step, init, body.xs)


def can_move(body: Body, init: Leaves, inputs_vary: bool) -> bool:
    split = _split(body, init)
    gradients_can_move = inputs_vary and split.inside_can_be_batched
    return bool(split.before or split.after or gradients_can_move)


def hoisted(
    body: Body, count: int, unroll: int, varying: Mask, state: State
) -> tuple[State, Leaves]:
    """Take `count` steps, with the work that needs no loop batched around them.

    `varying` says which leaves of the carry have a derivative.
    """
    after, chunk = body.fetch(state, count)
    split, loop = _split(chunk, state.carry), ChunkLoop(chunk, min(unroll, count), varying)
    batches_derivative = any(varying) and split.inside_can_be_batched
    run = loop.with_batched_derivative if batches_derivative else loop.plain
    carry, ys = split.run(state.carry, chunk.xs, run, count)
    return after._replace(carry=carry), ys
