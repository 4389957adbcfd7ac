"""Rules for the int8 operators."""

from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, default_claim, rule
from fakelowp.comparison.bound.intervals import ONE, Array, Interval, also, between, exactly, jumping, maximum
from fakelowp.comparison.bound.sums import dot
from fakelowp.operators.activations.bound import swish
from fakelowp.operators.elementwise.bound import tanh
from fakelowp.operators.normalisation.bound import layer_norm
from fakelowp.operators.windows.bound import conv
from fakelowp.profiles.formats import FP64

_ANY_CODE = between(0, 255)
# Codes are measured against this, so that a range of three is narrow.
_CODE_SCALE = 32.0


def _codes(value: Interval) -> Interval:
    """The nearest codes, with halves going either way. NaN has no code, so it may give any."""
    x = value.limited(0, 255)
    codes = also(between(np.ceil(x.lower - 0.5), np.floor(x.upper + 0.5)), x.nan, _ANY_CODE)
    return jumping(between(codes.lower, codes.upper, scale=_CODE_SCALE), ~x.nan & (x.upper - x.lower < 1))


def _number(x: Array) -> Interval:
    return exactly(x).reshape(())


@rule("Int8Quantize")
def quantise(claim: Claim, x: Interval, y_scale: Array, y_zero: Array) -> Interval:
    steps = claim.step(x * claim.step(ONE / _number(y_scale)))
    codes = _codes(claim.step(steps + claim.step(_number(y_zero))).widened(256 * claim.wide.unit))
    return also(codes, claim.arithmetic.int8.startswith("glow") & np.isinf(x.closed().upper), _ANY_CODE)


@rule("Int8Dequantize")
def dequantise(claim: Claim, q: Interval, scale: Array, zero: Array) -> Interval:
    return claim.wide((q - _number(zero)) * _number(scale), 3)


@rule("Int8Relu")
def int8_relu(claim: Claim, q: Interval, zero: Array) -> Interval:
    return _codes(maximum(q, _number(zero)))


@rule("Int8Swish")
def int8_swish(claim: Claim, q: Interval, scale: Array, zero: Array, *output: Array) -> Interval:
    return quantise(claim, swish(claim, claim.step(dequantise(claim, q, scale, zero))), *output)


@rule("TanhInt8Quantize")
def tanh_quantise(claim: Claim, x: Interval, y_scale: Array, y_zero: Array) -> Interval:
    codes = quantise(claim, claim.step(tanh(claim, x)), y_scale, y_zero)
    if claim.arithmetic.int8 != "nnpi":
        return codes
    # NNPI mirrors the code of |x| after saturating it, and wraps around.
    unsigned = quantise(claim, claim.step(tanh(claim, abs(x))), y_scale, y_zero)
    return also(codes, (unsigned.lower == 0) | (unsigned.upper == 255) | (codes.upper == 255), _ANY_CODE)


@rule("LayerNormInt8Quantize")
def layer_norm_quantise(
    claim: Claim, x: Interval, y_scale: Array, y_zero: Array, *affine: Interval | None, **attributes: Any
) -> tuple[Interval, ...]:
    y, *statistics = layer_norm(claim, x, *affine, **attributes)
    return quantise(claim, claim.step(y), y_scale, y_zero), *statistics


@rule("Int8Add")
def int8_add(claim: Claim, *inputs: Any) -> Interval:
    a, b = (dequantise(claim, *inputs[at : at + 3]) / _number(inputs[6]) for at in (0, 3))
    ratio = max(inputs[1].item(), inputs[4].item()) / inputs[6].item()  # whose fixed-point form has 22 bits
    return _codes(claim.wide(a + b, 2).widened(510 * ratio * 2.0**-21) + _number(inputs[7]))


@rule("Int8FC", "Int8Conv")
def int8_product(
    claim: Claim,
    x: Interval,
    x_scale: Array,
    x_zero: Array,
    w: Interval,
    *rest: Any,
    engine: str,
    **placement: Any,
) -> Interval:
    w_scale, w_zero, y_scale, y_zero, *bias = rest
    b, b_scale, b_zero = (*bias, None, None, None)[:3]
    unit = _number(x_scale) * _number(w_scale)
    exact, left, right = default_claim(FP64), x - _number(x_zero), w - _number(w_zero)
    acc = conv(exact, left, right, **placement) if placement else dot(exact, left, right.swapaxes(0, 1))
    b = b.reshape(-1, *[1] * (len(x.shape) - 2)) if placement and b is not None else b
    if b is not None and b.dtype.kind not in "iu":
        read = claim.input.storing(exactly(b)).closed() if claim.arithmetic.int8 == "glow" else exactly(b)
        acc = acc + claim.wide(read / unit, 4).widened(0.5).limited(-(2**31), 2**31)
    elif (
        b is not None
        and claim.arithmetic.int8.startswith("glow")
        and b_scale is not None
        and b_zero is not None
    ):
        acc = acc + claim.wide((exactly(b) - _number(b_zero)) * _number(b_scale) / unit, 4).widened(0.5)
    elif b is not None:
        acc = acc + exactly(b)
    multiplier = unit / _number(y_scale)
    # A fixed-point multiplier rounds twice.
    return _codes(claim.wide(acc * multiplier, 4).widened(np.minimum(multiplier.most, 0.5)) + _number(y_zero))
