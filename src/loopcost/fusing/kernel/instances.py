"""Finding the axes along which a step never mixes values, whether `vmap` or the user made them.

Each place along those axes is an instance, and gets a thread or a block of its own. Each operation
says which of its axes go together, as the rows of `h` and of `h @ w` do. An axis that some
operation leaves out, as that product does the columns of `h`, is mixed.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from loopcost.fusing.algebra.product import other_axes
from loopcost.fusing.kernel import elements
from loopcost.fusing.kernel.program import Loop, Op, Region, Shape, Var
from loopcost.fusing.kernel.reading import ANY_INSTANCE

Axis = tuple[Var, int]
Link = Sequence[Axis]
"""Axes along which an operation takes each place to the same place."""


class Instances(NamedTuple):
    shape: Shape
    """How many there are along each of their own axes. Two nested `vmap`s give two."""
    axes: Mapping[Axis, int]
    """For an axis of a value, which axis of the instances it is."""

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    def shape_in_one(self, var: Var) -> Shape:
        return tuple(1 if (var, axis) in self.axes else n for axis, n in enumerate(var.shape))


def instances_of(loop: Loop) -> Instances:
    """They lie along the unmixed axes of the largest carry, or else of the largest result."""
    sets = _Sets()
    mixed: list[Axis] = []
    for op in _ops(loop.step):
        links = list(_links(op))
        linked = {axis for link in links for axis in link}
        mixed += [axis for var in (*op.operands, *op.results) for axis in _axes(var)
                  if axis not in linked]  # fmt: skip
        sets.join(links)
    for old, new in zip(loop.carry, loop.step.results, strict=False):
        sets.join(_alike(old, new))
    unusable = set(map(sets.find, mixed))
    # Two axes of one value in one set, as in `a + a.T`, would leave an instance only the diagonal.
    for var in {var for var, _ in sets.members()}:
        found = list(map(sets.find, _axes(var)))
        unusable |= {root for root in found if found.count(root) > 1}
    # Each instance repeats the work that lacks its axis, so most of the work must have that axis.
    results = [var for op in _ops(loop.step) for var in op.results]
    work: Counter[Axis] = Counter()
    for var in results:
        work.update(dict.fromkeys(map(sets.find, _axes(var)), var.size))
    unusable |= {root for root in work if 2 * work[root] < sum(var.size for var in results)}
    largest = max(loop.carry or loop.step.results, key=lambda var: var.size)
    chosen = [a for a in _axes(largest) if sets.find(a) not in unusable and _size(a) > 1]
    numbers = {sets.find(axis): number for number, axis in enumerate(chosen)}
    axes = {a: numbers[sets.find(a)] for a in sets.members() if sets.find(a) in numbers}
    return Instances(tuple(map(_size, chosen)), axes)


class _Sets:
    """Disjoint sets of axes, each of which is known by one of its members."""

    def __init__(self) -> None:
        self._parent: dict[Axis, Axis] = {}

    def members(self) -> list[Axis]:
        return list(self._parent)

    def find(self, axis: Axis) -> Axis:
        while (parent := self._parent.setdefault(axis, axis)) != axis:
            self._parent[axis] = self._parent[parent]
            axis = parent
        return axis

    def join(self, links: Sequence[Link]) -> None:
        for first, *others in links:
            root = self.find(first)
            for other in others:
                self._parent[self.find(other)] = root


def _ops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions if op.name in ("while", "case") else ():
            yield from _ops(inner)


def _axes(var: Var) -> list[Axis]:
    return [(var, axis) for axis in range(len(var.shape))]


def _size(axis: Axis) -> int:
    return axis[0].shape[axis[1]]


def _alike(*values: Var, but: Sequence[int] = ()) -> list[Link]:
    """Links between the axes in the same place. A scalar among the values stands for a full one."""
    arrays = [var for var in values if var.shape]
    rank = len(arrays[0].shape) if arrays else 0
    return [[(var, axis) for var in arrays] for axis in other_axes(rank, but)]


def _links(op: Op) -> Iterator[Link]:
    """A link between axes of different sizes is none: a slice of half an axis mixes that axis."""
    return (link for link in _would_link(op) if len(set(map(_size, link))) == 1)


def _would_link(op: Op) -> Sequence[Link]:
    numbers, everything = op.numbers, (*op.operands, *op.results)
    match op.name:
        case name if name in elements.NAMES:
            return _alike(*everything)
        case "slice" | "dynamic_slice" | "dynamic_update_slice" | "iota":
            return _alike(*everything)
        case "reverse":
            return _alike(*everything, but=numbers["dimensions"])
        case "concatenate":
            return _alike(*everything, but=numbers["dimension"])
        case "pad":
            shifts = zip(numbers["edge_padding_low"], numbers["interior_padding"], strict=True)
            return _alike(*everything, but=[a for a, shift in enumerate(shifts) if any(shift)])
        case "reduce_window":
            windows = enumerate(numbers["window_dimensions"])
            padded = [a for a, low in enumerate(numbers.get("padding", ())) if low]
            strided = [a for a, step in enumerate(numbers.get("window_strides", ())) if step > 1]
            return _alike(*everything, but=[*(a for a, n in windows if n > 1), *padded, *strided])
        case "transpose":
            (x, out), order = everything, numbers["permutation"]
            return [[(x, old), (out, new)] for new, old in enumerate(order)]
        case "broadcast_in_dim":
            (x, out), places = everything, numbers["broadcast_dimensions"]
            kept = [[(x, old), (out, new)] for old, new in enumerate(places)]
            return [*kept, *([axis] for axis in _axes(out))]
        case "reshape":
            return _of_a_reshape(*everything)
        case "reduce":
            inputs = op.operands[: len(op.results)]
            kept_axes = other_axes(len(inputs[0].shape), numbers["dimensions"])
            return [
                [*((x, old) for x in inputs), *((out, new) for out in op.results)]
                for new, old in enumerate(kept_axes)
            ]
        case "dot_general":
            return _of_a_product(op)
        case "gather":
            return _of_windows(op, op.operands[:1], op.operands[1], op.results)
        case "scatter":
            count = len(op.results)
            operands, updates = (*op.operands[:count], *op.results), op.operands[count + 1 :]
            return _of_windows(op, operands, op.operands[count], updates)
        case "while":
            cond, body = op.regions
            carries = op.operands, cond.arguments, body.arguments, body.results, op.results
            return [link for same in zip(*carries, strict=True) for link in _alike(*same)]
        case "case":
            outcomes = op.results, *(branch.results for branch in op.regions)
            return [link for same in zip(*outcomes, strict=True) for link in _alike(*same)]
    return _alike(*op.operands) if op.name == ANY_INSTANCE else []


def _of_a_reshape(x: Var, out: Var) -> list[Link]:
    """An axis survives if as many elements come before it in both shapes."""
    return [
        [old, new]
        for old in _axes(x)
        for new in _axes(out)
        if math.prod(x.shape[: old[1]]) == math.prod(out.shape[: new[1]]) and _size(old) > 1
    ]


def _of_a_product(op: Op) -> list[Link]:
    """The result's axes are the batch, then the left operand's free axes, then the right one's."""
    (left, right), numbers = op.operands, op.numbers
    batches = numbers["lhs_batching_dimensions"], numbers["rhs_batching_dimensions"]
    rows = other_axes(len(left.shape), batches[0], numbers["lhs_contracting_dimensions"])
    columns = other_axes(len(right.shape), batches[1], numbers["rhs_contracting_dimensions"])
    sources = [[(left, a), (right, b)] for a, b in zip(*batches, strict=True)]
    sources += [[(left, axis)] for axis in rows] + [[(right, axis)] for axis in columns]
    return [[*source, axis] for source, axis in zip(sources, _axes(op.results[0]), strict=True)]


def _of_windows(
    op: Op, operands: Sequence[Var], indices: Var, windows: Sequence[Var]
) -> list[Link]:
    """For a gather, whose result is the windows, and for a scatter, whose updates are."""
    layout = op.window_layout()
    of_indices = other_axes(len(indices.shape), [layout.index_axis])
    rows = other_axes(len(windows[0].shape), layout.window_axes)
    batched = dict(zip(layout.batch_of_indices, layout.batch_of_operand, strict=True))
    links: list[Link] = []
    for axis, row in zip(of_indices, rows, strict=True):
        link = [(indices, axis), *((window, row) for window in windows)]
        if axis in batched:
            links.append([*link, *((operand, batched[axis]) for operand in operands)])
        elif op.name == "gather":  # Two rows of a scatter may write to the same place.
            links.append(link)
    for axis, within in zip(
        layout.spanned(len(operands[0].shape)), layout.window_axes, strict=True
    ):
        links.append([*((x, axis) for x in operands), *((x, within) for x in windows)])
    return links
