"""Which transformations are being applied to the code that is running, out to the nearest `jit`."""

from jax.extend import core


def _kinds_of_trace() -> set[str]:
    with core.take_current_trace() as trace:
        kinds = set()
        while trace is not None:
            kinds.add(type(trace).__name__)
            trace = getattr(trace, "parent_trace", None)
        return kinds


def is_under_vmap() -> bool:
    return "BatchTrace" in _kinds_of_trace()


def is_under_a_derivative() -> bool:
    return bool(_kinds_of_trace() & {"JVPTrace", "LinearizeTrace"})
