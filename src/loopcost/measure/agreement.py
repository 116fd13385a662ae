"""The check that a comparison's variants give the answer of its first."""

from collections.abc import Callable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from loopcost.measure import judge
from loopcost.measure.answer import Answer, View
from loopcost.measure.judge import Leeway, Outputs, is_float
from loopcost.measure.program import Program


def _require_something_to_check(outputs: Outputs) -> None:
    """Refuse outputs that are all NaN. Any two programs agree on those, and a loop that meets a NaN
    may end at once and seem fast."""
    for name, leaf in outputs.items():
        if leaf.size and is_float(leaf) and np.isnan(leaf).all():
            raise ValueError(f"output {name} is all NaN, so it can be neither checked nor timed")
    if outputs and all(leaf.size and not np.isfinite(leaf).any() for leaf in outputs.values()):
        raise ValueError("every output is infinite or NaN, so none can be checked")


class AgreesWithFirst:
    """A check that takes the first output that it is shown as the reference.

    Args:
        dtype: The type that the variants compute in. By default it is read from their programs.
        view: Takes the part of an output that is to be judged.
        facts: What else to record of a right output.
    """

    def __init__(
        self,
        dtype: DTypeLike | None = None,
        view: View | None = None,
        facts: Callable[..., Mapping[str, float]] = lambda output: {},
    ) -> None:
        self.dtype, self.view, self.facts = dtype, view, facts
        self.reference: Answer | None = None

    def __call__(self, output: object, program: Program | None = None) -> dict[str, float]:
        """The bench gives the `program` too, so that it can be run on nudged arguments."""
        new = Answer(output, program, self.view)
        if self.reference is None:
            _require_something_to_check(new.outputs)
            self.reference = new
        reference = self.reference
        actual, expected = self._comparable(new.outputs, reference.outputs)
        error = judge.require_the_same(
            actual, expected, lambda name: self._leeways(reference, new, name)
        )
        is_finite = all(np.isfinite(leaf).all() for leaf in actual.values())
        return {"error": error, **({} if is_finite else {"finite": False}), **self.facts(output)}

    def _comparable(self, actual: Outputs, expected: Outputs) -> tuple[Outputs, Outputs]:
        return actual, expected

    def _leeways(self, reference: Answer, new: Answer, name: str) -> Iterator[Leeway]:
        if name not in reference.outputs:
            yield Leeway(0)
            return
        share = judge.tolerance(self.dtype) if self.dtype else 0
        for leeway in reference.leeways(name, self.dtype, share):
            yield leeway
        if name in new.outputs:  # A sum that is taken in turn is noisier than one taken in pairs.
            theirs, own = (self.dtype or answer.computed_in(name) for answer in (reference, new))
            # A variant may compute in the type of an argument, but not in a coarser one of its own.
            is_an_arguments = own in {jnp.result_type(leaf) for leaf in new.inputs}
            dtype = max(theirs, own, key=judge.eps) if is_an_arguments else theirs
            *_, its_own = new.leeways(name, dtype, share)
            assert leeway.noise is not None and its_own.noise is not None
            yield leeway._replace(
                share=its_own.share, noise=np.maximum(leeway.noise, its_own.noise)
            )
