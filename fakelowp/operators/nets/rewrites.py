"""What Glow and NNPI make of chains of operators: they fold one into another's weights, or fuse them."""

from dataclasses import replace

import numpy as np

from fakelowp.graph import Node
from fakelowp.graph.rewrites import FP32_PIN, Editor, rewrites
from fakelowp.profiles.formats import format_of

_GLOW_DEFAULTS: dict[str, dict[str, float]] = {
    "LayerNorm": {"epsilon": float(np.float32(1e-3))},
    "AveragePool": {"count_include_pad": 1},
}


@rewrites("glow_defaults")
def glow_defaults(editor: Editor, node: Node) -> Node:
    """Where a Caffe2 net leaves these attributes out, Glow assumes other values than Caffe2 does."""
    defaults = _GLOW_DEFAULTS.get(node.op, {})
    if defaults.keys() <= node.attributes.keys():
        return node
    return replace(node, attributes={**defaults, **node.attributes})


@rewrites("fold_batch_norm")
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

    epsilon = editor.constant(f"{node.name}/epsilon", np.array(node.settings["epsilon"], np.float32))
    deviation = step("deviation", "Sqrt", step("var_plus_eps", "Add", variance, epsilon))
    factor = step("factor", "Mul", scale, step("inverse_deviation", "Reciprocal", deviation))
    shift = step("shift", "Sub", bias, step("scaled_mean", "Mul", mean, factor))
    weight, conv_bias = _scaled(editor, node, conv, "Mul", factor, len(shape))
    editor.remove(conv)
    inputs = (conv.inputs[0], weight, step("bias", "Add", conv_bias, shift))
    return replace(conv, inputs=inputs, outputs=node.outputs[:1])


@rewrites("fold_scale_and_shift")
def fold_scale_and_shift(editor: Editor, node: Node) -> Node:
    """Arithmetic with a constant for each channel (for a layer norm, each place in a row)."""
    if node.op not in ("Add", "Sub", "Mul", "Div"):
        return node
    for data, operand in _operand_orders(node):
        if editor.is_constant(operand):
            merged = _into_channels(editor, node, data, operand) or _into_rows(editor, node, data, operand)
            if merged:
                return merged
    return node


@rewrites("matmul_add_to_gemm")
def matmul_add_to_gemm(editor: Editor, node: Node) -> Node:
    """MatMul, then Add of what amounts to one row."""
    if node.op != "Add":
        return node
    for data, addend in _operand_orders(node):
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
    pixels = [size for place, size in enumerate(shape) if place not in (0, axis)]
    if editor.like_glow and producer.op == "Conv" and (shape[axis] == 1 or set(pixels) == {1}):
        return None
    if operand in editor.graph.constants:
        vector = editor.constant(f"{node.name}/operand", _line(editor.graph.constants[operand], axis, rank))
    else:
        vector = _reshaped(editor, f"{node.name}/operand", operand, -1)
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
    row, dtype = _row_shape(editor, norm, operand), editor.type(operand).dtype
    if row is None or dtype is None:
        return None

    def parameter(position: int, role: str, absent: float) -> str:
        given = _optional_input(norm, position)
        if not given:
            return editor.constant(f"{node.name}/old_{role}", np.full(row, absent, dtype))
        is_flat = norm.op == "LayerNorm"  # only the size of Caffe2's parameters is fixed
        return _reshaped(editor, f"{node.name}/old_{role}", given, *row) if is_flat else given

    operand = _reshaped(editor, f"{node.name}/operand", operand, *row)
    gamma = parameter(1, "gamma", 1)
    if node.op == "Mul":
        gamma = editor.compute(f"{node.name}/gamma", "Mul", gamma, operand)
    beta = parameter(2, "beta", 0)
    if node.op == "Add" or _optional_input(norm, 2):  # an absent beta stays +0, whatever the factor
        beta = editor.compute(f"{node.name}/beta", node.op, beta, operand)
    editor.remove(norm)
    return replace(norm, inputs=(norm.inputs[0], gamma, beta), outputs=(*node.outputs, *norm.outputs[1:]))


def _has_constant_parameters(editor: Editor, node: Node) -> bool:
    if node.op == "Conv" and not _optional_input(node, 2) and _filter_count(editor, node) is None:
        return False  # there is no telling how many zeros its bias has
    return all(editor.is_constant(name) for name in node.inputs[1:] if name)


def _scaled(editor: Editor, node: Node, producer: Node, op: str, vector: str, rank: int) -> tuple[str, str]:
    """The producer's filter (or scale) and bias, each multiplied or divided by `vector`."""
    column = vector
    if producer.op == "Conv":
        column = _reshaped(editor, f"{node.name}/per_filter", vector, -1, *[1] * (rank - 1))
    return (
        editor.compute(f"{node.name}/weight", op, producer.inputs[1], column),
        editor.compute(f"{node.name}/scaled_bias", op, _bias(editor, producer), vector),
    )


def _bias(editor: Editor, producer: Node) -> str:
    """A Conv without a bias counts as having zeros."""
    if given := _optional_input(producer, 2):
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


@rewrites("cancel_quantize_pairs")
def cancel_quantize_pairs(editor: Editor, node: Node) -> Node | None:
    """Glow deletes an Int8Quantize and the Int8Dequantize that follows it."""
    quantise = (
        editor.private_producer(node.inputs[0], "Int8Quantize") if node.op == "Int8Dequantize" else None
    )
    if not quantise or quantise.inputs[1:] != node.inputs[1:]:
        return node
    editor.remove(quantise)
    return _bypassed(editor, node, quantise.inputs[0])


