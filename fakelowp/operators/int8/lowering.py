"""The int8 operators. Integers travel as floats that hold them exactly."""

import math
from typing import Any, NamedTuple

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import as_operand, dot
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, literal
from fakelowp.errors import Error
from fakelowp.operators.activations.lowering import swish
from fakelowp.operators.normalisation.lowering import layer_norm
from fakelowp.operators.windows.lowering import conv
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP32, FP64

_TANH_LIMIT = literal(6.30859375)
_MAX_BYTE = literal(255)
_EXACT_SUMS = Arithmetic(format=FP32, accumulator=FP64)


class Grid(NamedTuple):
    """A quantised tensor's parameters, as fp32 scalars."""

    scale: Tensor
    zero: Tensor


def _grid(s: Steps, scale: Tensor, zero: Tensor) -> Grid:
    return Grid(s.wide.number(scale.array().item()), s.wide.number(zero.array().item()))


def _byte(whole: Tensor) -> Tensor:
    return apply("to_byte", whole).computed()


def _nnpi_quantised(s: Steps, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return _byte(apply("half_away", s.nnpi_fma(x, s.unclipped.div(ONE, scale).computed(), zero)))


@lowers("Int8Quantize")
def quantise(s: Steps, x: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    wide, (scale, zero) = s.wide, _grid(s, y_scale, y_zero)
    if s.arithmetic.int8 == "nnpi":
        return _nnpi_quantised(s, x, scale, s.unclipped.step(zero).computed())
    if s.arithmetic.int8.startswith("glow"):
        x = s.where_less(x, literal(math.inf), x, literal(-math.inf))
        return _byte(wide.add(apply("half_even", wide.add(wide.div(x, scale), wide.sub(zero, 128))), 128))
    return _byte(wide.add(apply("half_even", wide.div(x, scale)), zero))


@lowers("Int8Dequantize")
def dequantise(s: Steps, q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    wide, grid = s.wide, _grid(s, scale, zero)
    levels = wide.sub(q, grid.zero)
    if s.arithmetic.int8 == "nnpi":
        return wide.div(levels, wide.div(ONE, grid.scale).computed())
    return s.narrowed.mul(levels, grid.scale)


@lowers("Int8Relu")
def int8_relu(s: Steps, q: Tensor, zero: Tensor) -> Tensor:
    return _byte(apply("maximum", q, s.wide.number(zero.array().item())))


@lowers("Int8Swish")
def int8_swish(s: Steps, q: Tensor, scale: Tensor, zero: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    x = dequantise(s, q, scale, zero)
    if s.arithmetic.int8 != "nnpi":
        return quantise(s, swish(s, x, alpha=1.0), y_scale, y_zero)
    wide, grid = s.wide, _grid(s, y_scale, y_zero)
    y = wide.div(x, wide.add(ONE, wide.function("exp", apply("negate", x))))
    return _byte(apply("half_away", wide.add(wide.div(y, grid.scale), grid.zero)))


@lowers("TanhInt8Quantize")
def tanh_quantise(s: Steps, x: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    if s.arithmetic.int8 != "nnpi":
        return quantise(s, s.result(s.function("tanh", x)), y_scale, y_zero)
    wide, double, (scale, zero) = s.wide, s.in_float64, _grid(s, y_scale, y_zero)
    magnitude = apply("absolute", x)
    tanh = wide.function("tanh", s.where_less(magnitude, _TANH_LIMIT, magnitude, _TANH_LIMIT))
    level = apply("half_away", wide.add(wide.mul(tanh, wide.div(ONE, scale).computed()), zero))
    level = s.where_less(level, ZERO, _MAX_BYTE, s.where_less(level, _MAX_BYTE, level, _MAX_BYTE))
    level = apply("select", apply("sign_bit", x), s.relu(double.sub(double.add(zero, zero), level)), level)
    wraps = apply("floor", double.mul(level, literal(1 / 256)))
    return _byte(double.sub(level, double.mul(wraps, literal(256))))


@lowers("LayerNormInt8Quantize")
def layer_norm_quantise(
    s: Steps, x: Tensor, y_scale: Tensor, y_zero: Tensor, *affine: Tensor | None, **attributes: Any
) -> tuple[Tensor, ...]:
    y, *statistics = layer_norm(s, x, *affine, **attributes)
    if s.arithmetic.int8 == "nnpi":
        return _nnpi_quantised(s, y, *_grid(s, y_scale, y_zero)), *statistics
    return quantise(s, y, y_scale, y_zero), *statistics


@lowers("Int8Add")
def int8_add(s: Steps, *inputs: Tensor) -> Tensor:
    wide, double, y = s.wide, s.in_float64, _grid(s, *inputs[6:])
    operands = [(inputs[at], _grid(s, *inputs[at + 1 : at + 3])) for at in (0, 3)]
    ratios = [wide.div(grid.scale, y.scale).array().item() for _, grid in operands]
    step = 2.0 ** (math.frexp(max(ratios))[1] - 22)
    terms = (
        double.mul(wide.sub(q, grid.zero), double.mul(apply("half_even", double.div(ratio, step)), step))
        for (q, grid), ratio in zip(operands, ratios, strict=True)
    )
    return _byte(wide.add(apply("half_away", double.add(*terms)), y.zero))


@lowers("Int8FC", "Int8Conv")
def int8_product(
    s: Steps,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *bias: Tensor | None,
    engine: str,
    **placement: Any,
) -> Tensor:
    b, b_scale, b_zero = (*bias, None, None, None)[:3]
    wide, double, recipe = s.wide, s.in_float64, s.arithmetic.int8
    x_grid, w_grid, y_grid = _grid(s, x_scale, x_zero), _grid(s, w_scale, w_zero), _grid(s, y_scale, y_zero)
    left, right = wide.sub(x, x_grid.zero), wide.sub(w, w_grid.zero)
    if placement:
        exact = Steps(Arithmetic(format=FP64), s.node)
        sums = conv(exact, *(Tensor.of(as_operand(each, "float64")) for each in (left, right)), **placement)
        b = b and b.reshape((b.size, *[1] * (x.ndim - 2)))
    else:
        sums = dot(s, left, right.transpose((1, 0)), 0, arithmetic=_EXACT_SUMS)
    unit = wide.mul(x_grid.scale, w_grid.scale).computed()
    if b:
        sums = double.add(
            sums,
            _bias_levels(s, b, _grid(s, b_scale, b_zero) if b_scale and b_zero else None, unit).computed(),
        )
    multiplier = wide.div(unit, y_grid.scale).computed()
    if recipe == "caffe2" and engine != "DNNLOWP":
        levels = _fixed_point_product(double, sums, multiplier.array().item())
    else:
        levels = apply(
            "half_away" if recipe.startswith("glow") else "half_even", wide.mul(wide.step(sums), multiplier)
        )
    return _byte(wide.add(levels, y_grid.zero))


def _bias_levels(s: Steps, b: Tensor, grid: Grid | None, unit: Tensor) -> Tensor:
    """The bias as int32 multiples of `unit`."""
    wide, as_glow = s.wide, s.arithmetic.int8.startswith("glow")
    if b.dtype.kind not in "iu":
        b = s.input(b) if s.arithmetic.int8 == "glow" else wide.step(b)
        levels = apply("half_even", wide.div(b, unit) if as_glow else wide.mul(b, wide.div(ONE, unit)))
    elif as_glow and grid:
        levels = apply("half_away", wide.mul(wide.sub(b, grid.zero), wide.div(grid.scale, unit)))
    else:
        return b
    limited = s.in_float64.exact("minimum", s.in_float64.exact("maximum", levels, -(2**31)), 2**31 - 1)
    return apply("select", apply("equal", levels, levels), limited, ZERO)


def _fixed_point_product(s: Steps, sums: Tensor, multiplier: float) -> Tensor:
    """With multiplier = f × 2^e: away(floor(sums × f + 1/2) × 2^e), in two halves that float64 holds."""
    if not 0 < multiplier < 1:
        raise Error(
            f"x_scale · w_scale / y_scale is {multiplier:g}, but this engine needs it between 0 and 1"
        )
    fraction, exponent = math.frexp(multiplier)
    high, low = divmod(int(fraction * 2**24), 2**12)
    carry = apply("floor", s.mul(s.add(s.mul(sums, low), 2**23), 2**-12))
    product = apply("floor", s.mul(s.add(s.mul(sums, high), carry), 2**-12))
    return apply("half_away", s.mul(product, 2.0**exponent))
