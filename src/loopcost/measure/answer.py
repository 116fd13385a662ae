"""What a call gave, and how far rounding could have moved each of its outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from loopcost._jax import costs
from loopcost.measure import judge
from loopcost.measure.arguments import Outcome, names_of
from loopcost.measure.judge import Leeway, eps, finite_part, is_float, tolerance
from loopcost.measure.program import Program

View = Callable[..., object]
LAST_PLACES = 4
"""What a float32 output may be off by, in the last places of a coarser type that it came from."""
LAST_PLACES_OF_A_SUM = 64
NUDGE_SIZES = (1, -1, 2, -2)
"""In last places. They differ, so that even one scalar argument gives several answers."""
PROBES = 64
"""How many of an output's values are set beside an argument's, to see if it is an update of it."""
LARGEST_UPDATE = 0.5


def to_host(leaf: jax.Array) -> np.ndarray:
    is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
    return np.array(jax.random.key_data(leaf) if is_key else leaf)


def outputs_of(result: object) -> dict[str, np.ndarray]:
    """The leaves of what a call gave, by name, copied off the device."""
    names = result.names if isinstance(result, Outcome) else names_of(result)
    return dict(zip(names, map(to_host, jax.tree.leaves(result)), strict=True))


def _is_a_float(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return isinstance(leaf, float | complex) or (is_array and is_float(leaf))  # type: ignore[arg-type]


def _nudged(leaf: jax.Array, by: float, rng: np.random.Generator) -> jax.Array:
    if not _is_a_float(leaf):
        return leaf
    if isinstance(leaf, float | complex):
        return leaf * (1 + by)
    goes_up = rng.integers(2, size=leaf.shape, dtype=bool)
    # A product with Python's own floats is all that keeps a weak type weak.
    moved = jnp.where(goes_up, leaf * (1 + by), leaf * (1 - by))
    return jax.device_put(moved, getattr(leaf, "sharding", None))


def _probes(leaf: jax.Array | np.ndarray) -> np.ndarray:
    places = np.random.default_rng(0).integers(np.size(leaf), size=PROBES)
    return finite_part(np.asarray(leaf).ravel()[places])


class Answer:
    def __init__(self, result: object, program: Program | None, view: View | None = None) -> None:
        """`program` computed the result, and `view` takes the part of it that is to be judged.

        Without a program, nothing is known of the arguments or the noise.
        """
        self.program, self.view = program, view
        self.outputs = self._viewed(result)
        self._noise: dict[np.dtype, dict[str, np.ndarray]] = {}
        self._probed: dict[int, np.ndarray] = {}

    def _viewed(self, result: object) -> dict[str, np.ndarray]:
        return outputs_of(self.view(result) if self.view else result)

    def _inputs(self, args: object) -> list[jax.Array]:
        """The floats that a call starts from, with those that its function closes over."""
        jaxpr = self.program and self.program.jaxpr
        leaves = [*jax.tree.leaves(args), *(jaxpr.consts if jaxpr else ())]
        return list(filter(_is_a_float, leaves))

    @cached_property
    def inputs(self) -> list[jax.Array]:
        return self._inputs(self.program.args) if self.program else []

    def computed_in(self, name: str) -> np.dtype:
        """The coarsest type on the way to an output."""
        dtypes = [self.outputs[name].dtype]
        if self.program and self.program.jaxpr:
            place = None if self.view else list(self.outputs).index(name)
            dtypes += costs.floats_computed(self.program.jaxpr, place, jax.default_backend())
        return max(dtypes, key=eps)

    def _start_of(self, name: str) -> int | None:
        """The place of the input that an output is an update of, if most of its values are near."""
        output, changes = self.outputs[name], {}
        probes = _probes(output)
        for place, leaf in enumerate(self.inputs):
            if np.size(leaf) == output.size and probes.any():
                if place not in self._probed:
                    self._probed[place] = _probes(leaf)
                apart = abs(probes - self._probed[place])
                changes[place] = np.median(apart[probes != 0] / abs(probes[probes != 0]))
        near = (place for place, change in changes.items() if change < LARGEST_UPDATE)
        return min(near, key=changes.__getitem__, default=None)

    def _noise_in(self, dtype: np.dtype) -> dict[str, np.ndarray]:
        """Each value's mean move, when the arguments move by last places of `dtype`."""
        floats = {name: finite_part(x) for name, x in self.outputs.items() if is_float(x)}
        noise = {name: np.zeros_like(abs(values)) for name, values in floats.items()}
        if not self.program:
            return noise
        starts = {name: self._start_of(name) for name, values in floats.items() if values.size}
        for run, places in zip(range(judge.NUDGES), cycle(NUDGE_SIZES)):
            # Two runs share their signs, so that each value is moved both ways.
            nudge = partial(_nudged, by=places * eps(dtype), rng=np.random.default_rng(run // 2))
            args = jax.tree.map(nudge, self.program.args)
            outputs = self._viewed(replace(self.program, args=args).call()[0])
            inputs = self._inputs(args)
            for name, start in starts.items():
                move = finite_part(outputs[name]) - floats[name]
                if start is not None:
                    now, before = (finite_part(np.asarray(x[start])) for x in (inputs, self.inputs))
                    move = move - (now - before)
                move[~np.isfinite(outputs[name]).ravel()] = 0
                noise[name] += abs(move) / judge.NUDGES
        return noise

    @cached_property
    def _largest(self) -> tuple[float, float]:
        return judge.largest(self.outputs.values()), judge.largest(map(np.asarray, self.inputs))

    def leeways(
        self, name: str, dtype: DTypeLike | None = None, share: float = 0
    ) -> Iterator[Leeway]:
        """The leeway of an output that was computed in `dtype`, and then the same with its noise.

        The second takes a few more runs of the program, which serve every output.
        """
        place = self._start_of(name)
        start = None if place is None else np.asarray(self.inputs[place])
        share = max(share, tolerance(self.outputs[name].dtype))
        yield Leeway(share, start)
        dtype = np.dtype(dtype or self.computed_in(name))
        # A float64 output is only as good as the float32 that it came from.
        share = max(share, LAST_PLACES * eps(dtype), min(tolerance(dtype), tolerance("float32")))
        if dtype not in self._noise:
            self._noise[dtype] = self._noise_in(dtype)
        # The gradient of a bias that a softmax cancels is all noise, and yet right. That is told
        # from chaos by being tiny beside both the call's outputs and its inputs.
        of_outputs, of_inputs = self._largest
        sums = min(LAST_PLACES_OF_A_SUM * eps(dtype), share)
        negligible = min(sums * of_outputs, share * of_inputs)
        yield Leeway(share, start, self._noise[dtype][name], negligible)
