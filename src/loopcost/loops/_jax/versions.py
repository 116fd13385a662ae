"""What differs between versions of JAX."""

import jax

BARRIERS_HOLD = jax.__version_info__ >= (0, 11)
"""Before, the CPU back end merged a recomputation with its original in spite of a barrier."""

INLINES_ONLY_WHEN_STAGING = jax.__version_info__ >= (0, 11)
"""Before, an eager gradient inlined `jit(inline=True)` too, and so compiled on every call."""


def has_next_checkpoint() -> bool:
    """Whether `jax.checkpoint` is the one of `jax_remat3`. Once that flag is gone, it always is."""
    return bool(jax.config.values.get("jax_remat3", True))
