"""The int8 operators. Scales stay in fp32, and zero points are integers."""

from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP64
from fakelowp.reference.activations import swish
from fakelowp.reference.convolution import conv
from fakelowp.reference.normalisation import layer_norm
from fakelowp.reference.rounding import Array, away
from fakelowp.reference.unit import Unit, operator

_TANH_LIMIT = 6.30859375  # the fp16 value whose bits are 17999
_INT32 = np.iinfo(np.int32)


def saturated(x: Array) -> Array:
    """sat(x): whole numbers as uint8, with NaN as 0."""
    return np.where(np.isnan(x), 0, np.clip(x, 0, 255)).astype(np.uint8)


def as_int32(x: Array) -> Array:
    """Whole numbers limited to the range of int32, with NaN as 0."""
    return np.where(np.isnan(x), 0, np.clip(np.float64(x), _INT32.min, _INT32.max)).astype(np.int32)


def _scalars(unit: Unit, scale: Array, zero: Array) -> tuple[Array, int]:
    return unit.wide(scale).reshape(()), zero.item()


@operator("Int8Quantize")
def quantise(unit: Unit, x: Array, y_scale: Array, y_zero: Array) -> Array:
    H, (S, P) = unit.unclipped, _scalars(unit, y_scale, y_zero)
    if unit.arithmetic.int8 == "nnpi":
        return saturated(away(unit.fused(x, H(1 / S), H(unit.wide(P)))))
    if unit.arithmetic.int8.startswith("glow"):
        return saturated(np.where(np.isfinite(x), np.rint(x / S + (P - 128)) + 128, 0))
    return saturated(np.rint(x / S) + P)


@operator("Int8Dequantize")
def dequantise(unit: Unit, q: Array, scale: Array, zero: Array) -> Array:
    s, z = _scalars(unit, scale, zero)
    steps = unit.wide(q.astype(np.int64) - z)
    return steps / (1 / s) if unit.arithmetic.int8 == "nnpi" else unit.result(steps * s)


@operator("Int8Relu")
def int8_relu(unit: Unit, q: Array, zero: Array) -> Array:
    return saturated(np.maximum(q.astype(np.int64), zero.item()))


@operator("Int8Swish")
def int8_swish(unit: Unit, q: Array, scale: Array, zero: Array, y_scale: Array, y_zero: Array) -> Array:
    d = dequantise(unit, q, scale, zero)
    if unit.arithmetic.int8 != "nnpi":
        return quantise(unit, swish(unit, d, alpha=1.0), y_scale, y_zero)
    S, P = _scalars(unit, y_scale, y_zero)
    return saturated(away(d / (1 + unit.wide_call(np.exp, -d)) / S + P))


@operator("TanhInt8Quantize")
def tanh_quantise(unit: Unit, x: Array, y_scale: Array, y_zero: Array) -> Array:
    if unit.arithmetic.int8 != "nnpi":
        return quantise(unit, unit.result(unit.call(np.tanh, x)), y_scale, y_zero)
    S, P = _scalars(unit, y_scale, y_zero)
    t = unit.wide_call(np.tanh, np.where(np.abs(x) < _TANH_LIMIT, np.abs(x), _TANH_LIMIT))
    u = away(t * (1 / S) + P)
    u = np.where((u >= 0) & (u <= 255), u, 255).astype(np.int64)
    mirrored = np.where(np.signbit(x), 2 * P - u, u)
    return (np.maximum(mirrored, 0) % 256).astype(np.uint8)


@operator("LayerNormInt8Quantize")
def layer_norm_quantise(
    unit: Unit, x: Array, y_scale: Array, y_zero: Array, *affine: Array | None, **attributes: Any
) -> tuple[Array, ...]:
    y, *statistics = layer_norm(unit, x, *affine, **attributes)
    if unit.arithmetic.int8 != "nnpi":
        return quantise(unit, y, y_scale, y_zero), *statistics
    S, P = _scalars(unit, y_scale, y_zero)
    return saturated(away(unit.fused(y, unit.unclipped(1 / S), unit.wide(P)))), *statistics


@operator("Int8Add")
def int8_add(unit: Unit, *inputs: Array) -> Array:
    """Each ratio of scales is rounded to a multiple of the 22nd bit of the larger."""
    (s_a, z_a), (s_b, z_b), (S, P) = (_scalars(unit, *inputs[at : at + 2]) for at in (1, 4, 6))
    shift = 22 - np.frexp(max(s_a / S, s_b / S))[1]
    m_a, m_b = np.rint(np.ldexp(np.array([s_a / S, s_b / S], np.float64), shift))
    acc = m_a * (inputs[0].astype(np.int64) - z_a) + m_b * (inputs[3].astype(np.int64) - z_b)
    return saturated(away(np.ldexp(acc, -shift)) + P)


@operator("Int8FC", "Int8Conv")
def int8_product(
    unit: Unit,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    b: Array | None = None,
    b_scale: Array | None = None,
    b_zero: Array | None = None,
    *,
    engine: str,
    **placement: Any,
) -> Array:
    (s_x, z_x), (s_w, z_w) = _scalars(unit, x_scale, x_zero), _scalars(unit, w_scale, w_zero)
    (S, P), t, recipe = _scalars(unit, y_scale, y_zero), s_x * s_w, unit.arithmetic.int8

    # Float64 holds these integer sums exactly, so the order in which BLAS adds cannot matter.
    left, right = (x.astype(np.int64) - z_x).astype(np.float64), (w.astype(np.int64) - z_w).astype(np.float64)
    exact = replace(unit, arithmetic=Arithmetic(format=FP64))
    acc = (conv(exact, left, right, **placement) if placement else left @ right.T).astype(np.int64)
    b = b.reshape(-1, *[1] * (x.ndim - 2)) if placement and b is not None else b
    if b is not None and b.dtype.kind not in "iu":
        b = unit.input(b, 8) if recipe == "glow" else unit.wide(b)
        acc += as_int32(np.rint(b / t if recipe.startswith("glow") else b * (1 / t)))
    elif b is not None and recipe.startswith("glow") and b_scale is not None and b_zero is not None:
        s_b, z_b = _scalars(unit, b_scale, b_zero)
        acc += as_int32(away(unit.wide(b.astype(np.int64) - z_b) * (s_b / t)))
    elif b is not None:
        acc += b.astype(np.int64)

    if recipe.startswith("glow"):
        return saturated(away(unit.wide(acc) * (t / S)) + P)
    if recipe == "nnpi" or engine == "DNNLOWP":
        return saturated(np.rint(unit.wide(acc) * (t / S)) + P)
    return saturated(_fixed_point_product(acc, np.float32(t / S)) + P)


def _fixed_point_product(acc: Array, multiplier: np.float32) -> Array:
    """With multiplier = f·2^-e: away(floor(acc·f + 1/2) / 2^e)."""
    if not 0 < multiplier < 1:
        raise Error(
            f"x_scale · w_scale / y_scale is {multiplier:g}, but this engine needs it between 0 and 1"
        )
    fraction, exponent = np.frexp(multiplier)
    high = (acc * int(fraction * 2**24) + 2**23) >> 24
    return away(np.ldexp(high.astype(np.float64), exponent))
