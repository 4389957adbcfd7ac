"""ONNX's computing operators as Caffe2's."""

import math
from functools import partial
from typing import Any

import numpy as np

from fakelowp.frontends.caffe2.exporting.writer import Exporter, Writer, need
from fakelowp.frontends.caffe2.operators.elementwise import (
    BINARY,
    REDUCTIONS,
    SELU_ALPHA,
    SELU_SCALE,
    UNARY,
    VARIADIC,
)
from fakelowp.frontends.caffe2.schema import TensorProto
from fakelowp.graph import Node
from fakelowp.graph.windows import place_windows


def _renamed(op_type: str, **defaults: float) -> Exporter:
    def export(writer: Writer, node: Node) -> None:
        arguments = {name: float(node.attributes.get(name, default)) for name, default in defaults.items()}
        writer.result(op_type, *node.inputs, **arguments)

    return export


def _equal_shapes(writer: Writer, node: Node) -> None:
    need(len(set(map(writer.shape, node.inputs))) == 1, "inputs of one shape")
    writer.result(node.op, *node.inputs)


def _swish(writer: Writer, node: Node) -> None:
    need(node.attributes.get("alpha", 1) == 1, "alpha=1")
    writer.result("Swish", *node.inputs)


def _selu(writer: Writer, node: Node) -> None:
    alpha, scale = node.attributes.get("alpha", SELU_ALPHA), node.attributes.get("gamma", SELU_SCALE)
    need(scale > 1, "gamma above 1")
    writer.result("Selu", *node.inputs, alpha=float(alpha), scale=float(scale))


def _gelu(writer: Writer, node: Node) -> None:
    writer.result("Gelu", *node.inputs, fast_gelu=node.attributes.get("approximate") == "tanh")


def _power(writer: Writer, node: Node) -> None:
    base, exponent = node.inputs
    if exponent in writer.graph.constants and math.prod(writer.shape(exponent)) == 1:
        need(writer.shape(base) == writer.shape(node.outputs[0]), "a base of the result's shape")
        writer.result("Pow", base, exponent=float(writer.scalar(1)))
    else:
        _equal_shapes(writer, node)


def _clip(writer: Writer, node: Node) -> None:
    low, high = writer.scalar(1), writer.scalar(2)
    # Caffe2's own defaults are finite, so they would clip infinities.
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    writer.result("Clip", node.inputs[0], min=low, max=high)


def _prelu(writer: Writer, node: Node) -> None:
    x, slope = node.inputs
    shape, given = writer.shape(x), writer.shape(slope)
    count = math.prod(given)
    padded = (1,) * (len(shape) - len(given)) + given
    is_first = len(shape) > 1 and count in (1, padded[1])
    need(
        is_first or (len(shape) > 1 and padded[-1] == count), "a batch, and one slope or one for each channel"
    )
    writer.result("PRelu", x, writer.reshaped(slope, (count,)), order="NCHW" if is_first else "NHWC")


def _softmax(writer: Writer, node: Node) -> None:
    rank = len(writer.shape(node.inputs[0]))
    axis = node.attributes.get("axis", -1) % rank
    if axis == rank - 1:
        writer.result("Softmax", *node.inputs, axis=axis)
        return
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    normalised = writer.step("Softmax", writer.step("Transpose", *node.inputs, axes=swap), axis=rank - 1)
    writer.result("Transpose", normalised, axes=swap)


def _reduce(writer: Writer, node: Node) -> None:
    rank, axes = len(writer.shape(node.inputs[0])), writer.value(1, [])
    need(rank and (axes or not node.attributes.get("noop_with_empty_axes")), "an axis to reduce")
    axes = sorted(axis % rank for axis in axes or range(rank))
    writer.result(node.op, node.inputs[0], axes=axes, keepdims=node.attributes.get("keepdims", 1))


def _matmul(writer: Writer, node: Node) -> None:
    ranks = {len(writer.shape(name)) for name in node.inputs}
    need(ranks != {1}, "an operand that is not a vector")
    if ranks == {2}:
        writer.result("MatMul", *node.inputs)
    else:
        writer.result("BatchMatMul", *node.inputs, broadcast=1)


def _gemm(writer: Writer, node: Node) -> None:
    """Any Gemm that is not an FC has been taken apart."""
    a, b, c = (*node.inputs, "")[:3]
    need(len(writer.shape(a)) == 2, "a matrix as its first operand")
    rows = writer.step("Transpose", a, axes=[1, 0]) if node.attributes.get("transA") else a
    bias = writer.reshaped(c, writer.shape(node.outputs[0])[1:])
    writer.result("FC" if node.attributes.get("transB") else "FCTransposed", rows, b, bias)


