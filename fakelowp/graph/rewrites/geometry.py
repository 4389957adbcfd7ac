"""Keeps the floats that decide a shape out of the narrow format."""

from collections import Counter
from dataclasses import replace

from fakelowp.graph.model import Graph
from fakelowp.graph.precision import float_formats, is_mixed
from fakelowp.graph.rewrites.editor import FP32_PIN
from fakelowp.profiles.formats import FP32


def with_wide_geometry(graph: Graph) -> Graph:
    """Pins to fp32 each Range, and the nodes that only work out its inputs or a Resize's geometry.

    In fp16, a scale of 0.1 would make 9 pixels of 100, and a range up to 2049 would end a step early.
    """
    reads = Counter(name for node in graph.nodes if node.op == "Resize" for name in node.inputs[1:] if name)
    has_range = any(node.op == "Range" for node in graph.nodes)
    if not (reads or has_range) or is_mixed(graph) or float_formats(graph) != {FP32}:
        return graph
    pinned = {}
    for node in reversed(graph.nodes):
        is_read = any(reads[name] for name in node.outputs)
        serves_only_that = is_read and all(reads[name] == graph.uses[name] for name in node.outputs)
        decides_a_shape = serves_only_that or node.op == "Range"
        if decides_a_shape and not (node.pinned or node.domain or node.op in ("Shape", "Size")):
            pinned[node] = replace(node, pinned=FP32_PIN)
            reads.update(filter(None, node.inputs))
    return replace(graph, nodes=tuple(pinned.get(node, node) for node in graph.nodes)) if pinned else graph
