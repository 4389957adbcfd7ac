"""The operators that prepare weights in a Caffe2 init net. They work in fp32 under every profile."""

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.layouts.sparse import FusedRows, pack_rows, parameter_type, unpack_rows
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP32
from fakelowp.reference.int8 import as_int32, saturated
from fakelowp.reference.registry import EVERY_INPUT, operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit


def _half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


@operator("RowwiseQuantize", as_stored=EVERY_INPUT)
def rowwise_quantize(unit: Unit, x: Array, *, bits: int) -> Array:
    parameter_type(bits)
    if not x.ndim or not x.shape[-1] or (bits == 4 and x.shape[-1] % 2):
        raise Error(f"rows of shape {list(x.shape)} do not fill whole bytes with {bits}-bit codes")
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
    table = pack_rows(FusedRows(codes, scale, low), bits)
    return table.reshape(*x.shape[:-1], table.shape[1])


@operator("RowwiseDequantize")
def rowwise_dequantize(unit: Unit, table: Array, *, bits: int) -> Array:
    codes, scale, bias = unpack_rows(table.reshape(-1, table.shape[-1]), bits)
    return (codes * scale + bias).reshape(*table.shape[:-1], codes.shape[1])


@operator("Int8FCPackWeight", as_stored=EVERY_INPUT)
def pack_weight(unit: Unit, w: Array, b: Array | None = None, *, in_scale: float = 1.0) -> tuple[Array, ...]:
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
