"""Glow's merging of an operator into the weights of the one before it."""

from dataclasses import replace

import numpy as np

from fakelowp.graph.model import Node
from fakelowp.graph.rewrites.editor import Editor, operand_orders, optional_input, row_shape
from fakelowp.profiles.formats import format_of


def fold_batch_norm(editor: Editor, node: Node) -> Node:
    """Conv, then BatchNormalization.

    A = scale · (1 / √(variance + epsilon));  W′ = W · A;  b′ = b · A + (bias − mean · A)
    """
    if node.op != "BatchNormalization" or node.attributes.get("training_mode") or any(node.outputs[1:]):
        return node
    x, scale, bias, mean, variance = node.inputs
    conv = editor.private_producer(x, "Conv")
    if not conv or not _has_constant_parameters(editor, conv) or not _has_constant_parameters(editor, node):
        return node
    shape = editor.shape(x)
    if shape is None or any(editor.shape(name) != shape[1:2] for name in node.inputs[1:]):
        return node

    def step(role: str, op: str, *inputs: str) -> str:
        return editor.compute(f"{node.name}/{role}", op, *inputs)

    epsilon = editor.constant(
        f"{node.name}/epsilon", np.array(node.attributes.get("epsilon", 1e-5), np.float32)
    )
    deviation = step("deviation", "Sqrt", step("var_plus_eps", "Add", variance, epsilon))
    factor = step("factor", "Mul", scale, step("inverse_deviation", "Reciprocal", deviation))
    shift = step("shift", "Sub", bias, step("scaled_mean", "Mul", mean, factor))
    weight, conv_bias = _scaled(editor, node, conv, "Mul", factor, len(shape))
    editor.remove(conv)
    inputs = (conv.inputs[0], weight, step("bias", "Add", conv_bias, shift))
    return replace(conv, inputs=inputs, outputs=node.outputs[:1])


def fold_scale_and_shift(editor: Editor, node: Node) -> Node:
    """Arithmetic with a constant for each channel (for a layer norm, each place in a row)."""
    if node.op not in ("Add", "Sub", "Mul", "Div"):
        return node
    for data, operand in operand_orders(node):
        if editor.is_constant(operand):
            merged = _into_channels(editor, node, data, operand) or _into_rows(editor, node, data, operand)
            if merged:
                return merged
    return node


def matmul_add_to_gemm(editor: Editor, node: Node) -> Node:
    """MatMul, then Add of what amounts to one row."""
    if node.op != "Add":
        return node
    for data, addend in operand_orders(node):
        matmul = editor.private_producer(data, "MatMul")
        if not matmul or any(len(editor.shape(name) or ()) != 2 for name in matmul.inputs):
            continue
        shape, dtype = editor.shape(data), editor.type(data).dtype
        if shape is None or editor.shape(node.outputs[0]) != shape or not format_of(dtype):
            continue
        if shape[0] == 1 or (editor.is_constant(addend) and _varies_only_along(editor, addend, 1, rank=2)):
            editor.remove(matmul)
            return replace(matmul, op="Gemm", inputs=(*matmul.inputs, addend), outputs=node.outputs)
    return node


def _into_channels(editor: Editor, node: Node, data: str, operand: str) -> Node | None:
    transpose = editor.private_producer(data, "Transpose")  # as after an NHWC operator
    producer = editor.private_producer(
        transpose.inputs[0] if transpose else data, "Conv", "BatchNormalization"
    )
    if (
        not producer
        or producer.attributes.get("training_mode")
        or not _has_constant_parameters(editor, producer)
    ):
        return None
    shape = editor.shape(data)
    if shape is None or len(shape) < 2 or editor.shape(node.outputs[0]) != shape:
        return None
    rank = len(shape)
    axis = tuple(transpose.attributes.get("perm") or range(rank)[::-1]).index(1) if transpose else 1
    if not _varies_only_along(editor, operand, axis, rank):
        return None
    if operand in editor.graph.constants:
        vector = editor.constant(f"{node.name}/operand", _line(editor.graph.constants[operand], axis, rank))
    else:
        vector = editor.reshape(f"{node.name}/operand", operand, -1)
    if node.op in ("Mul", "Div"):
        weight, bias = _scaled(editor, node, producer, node.op, vector, rank)
    else:
        weight = producer.inputs[1]
        bias = editor.compute(f"{node.name}/bias", node.op, _bias(editor, producer), vector)
    merged = replace(producer, inputs=(producer.inputs[0], weight, bias, *producer.inputs[3:]))
    editor.remove(producer)
    if not transpose:
        return replace(merged, outputs=node.outputs)
    editor.remove(transpose)
    editor.append(merged)
    return replace(transpose, outputs=node.outputs)


