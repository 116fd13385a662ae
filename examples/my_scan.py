"""A scan for `-p variant examples/my_scan.py:saving_products`, which takes the place of the loop
over the transformer's steps."""

import jax


def saving_products(f, init, xs=None, length=None, unroll=1):
    step = jax.checkpoint(f, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
    return jax.lax.scan(step, init, xs, length, unroll=unroll)
