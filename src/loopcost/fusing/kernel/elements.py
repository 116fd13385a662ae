"""Operations on single elements, with XLA's meaning where C has another or has none.

Integers wrap around. Division by zero, a shift by the whole width and a cast of NaN each have one
answer. The maximum of NaN and a number is NaN.
"""

import operator
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from loopcost._jax import versions
from loopcost.fusing.kernel.indices import choose
from loopcost.fusing.kernel.program import DeclinedError
from loopcost.fusing.kernel.statements import (
    BOOL,
    C_TYPE,
    FREE,
    SIMPLE,
    Code,
    Cost,
    Scalar,
    literal,
)

FLOAT32 = np.dtype("float32")
_SEVERAL, _DIVISION, _FUNCTION = Cost(4, 15), Cost(8, 45), Cost(25, 100)

# In each form, a, b and c are the operands, and T is their type.
_OF_TRUTHS = {
    "add": "{a} | {b}", "or": "{a} | {b}", "maximum": "{a} | {b}", "multiply": "{a} & {b}",
    "and": "{a} & {b}", "minimum": "{a} & {b}", "xor": "{a} ^ {b}", "not": "!{a}",
}  # fmt: skip
# U is the unsigned type of the same width. W is unsigned and at least an int, so that it wraps.
_OF_INTEGERS = {
    "add": "({W}){a} + ({W}){b}",
    "subtract": "({W}){a} - ({W}){b}",
    "multiply": "({W}){a} * ({W}){b}",
    "negate": "0 - ({W}){a}",
    "abs": "{a} < 0 ? 0 - ({W}){a} : ({W}){a}",
    "sign": "({a} > 0) - ({a} < 0)",
    "divide": "{b} == 0 ? ({T})-1 : {overflows} ? {a} : {a} / {b}",
    "remainder": "{b} == 0 ? {a} : {overflows} ? 0 : {a} % {b}",
    "maximum": "{a} > {b} ? {a} : {b}",
    "minimum": "{a} < {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "shift_left": "({U}){b} < {bits} ? ({W}){a} << {b} : 0",
    "shift_right_logical": "({U}){b} < {bits} ? ({U}){a} >> {b} : 0",
    "shift_right_arithmetic": "({S}){a} >> (({U}){b} < {bits} ? {b} : {bits} - 1)",
    "popcnt": "__popcll(({U}){a})",
    "count_leading_zeros": "__clzll(({U}){a}) - (64 - {bits})",
}
# f ends the name of a function for float32.
_FUNCTIONS = {
    "exponential": "exp", "exponential_minus_one": "expm1", "exp2": "exp2", "log": "log",
    "log_plus_one": "log1p", "log2": "log2", "sine": "sine", "cosine": "cosine", "tan": "tan",
    "tanh": "tanh", "cbrt": "cbrt",
}  # fmt: skip
_OF_FLOATS = {
    "add": "{a} + {b}",
    "subtract": "{a} - {b}",
    "multiply": "{a} * {b}",
    "fma": "fma{f}({a}, {b}, {c})",
    "divide": "{a} / {b}",
    "remainder": "fmod{f}({a}, {b})",
    "negate": "-{a}",
    "abs": "fabs{f}({a})",
    "sign": "{a} > 0 ? 1 : {a} < 0 ? -1 : {a}",
    "maximum": "{a} != {a} || {b} != {b} ? {a} + {b} : fmax{f}({a}, {b})",
    "minimum": "{a} != {a} || {b} != {b} ? {a} + {b} : fmin{f}({a}, {b})",
    "floor": "floor{f}({a})",
    "ceil": "ceil{f}({a})",
    "round_nearest_afz": "round{f}({a})",
    "round_nearest_even": "rint{f}({a})",
    "is_finite": "{a} - {a} == 0",
    "sqrt": "sqrt{f}({a})",
    "rsqrt": "rsqrt{f}({a})",
    "logistic": "1 / (1 + exp{f}(-{a}))",
    "power": "pow{f}({a}, {b})",
    "atan2": "atan2{f}({a}, {b})",
    "complex": "{{{a}, {b}}}",
    "real": "{a}",
    "imag": "0",
    **{name: f"{function}{{f}}({{a}})" for name, function in _FUNCTIONS.items()},
}
_OF_COMPLEX_NUMBERS = {
    "add": "{{{a}.re + {b}.re, {a}.im + {b}.im}}",
    "subtract": "{{{a}.re - {b}.re, {a}.im - {b}.im}}",
    "multiply": "{{{a}.re * {b}.re - {a}.im * {b}.im, {a}.re * {b}.im + {a}.im * {b}.re}}",
    "divide": "quotient({a}, {b})",
    "negate": "{{-{a}.re, -{a}.im}}",
    "abs": "hypot{f}({a}.re, {a}.im)",
    "real": "{a}.re",
    "imag": "{a}.im",
}
if versions.NAN_PART_GIVES_NAN_SIZE:
    _OF_COMPLEX_NUMBERS["abs"] += " + ({a}.re == {a}.re && {a}.im == {a}.im ? 0 : {a}.re + {a}.im)"
