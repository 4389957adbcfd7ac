"""Bodies of ONNX's quantised operators. Scales and codes are never narrow, and sums of codes are exact."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import Builder
from fakelowp.graph.nodes import Node
from fakelowp.graph.shapes import axis_of
from fakelowp.operators.bodies import code_of, composite, reshaped
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role, Trait

WIDE, EXACT = "fp32", "fp32,format=fp64,accumulator=fp64"
CODES, INDEX = Role.TABLE, Role.INDEX
TO_CODES, FROM_CODES = Trait.COMPUTES | Trait.QUANTISES, Trait.COMPUTES | Trait.DEQUANTISES
_FLOAT, _DOUBLE = 1, 11  # ONNX's codes


def along(b: Builder, parameter: str, later_axes: int = 0) -> str:
    """A scale or a zero point that broadcasts: a vector runs along the axis that has this many after it."""
    if parameter and prod(shape := b.shape(parameter)) == 1:
        return reshaped(b, parameter, ())
    return reshaped(b, parameter, shape + (1,) * later_axes) if parameter and len(shape) == 1 else parameter


def _spread(b: Builder, parameter: str, x: str, axis: int, block_size: int) -> str:
    """Gives each element of `x` the parameter of its tensor, its slice or its block."""
    if not parameter or prod(b.shape(parameter)) == 1:
        return along(b, parameter)
    shape, axis = b.shape(x), axis_of(axis, b.rank(x))
    size = shape[axis]
    wanted = (*shape[:axis], -(-size // block_size), *shape[axis + 1 :]) if block_size > 0 else (size,)
    if b.shape(parameter) != wanted:
        raise Error(f"a scale or zero point must have shape {list(wanted)}, not {list(b.shape(parameter))}")
    if block_size > 0:
        return b("Gather", parameter, np.arange(size) // block_size, axis=axis)
    return along(b, parameter, len(shape) - 1 - axis)


@dataclass(frozen=True, eq=False)
class Unquantised(Node):
    """A node that gives its codes as floats, neither rounded nor saturated: the truth that `scan` needs.

    Quantisers drop a Relu or a Relu6 whose work the range does. If it `activates`, that work is kept.
    """

    activates: bool = False


def _unrounded(b: Builder, scaled: str, zero: str, dtype: np.dtype, scale: str, activates: bool) -> str:
    zero = b("Cast", zero, to=_FLOAT) if zero else b.number(0)
    if activates and not format_of(dtype):
        limits = ml_dtypes.iinfo(dtype)
        is_relu, steps = b("Equal", zero, int(limits.min)), int(limits.max - limits.min)
        scaled = b("Max", scaled, b("Where", is_relu, 0, -np.inf))
        if scale:
            is_six = b("Less", b("Abs", b("Sub", b("Mul", scale, steps), 6)), 0.01)
            scaled = b("Min", scaled, b("Where", b("And", is_relu, is_six), steps, np.inf))
    return b("Add", b("Max", scaled, step="unshifted"), zero)


def encoded(b: Builder, scaled: str, zero: str, dtype: np.dtype, saturate: int = 1, scale: str = "") -> str:
    if isinstance(b.node, Unquantised):
        return _unrounded(b, scaled, zero, dtype, scale, b.node.activates)
    wide, is_float = b.at(WIDE), format_of(dtype)
    codes = scaled if is_float else wide("Round", scaled)
    if zero:
        codes = wide("Add", codes, wide("Cast", zero, to=_FLOAT), step="shifted")
    if not is_float:
        limits = ml_dtypes.iinfo(dtype)
        codes = wide("Clip", codes, int(limits.min), int(limits.max))
    return wide("Cast", codes, to=code_of(dtype), saturate=saturate)


def centred(b: Builder, codes: str, zero: str, profile: str = EXACT) -> str:
    at, to = b.at(profile), _DOUBLE if profile == EXACT else _FLOAT
    return at("Sub", at("Cast", codes, to=to), at("Cast", zero, to=to)) if zero else at("Cast", codes, to=to)


def decoded(b: Builder, codes: str, scale: str, zero: str) -> str:
    wide = b.at(WIDE)
    return wide("Mul", centred(b, codes, zero, WIDE), wide("Cast", scale, to=_FLOAT), step="dequantised")


def quantise(
    b: Builder,
    x: str,
    scale: str,
    zero: str = "",
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> str:
    dtype = b.dtype(zero) if zero else b.node.made_dtype if output_dtype else np.uint8
    if zero and output_dtype not in (0, code_of(dtype)):
        raise Error(f"output_dtype is {b.node.made_dtype}, but the zero point is {dtype}")
    wide, (scale, zero) = b.at(WIDE), (_spread(b, each, x, axis, block_size) for each in (scale, zero))
    quotient = wide("Div", wide("Cast", x, to=_FLOAT), wide("Cast", scale, to=_FLOAT))
    # The Max of one input only rounds it, as the profile rounds a step.
    return encoded(b, b("Max", quotient, step="scaled"), zero, np.dtype(dtype), saturate, scale)


def dequantise(
    b: Builder,
    x: str,
    scale: str,
    zero: str = "",
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> str:
    return decoded(b, x, *(_spread(b, each, x, axis, block_size) for each in (scale, zero)))


for _domain in ("", "com.microsoft."):
    composite(
        f"{_domain}QuantizeLinear",
        TO_CODES,
        ignores=("precision",),
        roles=(Role.DATA, Role.PARAMETER, INDEX),
        unrounded=(1,),
        results=(2,),
        typed_by="output_dtype",
    )(quantise)
    composite(
        f"{_domain}DequantizeLinear",
        FROM_CODES,
        roles=(CODES, Role.DATA, INDEX),
        unrounded=(1,),
        results=("float",),
        typed_by="output_dtype",
    )(dequantise)


@composite("DynamicQuantizeLinear", TO_CODES | Trait.STAYS_WIDE, results=("uint8", "float32", "uint8"))
def _quantise_dynamically(b: Builder, x: str) -> tuple[str, str, str]:
    wide, uint8 = b.at(WIDE), np.dtype(np.uint8)
    low = wide("Min", wide("ReduceMin", x, keepdims=0), 0)
    span = wide("Sub", wide("Max", wide("ReduceMax", x, keepdims=0), 0), low, step="range")
    scale = wide("Where", wide("Equal", span, 0), 1, wide("Div", span, 255), step="scale")
    zero = encoded(b, wide("Div", wide("Neg", low), scale), "", uint8)
    return encoded(b, wide("Div", x, scale, step="scaled"), zero, uint8), scale, zero


def _int32(b: Builder, sums: str) -> str:
    """Round changes nothing, but tells the bound that the sums are whole."""
    exact = b.at(EXACT)
    if isinstance(b.node, Unquantised):
        return sums
    return exact("Cast", exact("Cast", exact("Round", sums), to=code_of(np.int64)), to=code_of(np.int32))


def product(b: Builder, x: str, w: str, x_zero: str, w_zero: str) -> str:
    return b.at(EXACT)("MatMul", centred(b, x, x_zero), centred(b, w, w_zero), step="sums")


def to_floats(b: Builder, sums: str, x_scale: str, w_scale: str, bias: str) -> str:
    wide = b.at(WIDE)
    y = wide("Mul", sums, wide("Mul", x_scale, w_scale), step="dequantised")
    return b("Add", y, bias, step="biased") if bias else y


def dynamic_product(b: Builder, x: str, w: str, w_scale: str, w_zero: str = "", bias: str = "") -> str:
    codes, scale, zero = _quantise_dynamically(b, x)
    return to_floats(b, product(b, codes, w, zero, w_zero), scale, w_scale, bias)


def _convolution(b: Builder, x: str, w: str, x_zero: str, w_zero: str, bias: str, **window: Any) -> str:
    operands = centred(b, x, along(b, x_zero)), centred(b, w, along(b, w_zero, b.rank(w) - 1))
    return b.at(EXACT)("Conv", *operands, bias and centred(b, bias, ""), step="sums", **window)


def requantised(b: Builder, sums: str, scales: Sequence[str], y_scale: str, y_zero: str) -> str:
    """`scales` are those of the two operands, ready to broadcast."""
    wide = b.at(WIDE)
    multiplier = wide("Div", wide("Mul", *scales), along(b, y_scale), step="multiplier")
    scaled = wide("Mul", sums, multiplier, step="scaled")
    return encoded(b, scaled, along(b, y_zero), b.dtype(y_zero), scale=along(b, y_scale))


_INTEGER: dict[str, Any] = {"roles": (CODES, CODES, INDEX), "results": ("int32",)}
QLINEAR: dict[str, Any] = {"roles": (CODES, INDEX, INDEX, CODES, INDEX), "results": (7,)}


@composite("MatMulInteger", FROM_CODES, **_INTEGER)
def _matmul_integer(b: Builder, x: str, w: str, x_zero: str = "", w_zero: str = "") -> str:
    return _int32(b, product(b, x, w, along(b, x_zero, 1), along(b, w_zero)))


@composite("ConvInteger", FROM_CODES, **_INTEGER)
def _conv_integer(b: Builder, x: str, w: str, x_zero: str = "", w_zero: str = "", **window: Any) -> str:
    return _int32(b, _convolution(b, x, w, x_zero, w_zero, "", **window))


@composite("QLinearMatMul", FROM_CODES | TO_CODES, **QLINEAR)
def _qlinear_matmul(b: Builder, *inputs: str) -> str:
    x, x_scale, x_zero, w, w_scale, w_zero, *y = inputs
    sums = product(b, x, w, along(b, x_zero, 1), along(b, w_zero))
    return requantised(b, sums, (along(b, x_scale, 1), along(b, w_scale)), *y)


@composite("QLinearConv", FROM_CODES | TO_CODES, **QLINEAR)
def _qlinear_conv(b: Builder, *inputs: str, **window: Any) -> str:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = (*inputs, "")[:9]
    sums = _convolution(b, x, w, x_zero, w_zero, bias, **window)
    return requantised(b, sums, (along(b, x_scale), along(b, w_scale, b.rank(w) - 2)), y_scale, y_zero)
