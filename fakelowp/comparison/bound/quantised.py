"""Rules for the int8 and SparseLengths operators."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from fakelowp.comparison.bound.activations import swish
from fakelowp.comparison.bound.claims import Claim, default_claim
from fakelowp.comparison.bound.elementwise import tanh
from fakelowp.comparison.bound.intervals import (
    ONE,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
    jumping,
    maximum,
)
from fakelowp.comparison.bound.normalisation import layer_norm
from fakelowp.comparison.bound.rules import rule
from fakelowp.comparison.bound.sums import divided, dot, summed, terms_of
from fakelowp.graph.layouts.sparse import unpack_rows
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


@rule("Int8Quantize", arrays=(1, 2))
def quantize(claim: Claim, x: Interval, y_scale: Array, y_zero: Array) -> Interval:
    steps = claim.step(x * claim.step(ONE / _number(y_scale)))
    return _codes(claim.step(steps + claim.step(_number(y_zero))).widened(256 * claim.wide.unit))


@rule("Int8Dequantize", arrays=(1, 2))
def dequantize(claim: Claim, q: Interval, scale: Array, zero: Array) -> Interval:
    return claim.wide((q - _number(zero)) * _number(scale), 3)


@rule("Int8Relu", arrays=(1,))
def int8_relu(claim: Claim, q: Interval, zero: Array) -> Interval:
    return _codes(maximum(q, _number(zero)))


@rule("Int8Swish", arrays=(1, 2, 3, 4))
def int8_swish(claim: Claim, q: Interval, scale: Array, zero: Array, *output: Array) -> Interval:
    return quantize(claim, swish(claim, claim.step(dequantize(claim, q, scale, zero))), *output)


@rule("TanhInt8Quantize", arrays=(1, 2))
def tanh_quantize(claim: Claim, x: Interval, y_scale: Array, y_zero: Array) -> Interval:
    codes = quantize(claim, claim.step(tanh(claim, x)), y_scale, y_zero)
    if claim.arithmetic.int8 != "nnpi":
        return codes
    # NNPI mirrors the code of |x| after saturating it, and wraps around.
    unsigned = quantize(claim, claim.step(tanh(claim, abs(x))), y_scale, y_zero)
    return also(codes, (unsigned.lower == 0) | (unsigned.upper == 255) | (codes.upper == 255), _ANY_CODE)


@rule("LayerNormInt8Quantize", arrays=(1, 2))
def layer_norm_quantize(
    claim: Claim, x: Interval, y_scale: Array, y_zero: Array, *affine: Interval | None, **attributes: Any
) -> tuple[Interval, ...]:
    y, *statistics = layer_norm(claim, x, *affine, **attributes)
    return quantize(claim, claim.step(y), y_scale, y_zero), *statistics


@rule("Int8FC", arrays=(1, 2, 4, 5, 6, 7, 8, 9, 10))
def int8_fc(
    claim: Claim, x: Interval, x_scale: Array, x_zero: Array, w: Interval, *rest: Any, engine: str
) -> Interval:
    w_scale, w_zero, y_scale, y_zero, *bias = rest
    b, b_scale, b_zero = (*bias, None, None, None)[:3]
    unit = _number(x_scale) * _number(w_scale)
    acc = dot(default_claim("MatMul", FP64), x - _number(x_zero), (w - _number(w_zero)).swapaxes(0, 1))
    if b is not None and b.dtype.kind not in "iu":
        acc = acc + claim.wide(exactly(b) / unit, 4).widened(0.5).limited(-(2**31), 2**31)
    elif b is not None and claim.arithmetic.int8 == "glow" and b_scale is not None and b_zero is not None:
        acc = acc + claim.wide((exactly(b) - _number(b_zero)) * _number(b_scale) / unit, 4).widened(0.5)
    elif b is not None:
        acc = acc + exactly(b)
    multiplier = unit / _number(y_scale)
    # A fixed-point multiplier rounds twice.
    return _codes(claim.wide(acc * multiplier, 4).widened(np.minimum(multiplier.most, 0.5)) + _number(y_zero))


@rule("SparseLengthsReduce", arrays=(0, 1, 2))
def sparse_lengths_reduce(
    claim: Claim,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Interval | None = None,
    *,
    bits: int,
    mean: int,
) -> Interval:
    segment = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))

    def by_segment(a: Array, b: Array) -> Array:
        terms = a * b
        sums = np.zeros((len(lengths), terms.shape[1]))
        np.add.at(sums, segment, terms)
        return sums

    w = weights[:, None] if weights else exactly(np.ones((len(indices), 1)))
    if bits:
        q, s, b = map(exactly, unpack_rows(table[indices], bits))
        claim = replace(claim, product=claim.step)
        terms = terms_of(claim, claim.step(claim.step(s) * w, 2), q, by_segment)
        terms += terms_of(claim, claim.step(b, 3), w, by_segment)
    else:
        rows = exactly(table[indices]).reshape((len(indices), prod(table.shape[1:])))
        terms = terms_of(claim, claim.input.storing(rows), w, by_segment)
    y = claim.inner(summed(claim, terms))
    if mean:
        y = choose(lengths[:, None] > 0, divided(claim, y, lengths[:, None]), y)
    return y if bits else y.reshape((len(lengths), *table.shape[1:]))
