"""Our own operators as the Caffe2 operators that they came from."""

import math
from collections.abc import Sequence

import numpy as np

from fakelowp.frontends.caffe2.blobs import parameter_names
from fakelowp.frontends.caffe2.exporting.computing import window_arguments
from fakelowp.frontends.caffe2.exporting.writer import Exporter, Writer, need
from fakelowp.frontends.caffe2.operators.embeddings import TABLE_SUFFIXES
from fakelowp.graph import Node


def _logit(writer: Writer, node: Node) -> None:
    writer.result("Logit", *node.inputs, eps=float(node.attributes.get("epsilon", 1e-6)))


def _normalise(writer: Writer, node: Node, affine: Sequence[str], into: str) -> None:
    x, given = node.inputs[0], [name for name in affine if name]
    shape = writer.shape(x)
    need(len(given) != 1 and len(shape) > 1, "a batch, and gamma and beta together")
    axis = node.attributes.get("axis", 1) % len(shape)
    _, mean, std = (*node.outputs, "", "")[:3]
    writer.add(
        "LayerNorm",
        [x, *(writer.reshaped(name, shape[axis:]) for name in given)],
        [into, mean or writer.temporary("mean"), std or writer.temporary("std")],
        axis=axis,
        epsilon=node.attributes.get("epsilon"),
        elementwise_affine=bool(given),
    )


def _sparse_lengths(writer: Writer, node: Node) -> None:
    (table, indices, lengths), weights = node.inputs[:3], writer.input(3)
    is_mean = node.attributes.get("mean", 0)
    need(not (is_mean and weights), "a mean without weights")
    kind = "Mean" if is_mean else "WeightedSum" if weights else "Sum"
    op_type = f"SparseLengths{kind}{TABLE_SUFFIXES[node.attributes.get('bits', 0)]}"
    writer.result(op_type, *filter(None, (table, weights, indices, lengths)))


def _quantise(writer: Writer, source: str, position: int = 1) -> None:
    writer.result("Int8Quantize", source, **writer.quantisation(position))


def _layer_norm_and_quantise(writer: Writer, node: Node) -> None:
    _normalise(writer, node, node.inputs[3:], normalised := writer.temporary("normalized"))
    _quantise(writer, normalised)


def _swish(writer: Writer, node: Node) -> None:
    values = writer.step("Int8Dequantize", writer.quantised(*node.inputs[:3]))
    _quantise(writer, writer.step("Swish", values), position=3)


def _relu(writer: Writer, node: Node) -> None:
    """The node has no use for a scale, but Caffe2 wants the input's."""
    codes, zero_point = node.inputs
    scale = parameter_names(codes)[0]
    need(scale not in writer.graph.inputs, f"{scale!r} to be a constant")
    value = writer.constants.setdefault(scale, np.array(1, np.float32)).item()
    for name in (codes, node.outputs[0]):
        writer.quantised(name, scale, zero_point)
    writer.result("Int8Relu", codes, Y_scale=value, Y_zero_point=int(writer.scalar(1)))


def _int8_bias(writer: Writer) -> str:
    need(bias := writer.input(8), "a bias")
    return writer.quantised(*writer.node.inputs[8:]) if writer.input(9) else bias


def _fully_connected(writer: Writer, node: Node) -> None:
    blobs = writer.quantised(*node.inputs[:3]), writer.quantised(*node.inputs[3:6]), _int8_bias(writer)
    writer.result("Int8FC", *blobs, **writer.quantisation(6)).engine = node.attributes.get("engine", "")


def _convolution(writer: Writer, node: Node) -> None:
    """Caffe2's has its channels last."""

    def channels_last(at: int) -> str:
        codes, order = node.inputs[at], (0, 2, 3, 1)
        if codes in writer.constants:
            moved = writer.constant("nhwc", writer.constants[codes].transpose(order).copy())
        else:
            grid = {"Y_scale": float(writer.scalar(at + 1)), "Y_zero_point": int(writer.scalar(at + 2))}
            moved = writer.step(
                "Int8Transpose", writer.quantised(*node.inputs[at : at + 3]), axes=order, **grid
            )
        return writer.quantised(moved, *node.inputs[at + 1 : at + 3])

    need(len(kernel := writer.shape(node.inputs[3])[2:]) == 2, "two spatial axes")
    blobs, grid = (channels_last(0), channels_last(3), _int8_bias(writer)), writer.quantisation(6)
    arguments = window_arguments(writer, node, kernel) | {"order": "NHWC", "group": node.settings["group"]}
    product = writer.add("Int8Conv", blobs, [writer.temporary("nhwc")], **arguments, **grid)
    product.engine = node.attributes.get("engine", "")
    writer.result("Int8Transpose", product.output[0], axes=(0, 3, 1, 2), **grid)


def _add(writer: Writer, node: Node) -> None:
    ratios = (writer.scalar(at) / (writer.scalar(6) or math.nan) for at in (1, 4))
    need(all(2**-14 <= each < 2**8 for each in ratios), "scales from 2^-14 to 2^8 times the output's")
    blobs = writer.quantised(*node.inputs[:3]), writer.quantised(*node.inputs[3:6])
    writer.result("Int8Add", *blobs, **writer.quantisation(6))


def _rowwise(pattern: str) -> Exporter:
    return lambda writer, node: writer.result(pattern.format(node.attributes["bits"]), *node.inputs)


EXPORTERS: dict[str, Exporter] = {
    "Logit": _logit,
    "LayerNorm": lambda writer, node: _normalise(writer, node, node.inputs[1:], node.outputs[0]),
    "SparseLengthsReduce": _sparse_lengths,
    "Int8Quantize": lambda writer, node: _quantise(writer, node.inputs[0]),
    "Int8Dequantize": lambda writer, node: writer.result("Int8Dequantize", writer.quantised(*node.inputs)),
    "Int8Relu": _relu,
    "Int8Add": _add,
    "Int8FC": _fully_connected,
    "Int8Conv": _convolution,
    "Int8Swish": _swish,
    "TanhInt8Quantize": lambda writer, node: _quantise(writer, writer.step("Tanh", node.inputs[0])),
    "LayerNormInt8Quantize": _layer_norm_and_quantise,
    "RowwiseQuantize": _rowwise("FloatToFused{}BitRowwiseQuantized"),
    "RowwiseDequantize": _rowwise("Fused{}BitRowwiseQuantizedToFloat"),
}
