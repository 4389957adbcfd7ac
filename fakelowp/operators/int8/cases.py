"""Caffe2's int8 operators."""

from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from fakelowp.operators.normalisation.cases import ROW_RANKS, caffe2_layer_norm
from fakelowp.strategies.sketch import BATCH_ONLY, Drawn, Layer, Sketch, cases
from fakelowp.strategies.values import Shape

# Powers of two make exact halves, which tell the rules for rounding to an integer apart.
_SCALES = (1.0, 0.5, 2**-5, 2**-7, 0.1, 0.0371, 0.007874, 3.3, 1e-5, 300.0)
_ZERO_POINTS = (0, 128, 127, 1, 77, 255)


class Quantised(NamedTuple):
    codes: Drawn
    scale: Drawn
    zero_point: Drawn


def grid(s: Sketch, label: str, scale: float | None = None) -> tuple[Drawn, Drawn]:
    """A scale and a zero point."""
    return (
        s.constant(f"{label}_scale", scale or s.pick(f"{label}_scale", _SCALES), np.float32),
        s.constant(f"{label}_zero", s.pick(f"{label}_zero", _ZERO_POINTS), np.int32),
    )


def codes(s: Sketch, shape: Shape | None = None, scale: float | None = None) -> Quantised:
    shape = s.shape((1, 2, 2, 3), empty=slice(None)) if shape is None else shape
    return Quantised(s.feed("q", s.integers("q", shape, 256, np.uint8)), *grid(s, "q", scale))


def quantise(s: Sketch, x: Drawn, op: str = "Int8Quantize", scale: float | None = None) -> Quantised:
    target = grid(s, "y", scale)
    return Quantised(s.add(op, [x, *target], x.shape, is_float=False), *target)


def dequantise(s: Sketch, q: Quantised) -> Drawn:
    return s.add("Int8Dequantize", q, q.codes.shape)


def relu(s: Sketch, q: Quantised) -> Quantised:
    return q._replace(codes=s.add("Int8Relu", [q.codes, q.zero_point], q.codes.shape, is_float=False))


def _swish(s: Sketch) -> Drawn:
    q = codes(s)
    return s.add("Int8Swish", [*q, *grid(s, "y")], q.codes.shape, is_float=False)


def fully_connected(s: Sketch, x: Quantised, x_scale: float) -> Quantised:
    rows, terms = x.codes.shape
    columns = s.size("columns", most=130, beside=x.codes.size // 16)
    return _product(s, "Int8FC", x, x_scale, (columns, terms), (rows, columns))


def _product(
    s: Sketch, op: str, x: Quantised, x_scale: float, weights: Shape, shape: Shape, **placement: Any
) -> Quantised:
    columns, terms, w_scale = weights[0], prod(weights[1:]), s.pick("w_scale", _SCALES[:7])
    w = s.weight("w", s.integers("w", weights, 256, np.uint8))
    # The divisor keeps most results off the limits, and Caffe2's multiplier below 1.
    divisor = s.pick("divisor", (2, 64, 64, 256, 100.7, 37.1)) * 2 ** isqrt(terms).bit_length()
    unit = float(np.float32(x_scale) * np.float32(w_scale))
    target = grid(s, "y", unit * divisor)
    inputs = [*x, w, *grid(s, "w", w_scale), *target]
    bias = s.pick("bias", (None, "int32", "int32", "float32", "float32"))
    if bias:
        steps = s.integers("b", (columns,), 40_000) - 20_000
        whole = [steps.astype(np.int32), np.float32(unit), np.int32(0)]
        arrays = whole if bias == "int32" else [(steps * (unit / 2)).astype(np.float32)]
        inputs += map(s.constant, ("b", "b_scale", "b_zero"), arrays)
    engine = "DNNLOWP" if bias == "float32" else s.pick("engine", (None, "DNNLOWP"))
    return Quantised(s.add(op, inputs, shape, is_float=False, engine=engine, **placement), *target)


def _int8_conv(s: Sketch) -> Quantised:
    scale, group = s.pick("q_scale", _SCALES[:7]), s.pick("group", (1, 1, 2))
    batch, channels, filters, *sizes = (
        s.size(name, most=9) for name in ("batch", "channels", "filters", "height", "width")
    )
    pad, stride = s.pick("pad", (0, 1)), s.pick("stride", (1, 1, 2))
    kernel = [min(s.pick("kernel", (1, 2, 3)), min(sizes) + 2 * pad)] * 2
    counts = [(size + 2 * pad - kernel[0]) // stride + 1 for size in sizes]
    x = codes(s, (batch, group * channels, *sizes), scale)
    placement = {"pads": (pad,) * 4, "strides": (stride,) * 2}
    shapes = (group * filters, channels, *kernel), (batch, group * filters, *counts)
    return _product(s, "Int8Conv", x, scale, *shapes, group=group, **placement)


def _int8_add(s: Sketch) -> Drawn:
    a = codes(s)
    with s.scope("b"):
        b = codes(s, a.codes.shape)
    return s.add("Int8Add", [*a, *b, *grid(s, "y")], a.codes.shape, is_float=False)


def int8_fc(s: Sketch) -> Quantised:
    scale = s.pick("q_scale", _SCALES[:7])
    return fully_connected(s, codes(s, s.shape((2,), main=-1, empty=slice(1)), scale), scale)


cases.update(
    {
        "Int8Quantize": Layer(lambda s, x: quantise(s, x).codes, unary=True),
        "TanhInt8Quantize": Layer(lambda s, x: quantise(s, x, "TanhInt8Quantize").codes, unary=True),
        "LayerNormInt8Quantize": Layer(
            lambda s, x: caffe2_layer_norm(s, x, "LayerNormInt8Quantize", grid(s, "y")),
            ROW_RANKS,
            -1,
            BATCH_ONLY,
        ),
        "Int8Dequantize": lambda s: dequantise(s, codes(s)),
        "Int8Relu": lambda s: relu(s, codes(s)),
        "Int8Swish": _swish,
        "Int8FC": int8_fc,
        "Int8Conv": _int8_conv,
        "Int8Add": _int8_add,
    }
)
