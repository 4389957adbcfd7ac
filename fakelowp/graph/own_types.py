"""The output types of our own operators, which ONNX has no schemas for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fakelowp.graph.model import Node, TensorType
from fakelowp.graph.precision import declared_format
from fakelowp.profiles.formats import format_of

_UINT8, _INT32, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)

# A fused row ends in its scale and bias: two float32 for 8 bits, two float16 for 4.
_TRAILING_BYTES = {8: 8, 4: 4}

Shape = tuple[int | str | None, ...] | None


def _with_last(shape: Shape, change: Callable[[int], int]) -> Shape:
    return shape and (*shape[:-1], change(shape[-1]) if isinstance(shape[-1], int) else None)


def _unpacked(table: Shape, bits: int) -> Shape:
    return _with_last(table, lambda width: (width - _TRAILING_BYTES[bits]) * 8 // bits) if bits else table


def _first_size(shape: Shape) -> int | str | None:
    return shape[0] if shape else None


def own_output_types(node: Node, inputs: Sequence[TensorType | None]) -> list[TensorType]:
    formats = [format_of(each.dtype) if each else None for each in inputs]
    real = declared_format(node, formats).dtype
    shapes: list[Any] = [each and each.shape for each in inputs]
    x, bits = shapes[0], node.attributes.get("bits", 0)
    match node.op:
        case "Logit" | "Int8Dequantize":
            return [TensorType(real, x)]
        case "LayerNorm" | "LayerNormInt8Quantize":
            statistic = TensorType(real, x and (*x[: node.attributes.get("axis", 1)], 1))
            return [TensorType(real if node.op == "LayerNorm" else _UINT8, x), statistic, statistic]
        case "SparseLengthsReduce":
            table = _unpacked(x, bits)
            return [TensorType(real, table and (_first_size(shapes[2]), *table[1:]))]
        case "Int8FC":
            return [TensorType(_UINT8, (_first_size(x), _first_size(shapes[3])))]
        case "RowwiseQuantize":
            return [TensorType(_UINT8, _with_last(x, lambda n: -(-n * bits // 8) + _TRAILING_BYTES[bits]))]
        case "RowwiseDequantize":
            return [TensorType(real, _unpacked(x, bits))]
        case "Int8FCPackWeight":
            parameters = [TensorType(_FLOAT32, ()), TensorType(_INT32, ())]
            return [TensorType(_UINT8, x), *parameters, TensorType(_INT32, (_first_size(x),)), *parameters]
    return [TensorType(_UINT8, x)]
