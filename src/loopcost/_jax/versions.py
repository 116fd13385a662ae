"""What differs between versions of JAX."""

import jax

BARRIERS_HOLD = jax.__version_info__ >= (0, 11)
"""Before JAX 0.11, the CPU back end merged a recomputation with its original despite a barrier."""

INLINES_ONLY_WHEN_STAGING = jax.__version_info__ >= (0, 11)
"""Before JAX 0.11, an eager gradient inlined `jit(inline=True)`, and so compiled on every call."""

LOOPS_BECOME_ONE_KERNEL = jax.__version_info__ >= (0, 12, 1)
"""Before JAX 0.12.1, XLA made no CPU kernel of a loop that had a scatter. Before 0.12, it made none
of a loop whose step touched over 1 KiB."""

CALLS_A_LIBRARY_FOR_GAMMA = jax.__version_info__ >= (0, 12, 1)
"""Before JAX 0.12.1, `lgamma` and `digamma` were lowered to plain arithmetic."""

NAN_PART_GIVES_NAN_SIZE = jax.__version_info__ < (0, 12)
"""From JAX 0.12, `abs(complex(inf, nan))` is infinite, as in C."""

SIZES_CUB_WITH_NO_CARD = jax.__version_info__ >= (0, 12, 1)
"""Before JAX 0.12.1, XLA asked the card itself how much memory CUB's sort needs."""

STACKS_INVARIANT_RESIDUALS = jax.__version_info__ >= (0, 12, 2)
"""Before JAX 0.12.2, a scan's derivative saved a value that is the same at every step only once."""

DECLINES_LARGE_STACKS = jax.__version_info__ >= (0, 12, 2)
"""From JAX 0.12.2, XLA makes no CPU kernel of a loop that slices large arrays in several places."""


def has_next_checkpoint() -> bool:
    """Whether `jax.checkpoint` is the one of `jax_remat3`. Once that flag is gone, it always is."""
    return bool(jax.config.values.get("jax_remat3", True))