def window_arguments(writer: Writer, node: Node, kernel: tuple[int, ...]) -> dict[str, Any]:
    placing = ("strides", "dilations", "pads", "auto_pad", "ceil_mode")
    given = {name: node.attributes[name] for name in placing if name in node.attributes}
    windows = place_windows(writer.shape(node.inputs[0])[2:], kernel, **given)
    need(len(kernel) <= 3 and not any(windows.overhang), "at most three spatial axes, and no partial window")
    pads = windows.before + windows.after
    if is_pool := "Pool" in node.op:
        need(set(windows.dilations) == {1}, "no dilation")
        need(all(pad < size for pad, size in zip(pads, kernel * 2, strict=True)), "pads within the kernel")
    dilations = None if is_pool else windows.dilations
    return {
        "kernels": kernel,
        "strides": windows.strides,
        "pads": pads,
        "dilations": dilations,
        "order": "NCHW",
    }


def _convolution(writer: Writer, node: Node) -> None:
    arguments = window_arguments(writer, node, writer.shape(node.inputs[1])[2:])
    writer.result("Conv", *filter(None, node.inputs), group=node.attributes.get("group", 1), **arguments)


def _transposed_convolution(writer: Writer, node: Node) -> None:
    attributes, kernel = node.attributes, writer.shape(node.inputs[1])[2:]
    need(len(kernel) == 2 and set(attributes.get("dilations") or [1]) == {1}, "two spatial axes, undilated")
    need(
        attributes.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in attributes, "explicit pads"
    )
    arguments = {name: attributes.get(name) for name in ("strides", "pads", "group")}
    adjustments = attributes.get("output_padding")
    writer.result("ConvTranspose", *filter(None, node.inputs), kernels=kernel, adjs=adjustments, **arguments)


def _pool(writer: Writer, node: Node) -> None:
    arguments = window_arguments(writer, node, tuple(node.attributes["kernel_shape"]))
    writer.result(
        node.op, *node.inputs, count_include_pad=node.attributes.get("count_include_pad"), **arguments
    )


def _global_pool(writer: Writer, node: Node) -> None:
    need(3 <= len(writer.shape(node.inputs[0])) <= 5, "one to three spatial axes")
    writer.result(node.op.removeprefix("Global"), *node.inputs, global_pooling=1, order="NCHW")


def _per_channel(op_type: str, writer: Writer, node: Node, **arguments: Any) -> None:
    need(
        len(writer.shape(node.inputs[0])) > 1 and not node.attributes.get("training_mode"),
        "inference on channels",
    )
    epsilon = float(node.attributes.get("epsilon", 1e-5))
    group = node.attributes.get("num_groups")
    writer.result(op_type, *node.inputs, epsilon=epsilon, order="NCHW", group=group, **arguments)


def _layer_normalisation(writer: Writer, node: Node) -> None:
    x, scale, bias = node.inputs[0], node.inputs[1], writer.input(2)
    shape = writer.shape(x)
    axis = node.attributes.get("axis", -1) % len(shape)
    row = shape[axis:]
    given = [name for name in (scale, bias) if name]
    need(
        len(shape) > 1 and all(writer.shape(name)[-len(row) :] == row for name in given),
        "a full scale and bias",
    )
    need(
        all(math.prod(writer.shape(name)) == math.prod(row) for name in given),
        "one scale and bias for all rows",
    )
    affine = [writer.reshaped(name, row) for name in given]
    if not bias:
        affine.append(writer.constant("zeros", np.zeros(row, writer.graph.types[x].dtype)))
    y, mean, inverse = (*node.outputs, "", "")[:3]
    outputs = [y, writer.temporary("mean"), writer.temporary("std")]
    epsilon = float(node.attributes.get("epsilon", 1e-5))
    writer.add("LayerNorm", [x, *affine], outputs, axis=axis, epsilon=epsilon, elementwise_affine=1)
    if mean:
        writer.reshape(outputs[1], writer.shape(mean), into=mean)
    if inverse:
        writer.reshape(writer.step("Reciprocal", outputs[2]), writer.shape(inverse), into=inverse)


EXPORTERS: dict[str, Exporter] = {
    **{op: _renamed(name) for op, name in (UNARY | BINARY).items()},
    **dict.fromkeys((*VARIADIC, "Where"), _equal_shapes),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), _global_pool),
    "LeakyRelu": _renamed("LeakyRelu", alpha=0.01),
    "Elu": _renamed("Elu", alpha=1),
    "HardSigmoid": _renamed("HardSigmoid", alpha=0.2, beta=0.5),
    "Swish": _swish,
    "IsNaN": lambda writer, node: writer.result(
        "Cast", writer.step("IsNaN", *node.inputs), to=TensorProto.BOOL
    ),
    "Selu": _selu,
    "Gelu": _gelu,
    "Pow": _power,
    "Clip": _clip,
    "PRelu": _prelu,
    "Softmax": _softmax,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "BatchNormalization": partial(_per_channel, "SpatialBN", is_test=1),
    "InstanceNormalization": partial(_per_channel, "InstanceNorm"),
    "GroupNormalization": partial(_per_channel, "GroupNorm", is_test=1),
    "LayerNormalization": _layer_normalisation,
}
