"""Functions that leave the compiled program nothing to do, so that its time would mean nothing."""

import re

from jax.extend import core

from loopcost._jax import jaxprs, kinds

_OPCODE = re.compile(r"^\s*(?:ROOT )?%\S+ = .*? ([a-z][\w\-]*)\(", re.MULTILINE)
_NOT_WORK = frozenset(
    {"parameter", "constant", "copy", "bitcast", "tuple", "get-tuple-element", "fusion"}
)
"""Opcodes of HLO. A fusion is only a wrapper, and the operations in it are listed too."""


def _does_work(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr has any equation, at any depth, that is not just a call of `jit`."""
    return any(not kinds.is_jit(eqn) for eqn in jaxprs.equations(jaxpr.eqns))


def require_a_result(closed: core.ClosedJaxpr) -> None:
    """Refuse a function whose work XLA would drop, such as one for `timeit` that returns
    nothing."""
    jaxpr = jaxprs.opened(closed)[0]
    keeps_work = _does_work(jaxprs.pruned(jaxpr))
    if not keeps_work and not jaxpr.outvars:
        raise ValueError(
            "the function returns no arrays, so the compiler would drop all of its work; return "
            "what it computes"
        )
    if not keeps_work and _does_work(jaxpr):
        raise ValueError(
            "nothing that the function computes reaches its result, so the compiler would drop "
            "all of its work; return what it computes"
        )


def require_work_at_run_time(closed: core.ClosedJaxpr, hlo: str) -> None:
    """Refuse a function that only returns constants.

    NumPy code runs once, while tracing, and XLA folds arithmetic on constants.
    """
    jaxpr = jaxprs.opened(closed)[0]
    reads_arguments = any(jaxprs.inputs_read(jaxpr, [True] * len(jaxpr.outvars)))
    if not reads_arguments and set(_OPCODE.findall(hlo)) <= _NOT_WORK:
        raise ValueError(
            "the function's work is done while tracing or compiling, and a call only returns "
            "constants; compute with JAX, on arrays that are passed as arguments"
        )
