"""One loop, from its equation to its launch, or to the reason why it stays as it is."""

from functools import partial

from jax.extend import core

from loopcost._jax import avals, jaxprs, kinds, sources, sums, traced
from loopcost._jax.leaves import Leaves
from loopcost._jax.marks import Target
from loopcost._jax.on_bits import call_on_bits
from loopcost._jax.traced import TracedScan
from loopcost.fusing.kernel import as_it_is, launch, outcomes, planning, reading
from loopcost.fusing.kernel.program import DeclinedError, Loop
from loopcost.fusing.kernel.source import Kernel
from loopcost.fusing.kernel.writing_out import WritingOut


def as_one_kernel(eqn: core.JaxprEqn, args: Leaves, target: Target) -> Leaves | None:
    """The loop's outputs, from one kernel. None if it is declined."""
    if kinds.is_scan(eqn) and not _is_a_loop_for_xla(eqn):
        return None
    result: Kernel | DeclinedError
    try:
        _require_a_plain_loop(eqn, target)
        result, outputs = _launched(eqn, args)
    except DeclinedError as declined:
        result, outputs = declined, None
    except RecursionError:  # As from hundreds of updates to one large array.
        result, outputs = DeclinedError("its step is too long to compile quickly"), None
    is_backward = "transpose" in sources.scopes(eqn)
    outcomes.record(outcomes.Outcome(sources.calling_line(eqn), is_backward, result))
    return outputs


def _is_a_loop_for_xla(scan: core.JaxprEqn) -> bool:
    return not isinstance(TracedScan.of(scan).length, int) or as_it_is.trips_of_a_scan(scan) > 0


def _require_a_plain_loop(loop: core.JaxprEqn, target: Target) -> None:
    if target.is_exported:
        raise DeclinedError("the program is being exported")
    if not (target.is_one_device or target.is_each_device_apart):
        raise DeclinedError("the program lies on several devices, outside shard_map")
    # A call has the effects of what it holds, and so comes before the equation that has them.
    if culprits := list(filter(_needs_the_runtime, jaxprs.equations([loop])))[::-1]:
        line = next(filter(None, map(sources.calling_line, culprits)), "")
        raise DeclinedError(f"it holds a {kinds.name_of(culprits[0])}", line)
    types = [atom.aval for atom in (*loop.invars, *loop.outvars)]
    if not all(map(avals.is_a_plain_array, types)):
        raise DeclinedError("one of its operands is no plain array in the card's memory")
    if not any(map(avals.device_bytes, types[len(loop.invars) :])):
        raise DeclinedError("it has no result")
    if problem := launch.why_it_cannot():
        raise DeclinedError(problem)


def _needs_the_runtime(eqn: core.JaxprEqn) -> bool:
    kinds_of_call = kinds.is_callback, kinds.is_opaque, kinds.is_shard_map
    return bool(eqn.effects) or any(kind(eqn) for kind in kinds_of_call)


def _launched(eqn: core.JaxprEqn, args: Leaves) -> tuple[Kernel, Leaves]:
    least_seconds = partial(as_it_is.least_seconds, eqn)
    if kinds.is_while(eqn):
        whole = partial(WritingOut(), eqn)
        step = reading.read(lambda *xs: whole(list(xs)), [atom.aval for atom in eqn.invars])
        kernel = planning.best_kernel(Loop(step, len(args), carries=0, length=1), least_seconds)
        return kernel, _outputs(kernel, eqn, args)
    kernels = []

    def instead(scan: core.JaxprEqn, operands: Leaves) -> Leaves:
        loop = TracedScan.of(scan)
        body = WritingOut().function(loop.body)
        step = reading.read(body, loop.body.in_avals)
        plain = Loop(step, loop.consts, loop.carries, loop.length, loop.reverse)
        kernels.append(planning.best_kernel(plain, least_seconds))
        return _outputs(kernels[0], scan, operands)

    if deferred := sums.summing_afterwards(eqn, args):
        outputs = traced.intercepted(deferred, instead)
    else:
        outputs = instead(eqn, args)
    return kernels[0], outputs


def _outputs(kernel: Kernel, loop: core.JaxprEqn, args: Leaves) -> Leaves:
    return call_on_bits(launch.Launch(kernel), args, [var.aval for var in loop.outvars])
