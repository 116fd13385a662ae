"""Count the instructions that one thread executes, by following the machine code's control flow.

A listing's length says little, because the compiler unrolls loops by itself. So the listing is run
here, with just enough integer arithmetic to know its loop counters. Everything else is unknown.
"""

import operator
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

KINDS = {
    "conversion": r"I2F|F2I|F2F|HADD2\.F32",
    "half": r"HADD2|HMUL2|HFMA2",
    "float": r"FADD|FMUL|FFMA",
    "matrix": r"HMMA|HGMMA",
    "special": r"MUFU",
    "spill": r"LDL|STL",
    "memory": r"U?LD|ST|UTMA|SHFL",
    "branch": r"BRA|CALL|RET|EXIT",
    "other": r"",
}
_LINE = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(!?U?P\w)\s+)?([\w.]+)\s*(.*?)\s*;")
_COMPARISONS = {"EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le}
_COMPARISONS |= {"GT": operator.gt, "GE": operator.ge}
_WORD = 1 << 32
_LIMIT = 20_000_000


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: list[str]

    @property
    def kind(self) -> str:
        # The assembler sets a register to a constant by way of the half-precision unit.
        if self.opcode.startswith("HFMA2") and self.operands[1:3] == ["-RZ", "RZ"]:
            return "other"
        return next(kind for kind, pattern in KINDS.items() if re.match(pattern, self.opcode))

    def __str__(self) -> str:
        guard = "" if self.guard == "PT" else f"@{self.guard} "
        return f"{guard}{self.opcode} {', '.join(self.operands)}".strip()


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions of an `nvdisasm` listing, and the place of each label."""
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if match := _LINE.match(line):
            guard, opcode, operands = match.groups()
            names = re.sub(r"\.reuse|[`()]", "", operands).split(",")
            code.append(Instruction(guard or "PT", opcode, [name.strip() for name in names]))
        elif line.endswith(":"):
            labels[line[:-1].strip()] = len(code)
    return code, labels


class _Registers:
    """The registers and predicates whose values are known."""

    def __init__(self, program_id: Sequence[int]) -> None:
        self.known = {f"SR_CTAID.{axis}": i for axis, i in zip("XYZ", program_id, strict=False)}

    def read(self, operand: str) -> int | None:
        if operand[:1] in ("-", "!"):
            value = self.read(operand[1:])
            return None if value is None else (-value % _WORD if operand[0] == "-" else 1 - value)
        if re.fullmatch(r"0x[0-9a-f]+|0", operand):
            return int(operand, 16)
        return {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}.get(
            operand, self.known.get(operand)
        )

    def execute(self, instruction: Instruction, certain: bool) -> None:
        name, *modifiers = instruction.opcode.removeprefix("U").split(".")
        target, *rest = instruction.operands
        # Predicates that directly follow the destination are results too, such as a carry.
        extra = rest[:1] if rest and re.fullmatch(r"U?P\w", rest[0]) else []
        sources = [self.read(operand) for operand in rest if not re.fullmatch(r"!?U?P\w", operand)]
        value = None
        if name == "PLOP3":
            value = _lookup(*(self.read(operand) for operand in rest[1:5]))
        elif name == "HFMA2" and rest[:2] == ["-RZ", "RZ"]:
            value = _halves(*rest[2:])
        elif name == "LOP3" and re.fullmatch(r"U?P\w", target):
            # The predicate comes first, and says whether the result is other than zero.
            extra, bits = rest[:1], _bitwise(*sources[1:5])
            value = None if bits is None else int(bits != 0)
        elif name == "SHF" and modifiers[::2] == ["R", "HI"] and None not in sources:
            word, shift = sources[2] or 0, sources[1] or 0
            value = (_signed(word) if "S32" in modifiers else word) >> shift
        elif None not in sources and not {"X", "EX", "HI"} & set(modifiers):
            value = _integer(name, modifiers, sources, self.read(rest[-1]) if rest else None)
        targets = [target, *extra]
        wide = name == "CS2R" or {"64", "128", "WIDE"} & set(modifiers)
        if wide and (register := re.fullmatch(r"(U?R)(\d+)", target)):
            following = range(1, 4 if "128" in modifiers else 2)
            targets += [f"{register[1]}{int(register[2]) + i}" for i in following]
        for written in targets:
            self.known.pop(written, None)
        if certain and name == "LOP3" and extra and (bits := _bitwise(*sources[1:5])) is not None:
            self.known[extra[0]] = bits
        if certain and value is not None:
            self.known |= dict.fromkeys(targets if name == "CS2R" else [target], value % _WORD)


def _halves(high: str, low: str) -> int | None:
    """The 32-bit word whose halves, read as float16, are these numbers.

    A NaN's bits are not printed.
    """
    if "NAN" in high + low:
        return None
    return int.from_bytes(struct.pack(">2e", float(high), float(low)))


def _lookup(*inputs: int | None) -> int | None:
    """A function of three predicates, given as a truth table."""
    a, b, c, table = inputs
    if a is None or b is None or c is None or table is None:
        return None
    return table >> (4 * a + 2 * b + c) & 1


def _bitwise(*inputs: int | None) -> int | None:
    """A function of three words, bit by bit, given as a truth table."""
    a, b, c, table = inputs
    if a is None or b is None or c is None or table is None:
        return None
    rows = ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) for i in range(32))
    return sum((table >> row & 1) << i for i, row in enumerate(rows))


def _signed(word: int) -> int:
    return (word + _WORD // 2) % _WORD - _WORD // 2


def _integer(name: str, modifiers: list[str], sources: list, predicate: int | None) -> int | None:
    if name in ("MOV", "CS2R", "R2UR", "S2R", "S2UR"):
        return sources[0]
    if name == "LOP3":
        return _bitwise(*sources[:4])
    if name == "LEA":
        return (sources[0] << sources[2]) + sources[1]
    if name == "SHF" and modifiers[0] == "L":
        return sources[0] << sources[1]
    if name == "SEL" and predicate is not None:
        return sources[0] if predicate else sources[1]
    if name in ("IMNMX", "VIMNMX") and predicate is not None:
        choose = min if predicate else max
        return choose(sources, key=int if "U32" in modifiers else _signed)
    if name in ("IADD3", "IADD", "VIADD"):
        return sum(sources)
    if name == "IMAD":
        return sources[0] * sources[1] + sources[2]
    if name == "ISETP" and modifiers[-1] in ("AND", "OR") and predicate is not None:
        compare: Callable[[int, int], bool] = _COMPARISONS[modifiers[0]]
        shift = 0 if "U32" in modifiers else _WORD // 2
        holds = compare(*((x + shift) % _WORD for x in sources))
        return int(holds and predicate) if modifiers[-1] == "AND" else int(holds or predicate)
    return None


def executions(listing: str, program_id: Sequence[int] = ()) -> list[tuple[Instruction, int]]:
    """Each instruction, and how often it is issued. A branch on unknown data is skipped.

    `program_id` is the thread block's index in the grid, for loops whose bounds depend on that.
    Raises ValueError for a loop whose number of trips cannot be worked out.
    """
    code, labels = parse(listing)
    registers, counts, place = _Registers(program_id), [0] * len(code), 0
    for _ in range(_LIMIT):
        instruction = code[place]
        counts[place] += 1
        enabled = registers.read(instruction.guard)
        name = instruction.opcode.partition(".")[0]
        place += 1
        if name == "EXIT" and enabled:
            return list(zip(code, counts, strict=True))
        if name in ("BRA", "CALL") and instruction.operands[-1].startswith(".L"):
            *conditions, label = instruction.operands
            if conditions and enabled:
                enabled = registers.read(conditions[0])
            # With a `program_id` no branch may be guessed, since it may guard a loop of no trips.
            if enabled is None and (labels[label] < place or program_id):
                raise ValueError(f"the trips of the loop at {label} depend on data")
            place = labels[label] if enabled else place
        elif enabled != 0 and name not in ("ST", "STG", "STS", "STL"):
            registers.execute(instruction, certain=enabled == 1)
    raise ValueError(f"the kernel did not end within {_LIMIT:,} instructions")


def count(listing: str, program_id: Sequence[int] = ()) -> dict[str, int]:
    """The instructions issued by kind, and their `total`."""
    totals = Counter(dict.fromkeys(KINDS, 0))
    for instruction, times in executions(listing, program_id):
        totals[instruction.kind] += times
    return {**totals, "total": totals.total()}


def busiest_lines(listing: str, lines: int = 12) -> list[str]:
    """A short excerpt: the start of the busiest loop, or the middle of straight-line arithmetic."""
    issued = executions(listing)
    most = max(times for _, times in issued)
    float_lines = [
        i for i, (instruction, _) in enumerate(issued) if instruction.kind in ("half", "float")
    ]
    if most > 1 or not float_lines:
        start = next(i for i, (_, times) in enumerate(issued) if times == most)
    else:
        start = float_lines[len(float_lines) // 2]
    return [str(instruction) for instruction, _ in issued[start : start + lines]]
