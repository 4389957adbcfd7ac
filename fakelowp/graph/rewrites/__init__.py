"""The rewrites that a profile asks for. Each changes which roundings happen, and so the bits.

A rewrite never computes. New weights are nodes pinned to fp32, which each engine evaluates itself.
"""

from collections.abc import Callable

from fakelowp.graph.model import Graph, Node
from fakelowp.graph.rewrites import folding, fusing, loading
from fakelowp.graph.rewrites.editor import Editor
from fakelowp.graph.rewrites.geometry import with_wide_geometry
from fakelowp.operators import REWRITES
from fakelowp.profiles import Profile

# A rule sees each unpinned node once, after its producers. It returns what takes the node's place:
# the node itself if it does not match, or None if the node is gone.
Rule = Callable[[Editor, Node], Node | None]

_RULES: dict[str, Rule] = {
    "glow_defaults": loading.glow_defaults,
    "fold_constants": loading.fold_constants,
    "fold_batch_norm": folding.fold_batch_norm,
    "fold_scale_and_shift": folding.fold_scale_and_shift,
    "matmul_add_to_gemm": folding.matmul_add_to_gemm,
    "cancel_quantize_pairs": fusing.cancel_quantize_pairs,
    "fuse_layer_norm_affine": fusing.fuse_layer_norm_affine,
    "fuse_int8": fusing.fuse_int8,
}


def rewrite(graph: Graph, profile: Profile) -> Graph:
    """The graph after `profile.rewrites`, with the same inputs and outputs; itself if none applies."""
    graph = with_wide_geometry(graph)  # under every profile
    rules = [_RULES[name] for name in REWRITES if name in profile.rewrites]
    if not rules:
        return graph
    editor = Editor(graph)
    for original in graph.nodes:
        node: Node | None = editor.redirected(original)
        for rule in rules:
            if node and not node.pinned and not node.domain:
                node = rule(editor, node)
        if node:
            editor.append(node)
    return editor.finish()
