"""What Glow does to a graph as it loads it."""

from dataclasses import replace

import numpy as np

from fakelowp.graph.model import Node
from fakelowp.graph.movement import MOVES
from fakelowp.graph.rewrites.editor import Editor
from fakelowp.profiles.formats import format_of

_GLOW_DEFAULTS: dict[str, dict[str, float]] = {
    "LayerNorm": {"epsilon": float(np.float32(1e-3))},
    "AveragePool": {"count_include_pad": 1},
}

# Glow quantises a constant only after it has rounded it.
_NEVER_FOLDED = ("Cast", "CastLike", "Int8Quantize")
# Glow folds by running its own operators without fp16.
_FOLDING_PIN = "glow,format=fp32,fma=false,sparse_lengths=glow_wide_scale"


def glow_defaults(editor: Editor, node: Node) -> Node:
    """Where a Caffe2 net leaves these attributes out, Glow assumes other values than Caffe2 does."""
    defaults = _GLOW_DEFAULTS.get(node.op, {})
    if defaults.keys() <= node.attributes.keys():
        return node
    return replace(node, attributes={**defaults, **node.attributes})


def fold_constants(editor: Editor, node: Node) -> Node | None:
    """An operator on constants alone runs in fp32, and only its result is rounded."""
    if node.op in _NEVER_FOLDED:
        return node
    if not any(map(editor.is_constant, node.outputs)):
        return _reading_rounded(editor, node) if node.op in MOVES else node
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
