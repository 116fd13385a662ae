"""Writing a loop's statements, one operation after another."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import jax.numpy as jnp

from loopcost.fusing.kernel import elements, indices, moves, reductions
from loopcost.fusing.kernel.cells import Cells
from loopcost.fusing.kernel.indices import Index, Indices, Unknown
from loopcost.fusing.kernel.instances import Instances
from loopcost.fusing.kernel.operands import Operands, Parameter
from loopcost.fusing.kernel.program import DeclinedError, Loop, Op, Region, Var, counted_trips
from loopcost.fusing.kernel.statements import INDEX, Block, Code, Cost, Scalar, Statement, literal
from loopcost.fusing.kernel.team import Array, Team

STEPS_AHEAD = 8
"""How long before its step a row is asked for, so that it has reached the cache by then."""
MOST_ELEMENTS_READ_AHEAD = 32
"""So many elements of the next step's rows wait in a thread's registers."""
MOST_STEPS_TO_RECOMPUTE = 6
"""A mask such as `row > column` is computed again by each reader, which saves a barrier."""
MOST_TRIPS_WRITTEN_OUT, MOST_OPERATIONS_WRITTEN_OUT = 8, 1500
"""A lone thread unrolls a loop over columns, since only then are its indices known."""
_JUMP = Cost(2, 15)


class Emitter:
    def __init__(self, loop: Loop, instances: Instances, threads: int) -> None:
        self.loop, self.instances, self.code = loop, instances, Code()
        self.team = Team(self.code, threads)
        self.operands = Operands(self.team, instances)
        step = loop.step
        self.inputs = [Parameter(f"in{n}", v.dtype, False) for n, v in enumerate(step.arguments)]
        self.outputs = [Parameter(f"out{n}", v.dtype, True) for n, v in enumerate(step.results)]
        self._values: dict[Var, Array] = {}

    def scan(self) -> None:
        loop, read = self.loop, self.operands.read
        inputs = list(zip(self.inputs, loop.step.arguments, strict=True))
        outputs = list(zip(self.outputs, loop.step.results, strict=True))
        first_x = loop.consts + loop.carries
        consts = [read(*operand) for operand in inputs[: loop.consts]]
        carry = Cells.holding(self.team, [read(*each) for each in inputs[loop.consts : first_x]])
        xs = inputs[first_x:]
        early = self._read_a_step_early(xs)
        rows = Cells.holding(self.team, [read(*x, self._row(0)) for x in early])

        name = self.code.name("step")
        header = f"for (int {name} = 0; {name} < {loop.length}; {name}++)"
        with self._loop(header, loop.length):
            step = Unknown(Scalar(name, INDEX, self.code.depth), self.code, 0, loop.length - 1)
            now = dict(zip(early, rows.get(), strict=True))
            following = [self.team.kept(read(*x, self._row(step + 1))) for x in early]
            for x in xs:
                if self.team.fits_in_registers(self.instances.shape_in_one(x[1])):
                    self.operands.prefetch(*x, self._row(step + STEPS_AHEAD))
            x_now = [now.get(x) or read(*x, self._row(step)) for x in xs]
            results = self._run(loop.step, [*consts, *carry.get(), *x_now])
            for output, y in list(zip(outputs, results, strict=True))[loop.carries :]:
                self.operands.write(*output, y, self._row(step))
            carry.advance(results[: loop.carries])
            rows.advance(following)
        for output, final in zip(outputs, carry.get(), strict=False):
            self.operands.write(*output, final)

    def _row(self, step: Index) -> Index:
        step = indices.clamped(step, self.loop.length)
        return self.loop.length - 1 - step if self.loop.reverse else step

    def _read_a_step_early(self, xs: list[tuple[Parameter, Var]]) -> list[tuple[Parameter, Var]]:
        """The stacks whose loads are taken off the path from one carry to the next."""
        chosen, room = [], MOST_ELEMENTS_READ_AHEAD
        for parameter, var in xs:
            shape = self.instances.shape_in_one(var)
            own = math.ceil(math.prod(shape) / self.team.threads)
            if own <= room and self.team.fits_in_registers(shape):
                chosen.append((parameter, var))
                room -= own
        return chosen

    def _loop(
        self, header: str, trips: int | None, *operands: Scalar
    ) -> AbstractContextManager[None]:
        block = Block("loop", header, operands, trips, [Statement("", cost=_JUMP)])
        return self.code.inside(block)

    def _run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        self._values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            try:
                results = self._results(op, list(map(self._value, op.operands)))
            except DeclinedError as declined:
                raise DeclinedError(declined.reason, declined.line or op.line()) from None
            self._values.update(zip(op.results, results, strict=True))
        return list(map(self._value, region.results))

    def _value(self, var: Var) -> Array:
        if (constant := var.constant) is None:
            return self._values[var]
        shape = self.instances.shape_in_one(var)
        if not constant.shape:
            everywhere = literal(constant, var.dtype)
            return Array(shape, var.dtype, lambda _: everywhere, steps=0)

        def at(where: Indices) -> Scalar:
            whole = self.operands.whole_indices(var, where)
            known = tuple(index for index in whole if isinstance(index, int))
            if len(known) == len(whole):
                return literal(constant[known], var.dtype)
            return self.operands.read(self.operands.table(constant), var).at(where)

        return Array(shape, var.dtype, at, steps=1)

    def _results(self, op: Op, operands: list[Array]) -> list[Array]:
        if op.name == "while":
            return self._while(op, operands)
        if op.name == "case":
            return self._case(op, operands[0].scalar())
        if op.name == "iota":
            return [self._iota(op)]
        if op.name in elements.NAMES:
            return [self._on_elements(op, operands)]
        if op.name not in moves.RULES | reductions.RULES:
            raise DeclinedError(f"it has no form for a {op.name}")
        shape = self.instances.shape_in_one(op.results[0])
        if op.name in moves.RULES:
            return [moves.RULES[op.name](self.team, op, shape, *operands)]
        return reductions.RULES[op.name](self.team, op, shape, *operands)

    def _iota(self, op: Op) -> Array:
        (result,), (axis,) = op.results, op.numbers["iota_dimension"]

        def at(where: Indices) -> Scalar:
            (index,) = indices.scalars(self.operands.whole_indices(result, where)[axis])
            return elements.convert(self.code, index, result.dtype)

        return Array(self.instances.shape_in_one(result), result.dtype, at, steps=0)

    def _on_elements(self, op: Op, operands: list[Array]) -> Array:
        (result,) = op.results
        if op.name == "reduce_precision":
            # `jax.checkpoint` puts one that rounds nothing on each value that it saves.
            (exponent,), (mantissa,) = op.numbers["exponent_bits"], op.numbers["mantissa_bits"]
            if exponent < jnp.finfo(result.dtype).nexp or mantissa < jnp.finfo(result.dtype).nmant:
                raise DeclinedError("it rounds with reduce_precision")
            return operands[0]

        def at(where: Indices) -> Scalar:
            values = [x.at(where if x.shape else ()) for x in operands]
            return elements.apply(self.code, op.name, result.dtype, *values, words=op.words)

        steps = 1 + sum(x.steps for x in operands)
        array = Array(self.instances.shape_in_one(result), result.dtype, at, steps)
        is_recomputed = array.size > 1 and elements.is_cheap(op.name)
        return (
            array if is_recomputed and steps <= MOST_STEPS_TO_RECOMPUTE else self.team.kept(array)
        )

    def _while(self, op: Op, carry: list[Array]) -> list[Array]:
        (cond, body), trips = op.regions, counted_trips(op)
        if trips is not None and self._unrolls(op, trips, carry):
            for _ in range(trips):
                carry = self._run(body, carry)
            return carry
        cells = Cells.holding(self.team, carry)
        with self._loop("#pragma unroll 1\nwhile (true)", trips):
            carry = cells.get()
            goes_on = self._run(cond, carry)[0].scalar()
            self.code.add(Statement(f"if (!{goes_on}) break;", [goes_on], _JUMP))
            cells.advance(self._run(body, carry))
        return cells.get()

    def _unrolls(self, loop: Op, trips: int, carry: list[Array]) -> bool:
        operations = trips * sum(1 for _ in loop.regions[1].all_ops())
        is_short = trips <= MOST_TRIPS_WRITTEN_OUT and operations <= MOST_OPERATIONS_WRITTEN_OUT
        is_small = all(self.team.fits_in_registers(array.shape) for array in carry)
        return self.team.threads == 1 and is_short and is_small

    def _case(self, op: Op, index: Scalar) -> list[Array]:
        """An index that is out of range takes the last branch."""
        last = len(op.regions) - 1
        cells = Cells(self.team, [(self.instances.shape_in_one(v), v.dtype) for v in op.results])
        for number, branch in enumerate(op.regions):
            test = f"{index} == {number}" if number < last else f"(unsigned){index} >= {last}"
            block = Block("branch", f"if ({test})", [index], body=[Statement("", cost=_JUMP)])
            with self.code.inside(block):
                cells.fill(self._run(branch, []))
        return cells.get()
