"""Straight-line programs of elementwise primitives, the bodies of most kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fakelowp.kernels import operations
from fakelowp.kernels.emitter import F32, F64, I8, I16, I32, I64, Emitter, Value, bit_size
from fakelowp.kernels.rounding import (
    binade,
    decode_half,
    encode_16_bits,
    half_away,
    round_finite,
    round_mantissa,
    round_to,
)
from fakelowp.profiles.formats import BF16, Format

# The types that kernels read. Integers become floats that hold them.
ELEMENTS = {"float32": F32, "float64": F64, "float16": I16, "bfloat16": I16, "uint8": I8, "int32": I32}
_WHOLE = 1.5 * 2**52  # a float64 of this size has no fraction
_HOLDS_BYTES = Format("e4m7", 4, 7)


class Instruction(NamedTuple):
    """`operands` are the positions of earlier instructions. The last one is the program's result."""

    primitive: str
    operands: tuple[int, ...] = ()
    setting: Any = None  # a Rounding, a constant's text, an input's position and format, ...


Program = tuple[Instruction, ...]


@cache
def name_of(dtype: np.dtype) -> str:
    """NumPy works a dtype's name out anew each time, at more than the cost of a small kernel."""
    return dtype.name


def item_size(dtype: str) -> int:
    return bit_size(ELEMENTS[dtype]) // 8


def as_float(stored: Value, dtype: str) -> Value:
    if dtype == "float16":
        return decode_half(stored)
    if dtype == "bfloat16":
        return (stored.cast("zext", I32) << 16).as_float().known(BF16)
    if dtype == "uint8":
        return stored.cast("uitofp", F32).known(_HOLDS_BYTES)
    return stored.cast("sitofp", F64) if dtype == "int32" else stored


def evaluate(emitter: Emitter, program: Program, inputs: Sequence[Value]) -> Value:
    return complete(emitter, program, dict(enumerate(inputs)), {})[len(program) - 1]


def complete(
    emitter: Emitter, program: Program, inputs: Mapping[int, Value], known: Mapping[int, Value]
) -> dict[int, Value]:
    """The value of every instruction that is `known`, or follows from those and these inputs."""
    values = dict(known)
    for place, (primitive, positions, setting) in enumerate(program):
        if place in values:
            continue
        if primitive == "input":
            position, format = setting
            if position in inputs:
                values[place] = inputs[position].known(format or inputs[position].format)
        elif all(position in values for position in positions):
            values[place] = _emit(emitter, primitive, [values[position] for position in positions], setting)
    return values


def _emit(emitter: Emitter, primitive: str, operands: list[Value], setting: Any) -> Value:
    if primitive == "constant":
        return emitter.constant(F32, float.fromhex(setting), emitter.width)
    if primitive in _ROUNDED:
        return _ROUNDED[primitive](*operands, rounding=setting)
    if primitive in _IN_FLOAT64:
        return _IN_FLOAT64[primitive](operands[0], setting)
    if primitive == "libm":
        return _libm(setting, operands)
    if primitive == "look_up":
        return _look_up(operands[0], operands[1], setting)
    return _EXACT[primitive](*_same_width(operands))


def _same_width(operands: list[Value]) -> list[Value]:
    if all(operand.element != F64 for operand in operands):
        return operands
    return [operand.widened() if operand.is_float else operand for operand in operands]


def _libm(name: str, operands: list[Value]) -> Value:
    """float32 libm differs between platforms, so these work in float64."""
    wide = [operand.widened() for operand in operands]
    emitter = wide[0].emitter
    lanes = range(wide[0].lanes)
    return emitter.vector([emitter.call(name, F64, [each.lane(lane).ir for each in wide]) for lane in lanes])


def _exp(x: Value) -> Value:
    """Rounds to the float32 that libm's result does. libm is called where this cannot be sure of that."""
    wide = x.at_least(-110).at_most(90).widened()
    shifted = wide.times_plus(1 / math.log(2), _WHOLE + 1023)  # its last bits are the result's exponent
    rest = (shifted - (_WHOLE + 1023)).times_plus(-math.log(2), wide)
    series = rest.like(1 / math.factorial(10))
    for power in range(9, -1, -1):
        series = series.times_plus(rest, 1 / math.factorial(power))
    nearly = series * (shifted.bits << 52).as_float()  # to within 2**12 of its last places
    near_tie = ((nearly.bits.cast("trunc", I32) - 2**28 + 2**14) & (2**29 - 1)) < 2**15
    doubtful = near_tie | ~((x > -87) | (x < -105))  # or subnormal, or NaN
    return x.emitter.branch(doubtful.any(), lambda: [_libm("exp", [x])], lambda: [nearly], rare=True)[0]


def _look_up(x: Value, table: Value, format: Format) -> Value:
    emitter, codes = x.emitter, encode_16_bits(x, format)
    return emitter.vector(
        [emitter.load(table + codes.lane(lane).cast("zext", I64) * 4, F32) for lane in range(x.lanes)]
    ).known(format)


def _maximum(a: Value, b: Value) -> Value:
    """NaN wins, and +0 is above -0."""
    either = a.equals(b).select((a.bits & b.bits).as_float(), a.at_least(b))
    return b.is_nan().select(b, either)


def _to_byte(x: Value) -> Value:
    return (x > 0).select(x, 0).at_most(255).cast("fptosi", I32).cast("trunc", I8)


_ROUNDED: dict[str, Callable[..., Value]] = {
    "round": round_to,
    "add": operations.add,
    "multiply": operations.multiply,
    "divide": operations.divide,
    "square_root": operations.square_root,
    "multiply_add": operations.multiply_add,
    "float64_multiply_add": operations.float64_multiply_add,
}

_IN_FLOAT64 = {"round_finite": round_finite, "round_mantissa": round_mantissa}

_EXACT: dict[str, Callable[..., Value]] = {
    "negate": lambda x: -x,
    "absolute": abs,
    "floor": lambda x: x.intrinsic("floor"),
    "ceiling": lambda x: x.intrinsic("ceil"),
    "half_even": lambda x: x.intrinsic("rint"),
    "half_away": half_away,
    "binade": binade,
    "exp": _exp,  # not exact, but as good as that once it is rounded to float32
    "unsigned_zero": lambda x: (x + 0.0).known(x.format),
    "maximum": _maximum,
    "minimum": lambda a, b: -_maximum(-a, -b),
    "less": lambda a, b: a < b,
    "less_or_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a.equals(b),
    "sign_bit": lambda x: x.bits < 0,
    "either": lambda a, b: a | b,
    "select": lambda mask, a, b: mask.select(a, b).known(a.format if a.format == b.format else None),
    "to_byte": _to_byte,  # saturates; NaN gives 0
}
