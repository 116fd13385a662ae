"""Operations that combine many elements into one: reductions, products and scatters."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from loopcost.fusing.algebra.product import other_axes
from loopcost.fusing.kernel import elements, indices, moves
from loopcost.fusing.kernel.indices import Condition, Index, Indices
from loopcost.fusing.kernel.program import DeclinedError, Op, Region, Shape
from loopcost.fusing.kernel.statements import Cost, Scalar, Variable, literal
from loopcost.fusing.kernel.team import WARP, Array, Team

MOST_TERMS_WRITTEN_OUT = 32
FEWEST_TERMS_TO_SHARE = 16
"""Each exchange between threads takes as long as about six terms, so a short sum has one thread."""
_EXCHANGE = Cost(1, 25, transfers=1)

Scalars = Sequence[Scalar]
"""One for each result. An argmax has two: the largest so far, and its place."""
Combine = Callable[[Scalars, Scalars], Scalars]


def reduce(team: Team, op: Op, shape: Shape, *operands: Array) -> list[Array]:
    inputs, init = operands[: len(op.results)], operands[len(op.results) :]
    reduced = op.numbers["dimensions"]
    kept = other_axes(len(inputs[0].shape), reduced)
    sizes = tuple(inputs[0].shape[axis] for axis in reduced)

    def term(at: Indices, number: Index) -> Scalars:
        where = _merged((kept, at), (reduced, indices.unravel(number, sizes)))
        return [x.at(where) for x in inputs]

    combine = partial(_combined_by, team, op.regions[0])
    return _reduced(team, shape, math.prod(sizes), term, combine, [x.scalar() for x in init])


def any_instance(team: Team, op: Op, shape: Shape, flags: Array) -> list[Array]:
    def term(_: Indices, number: Index) -> Scalars:
        return [flags.at(indices.unravel(number, flags.shape))]

    combine = partial(_combined_as, team, "or")
    return _reduced(team, shape, flags.size, term, combine, [literal(False, flags.dtype)])


def reduce_window(team: Team, op: Op, shape: Shape, *operands: Array) -> list[Array]:
    """Before JAX 0.11, a running sum is one of these."""
    inputs, init = operands[: len(op.results)], [x.scalar() for x in operands[len(op.results) :]]
    window, ones = op.numbers["window_dimensions"], (1,) * len(shape)
    if any(op.numbers.get(name, ones) != ones for name in ("base_dilations", "window_dilations")):
        raise DeclinedError("it reduces a dilated window")
    strides = op.numbers.get("window_strides", ones)
    padding = op.numbers.get("padding", (0,) * len(shape))

    def term(at: Indices, number: Index) -> Scalars:
        corner = [i * stride for i, stride in zip(at, strides, strict=True)]
        padded = moves.added(indices.unravel(number, window), corner)
        where, is_inside = moves.within_a_window(team, padded, padding, inputs[0].shape)
        has_one = indices.all_of(team.code, [is_inside, inputs[0].size > 0])
        return _chosen(team, has_one, lambda: [x.at(where) for x in inputs], init)

    combine = partial(_combined_by, team, op.regions[0])
    return _reduced(team, shape, math.prod(window), term, combine, init)


def dot_general(team: Team, op: Op, shape: Shape, left: Array, right: Array) -> list[Array]:
    """It is exact in float32, where XLA may round the operands to fewer bits."""
    code, dtype = team.code, op.results[0].dtype
    batch, summed = (
        [op.numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs")]
        for kind in ("batching", "contracting")
    )
    rows = other_axes(len(left.shape), batch[0], summed[0])
    columns = other_axes(len(right.shape), batch[1], summed[1])
    sizes = tuple(left.shape[axis] for axis in summed[0])
    summing = np.result_type(*map(elements.widened, (dtype, left.dtype, right.dtype)))
    summing = dtype if dtype.kind in "iu" else summing

    def term(at: Indices, number: Index) -> Scalars:
        along, first_row = indices.unravel(number, sizes), len(batch[0])
        of_rows, of_columns = at[first_row:], at[first_row + len(rows) :]
        a = left.at(_merged((batch[0], at), (rows, of_rows), (summed[0], along)))
        b = right.at(_merged((batch[1], at), (columns, of_columns), (summed[1], along)))
        factors = (elements.convert(code, x, summing) for x in (a, b))
        return [elements.apply(code, "multiply", summing, *factors)]

    combine, zero = partial(_combined_as, team, "add"), literal(0, dtype)
    return _reduced(team, shape, math.prod(sizes), term, combine, [zero], starts_from_init=False)


def scatter(team: Team, op: Op, shape: Shape, *operands: Array) -> list[Array]:
    """Each element looks through the windows for those that cover it, so no two threads collide.

    A window that is partly out of bounds is dropped whole, as XLA drops it.
    """
    count, layout = len(op.results), op.window_layout()
    inputs, starts, updates = operands[:count], operands[count], operands[count + 1 :]
    if not updates[0].size:
        return list(inputs)
    window = moves.window_shape(layout, len(shape), updates[0].shape)
    spanned = layout.spanned(len(shape))
    row_axes = other_axes(len(updates[0].shape), layout.window_axes)
    # An element need only look through the rows of its own place in the batch.
    batch = [axis - (axis > layout.index_axis) for axis in layout.batch_of_indices]
    others = other_axes(len(row_axes), batch)
    sizes = tuple(updates[0].shape[row_axes[axis]] for axis in others)

    def element(at: Indices) -> Scalars:
        def after_a_row(old: Scalars, number: Index) -> Scalars:
            in_the_batch = [at[axis] for axis in layout.batch_of_operand]
            row = _merged((batch, in_the_batch), (others, indices.unravel(number, sizes)))
            corner, fits = moves.window_corner(team, layout, shape, window, starts, row)
            for axis in layout.batch_of_operand:
                corner[axis] = 0
            unbatched = [0 if a in layout.batch_of_operand else i for a, i in enumerate(at)]
            within, is_inside = moves.within_a_window(team, unbatched, corner, window)
            where = _merged((row_axes, row), (layout.window_axes, [within[a] for a in spanned]))

            def new() -> Scalars:
                return _combined_by(team, op.regions[0], old, [x.at(where) for x in updates])

            return _chosen(team, indices.all_of(team.code, [fits, is_inside]), new, old)

        start = _widened(team, [x.at(at) for x in inputs])
        return _narrowed(team, _folded(team, start, math.prod(sizes), after_a_row), inputs)

    dtypes = [x.dtype for x in inputs]
    is_one_window = updates[0].size == math.prod(window)
    if team.fits_in_registers(shape) or not is_one_window:
        return team.computed(shape, dtypes, element)
    corner, _ = moves.window_corner(team, layout, shape, window, starts, [0] * len(row_axes))
    windows = team.computed(window, dtypes, lambda at: element(moves.added(at, corner)))
    return [moves.updated(team, *pair, corner) for pair in zip(inputs, windows, strict=True)]


def _reduced(
    team: Team,
    shape: Shape,
    terms: int,
    term: Callable[[Indices, Index], Scalars],
    combine: Combine,
    init: Scalars,
    starts_from_init: bool = True,
) -> list[Array]:
    """If there are threads to spare, a group of them shares the terms of each element."""
    size, dtypes = math.prod(shape), [x.dtype for x in init]
    spare = WARP if size == 1 else team.threads // max(size, 1)
    most = min(spare, WARP, team.threads, terms) if terms > FEWEST_TERMS_TO_SHARE else 1
    group = 1 << max(most.bit_length() - 1, 0)
    member = team.thread % group
    first: Index
    end: Index
    if len(init) == 1:  # Neighbours take neighbouring terms, which memory serves at once.
        first, stride, end = member, group, terms
    else:  # Each takes a run of terms, so that an argmax still finds the first of several NaNs.
        first, stride, end = member * terms // group, 1, (member + 1) * terms // group

    def element(at: Indices) -> Scalars:
        if not terms:
            return init

        def with_one_more(total: Scalars, trip: Index) -> Scalars:
            number = first + (trip + 1) * stride

            def more() -> Scalars:
                return combine(total, term(at, indices.clamped(number, terms)))

            return _chosen(team, indices.is_within(end - 1 - number, terms), more, total)

        own = _widened(team, term(at, first))
        total = _folded(team, own, math.ceil(terms / group) - 1, with_one_more)
        total = _over_a_group(team, total, group, combine)
        return _narrowed(team, combine(init, total) if starts_from_init else total, init)

    if (
        group == 1 or size == 1
    ):  # Each warp computes a scalar for itself, and so waits for no other.
        return team.computed(shape, dtypes, element)
    place = team.thread // group
    is_own = indices.all_of(
        team.code, [indices.is_within(place, size), indices.is_within(member, 1)]
    )
    place = indices.clamped(place, size)
    buffers = [team.buffer(shape, dtype) for dtype in dtypes]
    for buffer, value in zip(buffers, element(indices.unravel(place, shape)), strict=True):
        team.store(buffer, [(place, is_own, value)])
    return [team.view(buffer, shape) for buffer in buffers]


def _over_a_group(team: Team, total: Scalars, group: int, combine: Combine) -> Scalars:
    """Neighbours in a warp exchange what they have, at twice the distance each time."""

    def from_lane(lane: str) -> Scalars:
        operands = indices.scalars(team.thread)
        return [
            team.code.let(
                x.dtype, f"from_lane({x}, {lane})", x, *operands, cost=_EXCHANGE, stays=True
            )
            for x in total
        ]

    for power in range(group.bit_length() - 1):
        total = combine(total, from_lane(f"{team.thread} ^ {1 << power}"))
    # Only the first has combined the terms in order. A scalar may decide a branch, so all take its.
    return from_lane(f"{team.thread} & {WARP - group}") if group > 1 else total


def _folded(
    team: Team, start: Scalars, trips: int, step: Callable[[Scalars, Index], Scalars]
) -> Scalars:
    if trips <= MOST_TERMS_WRITTEN_OUT:
        for trip in range(trips):
            start = step(start, trip)
        return start
    variables = [Variable(team.code, x.dtype) for x in start]

    def assign(values: Scalars) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.set(value)

    assign(start)
    with team.sweep(trips) as number:
        assign(step([variable.get() for variable in variables], number))
    return [variable.get() for variable in variables]


def _combined_by(team: Team, region: Region, first: Scalars, second: Scalars) -> Scalars:
    """In float32 for 16-bit floats, as XLA does it. A bfloat16 sum of ones would stop at 256."""
    values = dict(zip(region.arguments, _widened(team, [*first, *second]), strict=True))

    def read(op: Op | None = None) -> Scalars:
        wanted = op.operands if op else region.results
        constants = {v: literal(v.constant, v.dtype) for v in wanted if v.constant is not None}
        return _widened(team, [constants.get(var) or values[var] for var in wanted])

    for op in region.ops:
        (result,) = op.results
        if result.shape or op.name not in elements.NAMES - {"bitcast_convert", "reduce_precision"}:
            raise DeclinedError(f"it combines elements with a {op.name}")
        dtype = elements.widened(result.dtype)
        values[result] = elements.apply(team.code, op.name, dtype, *read(op), words=op.words)
    return read()


def _combined_as(team: Team, name: str, first: Scalars, second: Scalars) -> Scalars:
    return [elements.apply(team.code, name, first[0].dtype, first[0], second[0])]


def _chosen(team: Team, condition: Condition, new: Callable[[], Scalars], old: Scalars) -> Scalars:
    if isinstance(condition, bool):
        return new() if condition else old
    pairs = zip(new(), old, strict=True)
    return [elements.apply(team.code, "select", a.dtype, condition, a, b) for a, b in pairs]


def _widened(team: Team, values: Scalars) -> Scalars:
    return [elements.convert(team.code, x, elements.widened(x.dtype)) for x in values]


def _narrowed(team: Team, values: Scalars, like: Sequence[Scalar | Array]) -> Scalars:
    return [elements.convert(team.code, x, y.dtype) for x, y in zip(values, like, strict=True)]


def _merged(*parts: tuple[Sequence[int], Indices]) -> list[Index]:
    """Indices for all axes of an array, from some axes and their indices at a time."""
    found = {axis: i for axes, at in parts for axis, i in zip(axes, at, strict=False)}
    return [found[axis] for axis in range(len(found))]


RULES: dict[str, Callable[..., list[Array]]] = {
    rule.__name__: rule for rule in (reduce, any_instance, reduce_window, dot_general, scatter)
}
