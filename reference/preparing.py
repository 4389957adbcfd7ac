"""The operators that prepare weights in a Caffe2 init net. They work in fp32 under every profile."""

import numpy as np

from fakelowp.errors import Error
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP32
from fakelowp.reference.embeddings import pack_rows, unpack_rows
from fakelowp.reference.int8 import as_int32, saturated
from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit, operator


def _half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


@operator("RowwiseQuantize")
def rowwise_quantise(unit: Unit, x: Array, *, bits: int) -> Array:
    rows = x.astype(np.float32).reshape(-1, x.shape[-1])
    low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    if bits == 8:
        scale, inverse = (high - low) / 255, 255 / (high - low + 1e-8)
    else:
        low = _half(low)
        scale = _half((high - low) / 15)
        scale = np.where(scale == 0, 1, scale)
        inverse = 1 / scale
    codes = np.minimum(saturated(np.rint((rows - low) * inverse)), 2**bits - 1)
    table = pack_rows(codes, scale, low, bits)
    return table.reshape(*x.shape[:-1], table.shape[1])


@operator("RowwiseDequantize")
def rowwise_dequantise(unit: Unit, table: Array, *, bits: int) -> Array:
    codes, scale, bias = unpack_rows(table.reshape(-1, table.shape[-1]), bits)
    return (codes * scale + bias).reshape(*table.shape[:-1], codes.shape[1])


@operator("Int8FCPackWeight")
def pack_weight(unit: Unit, w: Array, b: Array | None = None, *, in_scale: float) -> tuple[Array, ...]:
    w = w.astype(np.float32)
    low, high = float(w.min(initial=0)), float(w.max(initial=0))
    if not np.isfinite(high - low):
        raise Error("the weights must be finite")
    scale = np.float32((high - low) / 255)
    if np.isinf(1 / scale):  # weights that are all zero, or nearly so
        scale = np.float32(1)
    zero = round(-low / float(scale))
    shifted = unit.add(np.multiply(w, 1 / scale, dtype=np.float64), np.array(zero - 128.0), Rounding(FP32))
    packed = saturated(np.rint(shifted) + 128), np.array(scale), np.array(zero, np.int32)
    if b is None:
        return packed
    t = np.float32(in_scale) * scale
    return *packed, as_int32(np.rint(b.astype(np.float32) * (1 / t))), np.array(t), np.array(0, np.int32)