_FORMS = {"b": _OF_TRUTHS, "i": _OF_INTEGERS, "u": _OF_INTEGERS, "f": _OF_FLOATS}
_FORMS["c"] = _OF_COMPLEX_NUMBERS
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_WHEN_KNOWN: dict[str, Callable[..., int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "maximum": max,
    "minimum": min, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le,
    "GT": operator.gt, "GE": operator.ge,
}  # fmt: skip
"""So the masks of a written-out factorisation, such as `row > column`, cost nothing in a run."""
_COSTS = {
    **dict.fromkeys(["maximum", "minimum", "sign", "round_nearest_afz"], _SEVERAL),
    **dict.fromkeys(["divide", "sqrt", "rsqrt", "exponential", "exp2"], _DIVISION),
    **dict.fromkeys({*_FUNCTIONS, "logistic"} - {"exponential", "exp2"}, _FUNCTION),
    **dict.fromkeys(["power", "atan2", "remainder"], Cost(60, 250)),
    **dict.fromkeys(["real", "imag", "complex"], FREE),
}
NAMES = frozenset({
    *_OF_INTEGERS, *_OF_FLOATS, "compare", "select", "clamp", "convert", "bitcast_convert",
    "reduce_precision",
})  # fmt: skip


def is_cheap(name: str) -> bool:
    return name not in _COSTS


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which arithmetic on this one is done."""
    return FLOAT32 if dtype in (jnp.float16, jnp.bfloat16) else dtype


def apply(
    code: Code, name: str, dtype: np.dtype, *operands: Scalar, words: Mapping[str, str] = {}
) -> Scalar:
    """One element of the result of StableHLO's operation `name`."""
    match name:
        case "select":
            return choose(code, operands[0], lambda: operands[1], lambda: operands[2])
        case "clamp":
            at_least = apply(code, "maximum", dtype, *operands[:2])
            return apply(code, "minimum", dtype, at_least, operands[2])
        case "convert":
            return convert(code, operands[0], dtype)
        case "bitcast_convert":
            return _bits_as(code, operands[0], dtype)
        case "compare":
            return _compare(code, words, *operands)
    operands = tuple(convert(code, x, widened(x.dtype)) for x in operands)
    return convert(code, _arithmetic(code, name, widened(dtype), *operands), dtype)


def _arithmetic(code: Code, name: str, dtype: np.dtype, *operands: Scalar) -> Scalar:
    given, known = operands[0].dtype, [x.known for x in operands]
    if name not in _FORMS[given.kind]:
        raise DeclinedError(f"it has no form for the {name} of {given}")
    if None not in known and name in _WHEN_KNOWN:
        return literal(_WHEN_KNOWN[name](*known), dtype)
    if known[0] is not None and name == "not":
        return literal(not known[0] if given == BOOL else ~known[0], dtype)
    terms = dict(zip("abc", map(str, operands), strict=False))
    terms["f"] = "f" if given in (jnp.float32, jnp.complex64) else ""
    if given.kind in "iu":
        terms |= _terms_for_integers(given, *operands)
    text = _FORMS[given.kind][name].format(**terms)
    return code.let(dtype, text, *operands, cost=_cost(name, given))


def _terms_for_integers(dtype: np.dtype, *operands: Scalar) -> dict[str, str]:
    width, least = dtype.itemsize, literal(np.iinfo(dtype).min, dtype)
    types = {"T": dtype.name, "U": f"u{width}", "S": f"i{width}", "W": f"u{max(width, 4)}"}
    overflows = f"{operands[0]} == {least} && {operands[-1]} == -1"
    terms = {"bits": str(8 * width), "overflows": overflows if dtype.kind == "i" else "false"}
    return terms | {letter: C_TYPE[np.dtype(kind)] for letter, kind in types.items()}


def _cost(name: str, dtype: np.dtype) -> Cost:
    instructions, latency, *_ = _COSTS.get(name, SIMPLE)
    if dtype.kind in "biu":
        return _FUNCTION if name in ("divide", "remainder") else SIMPLE
    if dtype.kind == "c":
        instructions, latency = (_FUNCTION if name == "abs" else (4 * instructions, 2 * latency))[
            :2
        ]
    if dtype not in (jnp.float64, jnp.complex128):
        return Cost(instructions, latency)
    instructions *= 1 if is_cheap(name) else 2
    return Cost(instructions, 2 * latency, doubles=instructions)


def _compare(code: Code, words: Mapping[str, str], a: Scalar, b: Scalar) -> Scalar:
    direction = words["comparison_direction"]
    if a.known is not None and b.known is not None:
        return literal(_WHEN_KNOWN[direction](a.known, b.known), BOOL)
    if a.dtype.kind == "c":
        if direction not in ("EQ", "NE"):
            raise DeclinedError("it orders complex numbers")
        text = f"({a}.re == {b}.re && {a}.im == {b}.im) {_COMPARISONS[direction]} true"
        return code.let(BOOL, text, a, b)
    if words.get("compare_type") == "TOTALORDER":
        a, b = _rank_among_floats(code, a), _rank_among_floats(code, b)
    a, b = (convert(code, x, widened(x.dtype)) for x in (a, b))
    return code.let(
        BOOL, f"{a} {_COMPARISONS[direction]} {b}", a, b, cost=_cost("compare", a.dtype)
    )


def _rank_among_floats(code: Code, x: Scalar) -> Scalar:
    """An integer that rises from -NaN over -inf, -0, 0 and inf to NaN."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits, most = _bits_as(code, x, signed), literal(np.iinfo(signed).max, signed)
    return code.let(signed, f"{bits} < 0 ? {bits} ^ {most} : {bits}", bits, cost=_SEVERAL)


def _bits_as(code: Code, x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype.itemsize != dtype.itemsize:
        raise DeclinedError(f"it views {x.dtype} as {dtype}, which has another width")
    return code.let(dtype, f"bits_as<{C_TYPE[dtype]}>({x})", x, cost=FREE)


def convert(code: Code, x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if widened(x.dtype) != x.dtype:
        return convert(code, code.let(FLOAT32, f"from_{x.dtype}({x})", x), dtype)
    if widened(dtype) != dtype:
        x = convert(code, x, FLOAT32)
        return code.let(dtype, f"to_{dtype}({x})", x, cost=_SEVERAL)
    if x.known is not None:
        return literal(x.known, dtype)
    if "c" in (x.dtype.kind, dtype.kind):
        return _convert_a_complex_number(code, x, dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # A float too large for the integer gives the nearest one. Both bounds are exact as floats.
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = literal(least, x.dtype), literal(float(most + 1), x.dtype)
        text = f"{x} != {x} ? 0 : {x} <= {low} ? {literal(least, dtype)} : "
        text += f"{x} >= {high} ? {literal(most, dtype)} : ({C_TYPE[dtype]}){x}"
        return code.let(dtype, text, x, cost=_SEVERAL)
    has_a_double = jnp.float64 in (x.dtype, dtype)
    return code.let(dtype, f"({C_TYPE[dtype]}){x}", x, cost=Cost(1, 10, doubles=has_a_double))


def _convert_a_complex_number(code: Code, x: Scalar, dtype: np.dtype) -> Scalar:
    part = np.zeros((), x.dtype).real.dtype
    if x.dtype.kind == "c":
        real, imaginary = (_arithmetic(code, name, part, x) for name in ("real", "imag"))
    else:
        real, imaginary = x, literal(0, part)
    if dtype.kind != "c":
        return convert(code, real, dtype)
    wanted = np.zeros((), dtype).real.dtype
    return _arithmetic(
        code, "complex", dtype, *(convert(code, v, wanted) for v in (real, imaginary))
    )
