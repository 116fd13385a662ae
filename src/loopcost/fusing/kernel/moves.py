"""Operations that move elements: slices, pads, gathers and the like.

Those that only renumber elements compute nothing, and their readers look through them. The sizes
come from the arrays and never from an attribute, since an instance has only its own part of each.
"""

from collections.abc import Callable, Sequence
from functools import partial

from loopcost.fusing.algebra.product import other_axes
from loopcost.fusing.kernel import indices
from loopcost.fusing.kernel.indices import Condition, Index, Indices
from loopcost.fusing.kernel.program import Op, Shape, WindowLayout
from loopcost.fusing.kernel.statements import Scalar
from loopcost.fusing.kernel.team import Array, Team, Update


def renumbered(team: Team, op: Op, shape: Shape, x: Array) -> Array:
    numbers = op.numbers

    def source(at: Indices) -> Indices:
        match op.name:
            case "broadcast_in_dim":
                pairs = zip(numbers["broadcast_dimensions"], x.shape, strict=True)
                return [at[axis] if size > 1 else 0 for axis, size in pairs]
            case "transpose":
                return [at[numbers["permutation"].index(axis)] for axis in range(len(at))]
            case "reverse":
                turned = numbers["dimensions"]
                return [shape[a] - 1 - i if a in turned else i for a, i in enumerate(at)]
            case "slice":
                triples = zip(at, numbers["strides"], numbers["start_indices"], strict=True)
                return [i * stride + start for i, stride, start in triples]
        return indices.unravel(indices.ravel(at, shape), x.shape)

    return Array(shape, x.dtype, lambda at: x.at(source(at)), x.steps)


def concatenate(team: Team, op: Op, shape: Shape, *parts: Array) -> Array:
    (axis,) = op.numbers["dimension"]
    whole, start = parts[0], parts[0].shape[axis]
    read: Callable[[Indices], Scalar] = partial(_nearest, whole)
    for part in parts[1:]:
        corner = [start if other == axis else 0 for other in range(len(shape))]
        if part.size:
            read = (
                partial(_overlaid, team, read, part, corner) if start else partial(_nearest, part)
            )
        start += part.shape[axis]
    return team.kept(Array(shape, whole.dtype, read))


def pad(team: Team, op: Op, shape: Shape, x: Array, filler: Array) -> Array:
    strides = [gap + 1 for gap in op.numbers["interior_padding"]]

    def element(at: Indices) -> Scalar:
        inside: list[Condition] = [x.size > 0]
        source = []
        for i, low, stride, size in zip(
            at, op.numbers["edge_padding_low"], strides, x.shape, strict=True
        ):
            extent = max((size - 1) * stride + 1, 1)
            near = indices.clamped(i - low, extent)
            inside += [indices.is_within(i - low, extent), indices.is_within(near % stride, 1)]
            source.append(near // stride)
        is_inside = indices.all_of(team.code, inside)
        return indices.choose(team.code, is_inside, lambda: x.at(source), filler.scalar)

    return team.kept(Array(shape, x.dtype, element))


def dynamic_slice(team: Team, op: Op, shape: Shape, x: Array, *starts: Array) -> Array:
    corner = _corner(team, x.shape, shape, [start.scalar() for start in starts])
    return team.kept(Array(shape, x.dtype, lambda at: x.at(added(at, corner))))


def dynamic_update_slice(
    team: Team, op: Op, shape: Shape, x: Array, window: Array, *starts: Array
) -> Array:
    return updated(
        team, x, window, _corner(team, shape, window.shape, [s.scalar() for s in starts])
    )


def updated(team: Team, x: Array, window: Array, corner: Indices) -> Array:
    """A large array is not copied, so that a loop which carries it can write the window alone."""
    if not window.size:
        return x
    if team.fits_in_registers(x.shape):
        return team.kept(Array(x.shape, x.dtype, partial(_overlaid, team, x.at, window, corner)))
    window = team.kept(window)
    read = partial(_overlaid, team, x.at, window, corner)
    return Array(x.shape, x.dtype, read, update=Update(x, window, corner))


def gather(team: Team, op: Op, shape: Shape, x: Array, starts: Array) -> Array:
    layout = op.window_layout()
    spanned = layout.spanned(len(x.shape))
    window = window_shape(layout, len(x.shape), shape)

    def element(at: Indices) -> Scalar:
        row = [at[axis] for axis in other_axes(len(shape), layout.window_axes)]
        corner, _ = window_corner(team, layout, x.shape, window, starts, row)
        within = {axis: at[own] for axis, own in zip(spanned, layout.window_axes, strict=True)}
        return x.at([start + within.get(axis, 0) for axis, start in enumerate(corner)])

    return team.kept(Array(shape, x.dtype, element))


def window_shape(layout: WindowLayout, rank: int, windows: Shape) -> Shape:
    """The size of one window along each axis of the operand."""
    sizes = dict(zip(layout.spanned(rank), layout.window_axes, strict=True))
    return tuple(windows[sizes[axis]] if axis in sizes else 1 for axis in range(rank))


def window_corner(
    team: Team, layout: WindowLayout, whole: Shape, window: Shape, starts: Array, row: Indices
) -> tuple[list[Index], Condition]:
    """Where the window of one row starts, moved into bounds, and whether it lay there already."""
    corner: list[Index] = [0] * len(whole)
    has_an_index_axis = layout.index_axis < len(starts.shape)
    fits = []
    for part, axis in enumerate(layout.indexed):
        where = [*row[: layout.index_axis], *[part] * has_an_index_axis, *row[layout.index_axis :]]
        start, choices = starts.at(where), whole[axis] - window[axis] + 1
        corner[axis] = indices.from_data(team.code, start, choices)
        fits.append(indices.data_is_within(team.code, start, choices))
    for axis, of_indices in zip(layout.batch_of_operand, layout.batch_of_indices, strict=True):
        corner[axis] = row[of_indices - (of_indices > layout.index_axis)]
    return corner, indices.all_of(team.code, fits)


def added(at: Indices, corner: Indices) -> list[Index]:
    return [start + i for i, start in zip(at, corner, strict=True)]


def within_a_window(
    team: Team, at: Indices, corner: Indices, window: Shape
) -> tuple[list[Index], Condition]:
    """The nearest element of a window, and whether `at` lies in it."""
    offsets = [i - start for i, start in zip(at, corner, strict=True)]
    is_inside = indices.all_of(team.code, list(map(indices.is_within, offsets, window)))
    return list(map(indices.clamped, offsets, window)), is_inside


def _corner(team: Team, whole: Shape, window: Shape, starts: Sequence[Scalar]) -> list[Index]:
    triples = zip(starts, whole, window, strict=True)
    return [indices.from_data(team.code, start, n - size + 1) for start, n, size in triples]


def _nearest(x: Array, at: Indices) -> Scalar:
    return x.at(list(map(indices.clamped, at, x.shape)))


def _overlaid(
    team: Team, under: Callable[[Indices], Scalar], window: Array, corner: Indices, at: Indices
) -> Scalar:
    nearest, is_inside = within_a_window(team, at, corner, window.shape)
    return indices.choose(team.code, is_inside, lambda: window.at(nearest), lambda: under(at))


RULES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["broadcast_in_dim", "transpose", "reverse", "slice", "reshape"], renumbered),
    **{
        rule.__name__: rule
        for rule in (concatenate, pad, dynamic_slice, dynamic_update_slice, gather)
    },
}