def _into_rows(editor: Editor, node: Node, data: str, operand: str) -> Node | None:
    norm = editor.private_producer(data, "LayerNorm", "LayerNormalization")
    if not norm or node.op not in ("Add", "Mul") or not _has_constant_parameters(editor, norm):
        return None
    row, dtype = row_shape(editor, norm, operand), editor.type(operand).dtype
    if row is None or dtype is None:
        return None

    def parameter(position: int, role: str, absent: float) -> str:
        given = optional_input(norm, position)
        if not given:
            return editor.constant(f"{node.name}/old_{role}", np.full(row, absent, dtype))
        is_flat = norm.op == "LayerNorm"  # only the size of Caffe2's parameters is fixed
        return editor.reshape(f"{node.name}/old_{role}", given, *row) if is_flat else given

    operand = editor.reshape(f"{node.name}/operand", operand, *row)
    gamma = parameter(1, "gamma", 1)
    if node.op == "Mul":
        gamma = editor.compute(f"{node.name}/gamma", "Mul", gamma, operand)
    beta = editor.compute(f"{node.name}/beta", node.op, parameter(2, "beta", 0), operand)
    editor.remove(norm)
    return replace(norm, inputs=(norm.inputs[0], gamma, beta), outputs=(*node.outputs, *norm.outputs[1:]))


def _has_constant_parameters(editor: Editor, node: Node) -> bool:
    if node.op == "Conv" and not optional_input(node, 2) and _filter_count(editor, node) is None:
        return False  # there is no telling how many zeros its bias has
    return all(editor.is_constant(name) for name in node.inputs[1:] if name)


def _scaled(editor: Editor, node: Node, producer: Node, op: str, vector: str, rank: int) -> tuple[str, str]:
    """The producer's filter (or scale) and bias, each multiplied or divided by `vector`."""
    column = vector
    if producer.op == "Conv":
        column = editor.reshape(f"{node.name}/per_filter", vector, -1, *[1] * (rank - 1))
    return (
        editor.compute(f"{node.name}/weight", op, producer.inputs[1], column),
        editor.compute(f"{node.name}/scaled_bias", op, _bias(editor, producer), vector),
    )


def _bias(editor: Editor, producer: Node) -> str:
    """A Conv without a bias counts as having zeros."""
    if given := optional_input(producer, 2):
        return given
    zeros = np.zeros(_filter_count(editor, producer) or 0, editor.type(producer.inputs[1]).dtype)
    return editor.constant(f"{producer.name}/zeros", zeros)


def _filter_count(editor: Editor, conv: Node) -> int | None:
    count = (editor.shape(conv.inputs[1]) or [None])[0]
    return count if isinstance(count, int) else None


def _varies_only_along(editor: Editor, name: str, axis: int, rank: int) -> bool:
    """Whether a constant, broadcast to `rank`, has one value for each index of `axis`."""
    shape = editor.shape(name)
    if shape is None or len(shape) > rank or 0 in shape:
        return False
    if all(size == 1 for place, size in enumerate(shape, rank - len(shape)) if place != axis):
        return True
    array = editor.graph.constants.get(name)
    if array is None:
        return False
    spread = _line(array, axis, rank).reshape(-1, *[1] * (rank - 1 - axis))
    return bool((array == spread).all())


def _line(array: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """The values along `axis` at index 0 of every other axis."""
    padded = array.reshape((1,) * (rank - array.ndim) + array.shape)
    return padded[tuple(slice(None) if place == axis else 0 for place in range(rank))]