@rewrites("drop_single_sums")
def drop_single_sums(editor: Editor, node: Node) -> Node | None:
    is_single = node.op in ("Sum", "Mean") and len(node.inputs) == 1
    return _bypassed(editor, node, node.inputs[0]) if is_single else node


def _bypassed(editor: Editor, node: Node, source: str) -> Node | None:
    """The node's result is `source`, unrounded."""
    editor.redirect(node.outputs[0], source)
    if node.outputs[0] not in editor.graph.outputs:
        return None
    return replace(node, op="Identity", inputs=(source,), attributes={}, pinned=FP32_PIN)


@rewrites("requantize_int8_fc")
def requantize_int8_fc(editor: Editor, node: Node) -> Node:
    """Int8FC and Int8Dequantize, then Int8Quantize or Relu: Glow stays in int8."""
    dequantise = node.op in ("Int8Quantize", "Relu") and editor.private_producer(
        node.inputs[0], "Int8Dequantize"
    )
    fc = dequantise and editor.private_producer(dequantise.inputs[0], "Int8FC")
    if not dequantise or not fc or dequantise.inputs[1:] != fc.inputs[6:8]:
        return node
    codes, scale, zero = dequantise.inputs
    if node.op == "Int8Quantize":
        if any(
            each.op == "Int8Dequantize" and each.inputs[0] == node.outputs[0] for each in editor.graph.nodes
        ):
            return node  # that pair is deleted instead
        editor.remove(fc, dequantise)
        inputs = (*fc.inputs[:6], *node.inputs[1:], *fc.inputs[8:])
        for_any_scale = {"engine": "DNNLOWP"}
        return replace(fc, inputs=inputs, outputs=node.outputs, attributes=for_any_scale)
    if zero not in editor.graph.constants:
        return node

    def number(role: str, value: np.generic) -> str:
        return editor.constant(f"{node.name}/{role}", np.asarray(value))

    def step(role: str, op: str, *inputs: str) -> str:
        editor.append(Node(op, inputs, (name := f"{node.name}/{role}",), pinned="glow,format=fp32"))
        return name

    # The codes above zero are spread over the whole range.
    levels = number("levels", np.float32(255 - editor.graph.constants[zero].item()))
    span = editor.compute(f"{node.name}/span", "Mul", levels, scale)
    finer = editor.compute(f"{node.name}/scale", "Div", span, number("steps", np.float32(255)))
    grid = finer, number("zero", np.int32(0))
    editor.remove(dequantise)
    values = step("values", "Int8Dequantize", step("clamped", "Int8Relu", codes, zero), scale, zero)
    return replace(node, op="Int8Dequantize", inputs=(step("codes", "Int8Quantize", values, *grid), *grid))


@rewrites("fuse_layer_norm_affine")
def fuse_layer_norm_affine(editor: Editor, node: Node) -> Node:
    """NNPI runs a plain LayerNorm, Mul and Add as one LayerNorm with gamma and beta."""
    if node.op != "Add":
        return node
    for scaled, beta in _operand_orders(node):
        multiply = editor.private_producer(scaled, "Mul")
        for normalised, gamma in _operand_orders(multiply) if multiply else ():
            norm = editor.private_producer(normalised, "LayerNorm")
            if not multiply or not norm or any(norm.inputs[1:]):
                continue
            if _row_shape(editor, norm, gamma) is not None and _row_shape(editor, norm, beta) is not None:
                editor.remove(norm, multiply)
                outputs = (*node.outputs, *norm.outputs[1:])
                return replace(norm, inputs=(norm.inputs[0], gamma, beta), outputs=outputs)
    return node


@rewrites("fuse_int8")
def fuse_int8(editor: Editor, node: Node) -> Node:
    """NNPI quantises within a Tanh, a LayerNorm, or a Swish of dequantised values."""
    if node.op != "Int8Quantize":
        return node
    last = editor.private_producer(node.inputs[0], "Tanh", "LayerNorm", "Swish")
    if not last:
        return node
    quantisation = node.inputs[1:]
    if last.op != "Swish":
        editor.remove(last)
        inputs = (last.inputs[0], *quantisation, *last.inputs[1:])
        outputs = (*node.outputs, *last.outputs[1:])
        return replace(last, op=f"{last.op}Int8Quantize", inputs=inputs, outputs=outputs)
    dequantise = editor.private_producer(last.inputs[0], "Int8Dequantize")
    if not dequantise or last.settings["alpha"] != 1:
        return node
    editor.remove(dequantise, last)
    inputs = (*dequantise.inputs, *quantisation)
    return replace(last, op="Int8Swish", inputs=inputs, outputs=node.outputs, attributes={})


def _operand_orders(node: Node) -> list[tuple[str, str]]:
    """The ways to read a binary node as (data, parameter)."""
    first, second = node.inputs
    return [(first, second), (second, first)] if node.op in ("Add", "Mul") else [(first, second)]


def _optional_input(node: Node, position: int) -> str:
    return node.inputs[position] if position < len(node.inputs) else ""


def _row_shape(editor: Editor, layer_norm: Node, parameter: str) -> tuple[int, ...] | None:
    """The shape of a layer norm's rows, if `parameter` has one value for each place in a row."""
    data, given = editor.shape(layer_norm.outputs[0]), editor.shape(parameter)
    if data is None or given is None:
        return None
    row = data[layer_norm.settings["axis"] :]
    sizes = tuple(size for size in row if isinstance(size, int))
    padded = (1,) * (len(data) - len(given)) + given
    return sizes if padded == (1,) * (len(data) - len(row)) + sizes else None


def _reshaped(editor: Editor, name: str, source: str, *shape: int) -> str:
    return editor.compute(
        name, "Reshape", source, editor.constant(f"{name}/shape", np.array(shape, np.int64))
    )
