"""Chains of operators that a device runs as one, or not at all."""

from dataclasses import replace

from fakelowp.graph.model import Node
from fakelowp.graph.rewrites.editor import FP32_PIN, Editor, operand_orders, row_shape


def cancel_quantize_pairs(editor: Editor, node: Node) -> Node | None:
    """Glow deletes an Int8Quantize and the Int8Dequantize that follows it."""
    quantize = (
        editor.private_producer(node.inputs[0], "Int8Quantize") if node.op == "Int8Dequantize" else None
    )
    if not quantize or quantize.inputs[1:] != node.inputs[1:]:
        return node
    source, result = quantize.inputs[0], node.outputs[0]
    editor.remove(quantize)
    editor.redirect(result, source)
    if result not in editor.graph.outputs:
        return None
    return replace(node, op="Identity", inputs=(source,), attributes={}, pinned=FP32_PIN)


def fuse_layer_norm_affine(editor: Editor, node: Node) -> Node:
    """NNPI runs a plain LayerNorm, Mul and Add as one LayerNorm with gamma and beta."""
    if node.op != "Add":
        return node
    for scaled, beta in operand_orders(node):
        multiply = editor.private_producer(scaled, "Mul")
        for normalized, gamma in operand_orders(multiply) if multiply else ():
            norm = editor.private_producer(normalized, "LayerNorm")
            if not multiply or not norm or any(norm.inputs[1:]):
                continue
            if row_shape(editor, norm, gamma) is not None and row_shape(editor, norm, beta) is not None:
                editor.remove(norm, multiply)
                outputs = (*node.outputs, *norm.outputs[1:])
                return replace(norm, inputs=(norm.inputs[0], gamma, beta), outputs=outputs)
    return node


def fuse_int8(editor: Editor, node: Node) -> Node:
    """NNPI quantises within a Tanh, a LayerNorm, or a Swish of dequantised values."""
    if node.op != "Int8Quantize":
        return node
    last = editor.private_producer(node.inputs[0], "Tanh", "LayerNorm", "Swish")
    if not last:
        return node
    quantization = node.inputs[1:]
    if last.op != "Swish":
        editor.remove(last)
        inputs = (last.inputs[0], *quantization, *last.inputs[1:])
        outputs = (*node.outputs, *last.outputs[1:])
        return replace(last, op=f"{last.op}Int8Quantize", inputs=inputs, outputs=outputs)
    dequantize = editor.private_producer(last.inputs[0], "Int8Dequantize")
    if not dequantize or last.attributes.get("alpha", 1) != 1:
        return node
    editor.remove(dequantize, last)
    inputs = (*dequantize.inputs, *quantization)
    return replace(last, op="Int8Swish", inputs=inputs, outputs=node.outputs, attributes={})
