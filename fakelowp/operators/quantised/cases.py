"""Cases of ONNX's quantised operators."""

from functools import partial
from math import isqrt, prod
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.operators.windows.cases import any_window, counts_of
from fakelowp.strategies.sketch import Drawn, Sketch, cases
from fakelowp.strategies.values import Shape

# Powers of two make exact halves, which tell the rules for rounding to an integer apart.
_SCALES = (1.0, 0.5, 2**-5, 2**-7, 0.1, 0.0371, 0.007874, 3.3)
BYTES = ("uint8", "int8")
# Few runtimes can take or give these, so they stay inside the graph.
_EXOTIC = ("int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")


def codes(s: Sketch, label: str, shape: Shape, dtype: str) -> np.ndarray:
    if "float" in dtype:
        return ((s.integers(label, shape, 25) - 12) / 2).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return (s.integers(label, shape, int(limits.max) - int(limits.min) + 1) + int(limits.min)).astype(dtype)


def grid(
    s: Sketch, label: str, dtype: str, shape: Shape = (), scale: float = 0, kind: Any = np.float32
) -> Any:
    """A scale and a zero point."""
    scales = (scale or s.pick(f"{label}_scale", _SCALES)) * (
        1 + s.integers(f"{label}_scales", shape, 4) * bool(shape)
    )
    is_zero = "float" in dtype or s.rarely(f"{label} is symmetric", 3)
    zeros = np.zeros(shape) if is_zero else codes(s, f"{label}_zeros", shape, dtype)
    return s.constant(f"{label}_scale", scales, kind), s.constant(f"{label}_zero", zeros, np.dtype(dtype))


def _granularity(op: str, s: Sketch, shape: Shape, dtype: str) -> tuple[Any, dict[str, Any]]:
    how = s.pick("granularity", ("tensor", "tensor", "axis", "block")[: 4 - ("." in op)])
    axis = s.pick("axis", range(len(shape)))
    if how != "block":
        by_axis = how == "axis"
        return grid(s, "q", dtype, shape[axis : axis + by_axis], kind=s.dtype), {
            "axis": axis if by_axis else None
        }
    size = s.pick("block", (2, 16, 32))
    blocks = (*shape[:axis], -(-shape[axis] // size), *shape[axis + 1 :])
    if prod(blocks) == 1:
        return grid(s, "q", dtype, kind=s.dtype), {}
    return grid(s, "q", dtype, blocks, kind=s.dtype), {"axis": axis, "block_size": size}


def _quantise(op: str, types: tuple[str, ...], s: Sketch) -> None:
    x, dtype = s.data("x", s.shape((1, 2, 2, 3), most=130)), s.pick("codes", types)
    parameters, attributes = _granularity(op, s, x.shape, dtype)
    q = s.add(op, [x, *parameters], x.shape, is_float=False, **attributes)
    if dtype in _EXOTIC:
        s.add("DequantizeLinear", [q, *parameters], x.shape, **attributes)


def _dequantise(op: str, types: tuple[str, ...], s: Sketch) -> None:
    shape, dtype = s.shape((1, 2, 2, 3), most=130), s.pick("codes", types)
    q = (s.constant if dtype in _EXOTIC else s.feed)("q", codes(s, "q", shape, dtype))
    parameters, attributes = _granularity(op, s, shape, dtype)
    s.add(op, [q, *parameters], shape, **attributes)


@cases("DynamicQuantizeLinear")
def _dynamic(s: Sketch) -> None:
    x = s.feed("x", s.values("x", s.shape((1, 2, 3), most=130), dtype=np.float32))
    s.add("DynamicQuantizeLinear", [x], x.shape, also=("scale", "zero"), is_float=False)


def _product(op: str, s: Sketch) -> None:
    x_type, w_type = s.pick("types", (("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")))
    is_conv, filters, attributes = "Conv" in op, s.size("filters", most=17), {}
    shape = s.shape((3, 4, 4), most=9) if is_conv else s.shape((2, 2, 3), main=-1, most=257)
    x = s.feed("x", codes(s, "x", shape, x_type))
    if is_conv:
        attributes = any_window(s, x)
        sizes = (filters, shape[1], *attributes["kernel_shape"])
        result = (shape[0], filters, *counts_of(x, **attributes))
    else:
        sizes, result = (shape[-1], filters), (*shape[:-1], filters)
    w, by_filter = s.weight("w", codes(s, "w", sizes, w_type)), (filters,) * s.rarely("by filter", 3)
    scale, w_scale = s.pick("x_scale", _SCALES), s.pick("w_scale", _SCALES)
    x_grid, w_grid = grid(s, "x", x_type, scale=scale), grid(s, "w", w_type, by_filter, w_scale)
    inputs: list[Drawn | None] = [x, w, x_grid[1], w_grid[1]]
    if op.startswith("QLinear"):
        # The divisor keeps most results off the limits.
        divisor = s.pick("divisor", (64, 256, 100.7)) * 2 ** isqrt(prod(sizes) // filters).bit_length()
        inputs = [x, *x_grid, w, *w_grid, *grid(s, "y", x_type, scale=scale * w_scale * divisor)]
        if is_conv and s.rarely("bias"):
            inputs.append(s.constant("b", s.integers("b", (filters,), 40_000) - 20_000, np.int32))
    s.add(op, inputs, result, is_float=False, **attributes)


_ALL = (*BYTES * 4, "int16", "uint16", *_EXOTIC)
cases.update(
    {op: partial(_product, op) for op in ("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")}
)
for _op, _draw in (("QuantizeLinear", _quantise), ("DequantizeLinear", _dequantise)):
    cases.update(
        {
            _op: partial(_draw, _op, _ALL),
            f"com.microsoft.{_op}": partial(_draw, f"com.microsoft.{_op}", BYTES),
        }
    )
