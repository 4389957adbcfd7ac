"""Changes of a graph's types, and Glow's folding of constants, which moves and casts have to know of."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fakelowp.graph import Node
from fakelowp.graph.rewrites import Editor, rewrites
from fakelowp.profiles.formats import format_of
from fakelowp.records import Trait

# Glow quantises a constant only after it has rounded it.
_NEVER_FOLDED = ("Cast", "CastLike", "Int8Quantize")
# Glow folds by running its own operators without fp16.
_FOLDING_PIN = "glow,format=fp32,fma=false,sparse_lengths=glow_wide_scale"


def cast_node(source: str, result: str, dtype: np.dtype, name: str = "") -> Node:
    from onnx.helper import np_dtype_to_tensor_dtype

    return Node("Cast", (source,), (result,), {"to": np_dtype_to_tensor_dtype(dtype)}, name)


def without_cast(node: Node) -> Node:
    return replace(node, op="Identity", inputs=node.inputs[:1], attributes={})


def making(node: Node, dtype: np.dtype, convert: Callable[[np.ndarray, np.dtype], np.ndarray]) -> Node:
    """A cast or a fill, changed to give this type."""
    if node.op == "ConstantOfShape":
        return replace(node, attributes={"value": convert(node.attributes.get("value", np.zeros(1)), dtype)})
    to = cast_node("", "", dtype).attributes
    if node.operator.typed_by:
        return replace(node, attributes={**node.attributes, node.operator.typed_by: to["to"]})
    return replace(node, op="Cast", inputs=node.inputs[:1], attributes={**node.attributes, **to})


@rewrites("fold_constants")
def fold_constants(editor: Editor, node: Node) -> Node | None:
    """An operator on constants alone runs in fp32, and only its result is rounded."""
    if node.op in _NEVER_FOLDED:
        return node
    if not any(map(editor.is_constant, node.outputs)):
        return _reading_rounded(editor, node) if node.has(Trait.MOVES) else node
    visible = [name for name in node.outputs if name in editor.graph.outputs]
    wide = {name: editor.constant_name(f"{name}/fp32", like=name) for name in visible}
    outputs = tuple(wide.get(name, name) for name in node.outputs)
    editor.append(replace(node, outputs=outputs, pinned=_FOLDING_PIN))
    editor.folded.update(filter(None, outputs))
    for name, source in wide.items():
        editor.redirect(name, source)
        editor.append(_rounding(source, name))
    return None


def _reading_rounded(editor: Editor, move: Node) -> Node:
    """Other operators round what they read, but a move passes computed values on untouched."""
    rounded = {}
    for name in dict.fromkeys(move.inputs):
        if name in editor.folded and ((dtype := editor.type(name).dtype) is None or format_of(dtype)):
            rounded[name] = editor.constant_name(f"{name}/rounded", like=name)
            editor.append(_rounding(name, rounded[name]))
    return replace(move, inputs=tuple(rounded.get(name, name) for name in move.inputs)) if rounded else move


def _rounding(source: str, result: str) -> Node:
    return Node("CastLike", (source, source), (result,))
