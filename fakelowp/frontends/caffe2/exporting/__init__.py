"""A graph as a Caffe2 net, for real Caffe2 and for ONNXIFI libraries."""

from dataclasses import replace

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.exporting import computing, moving, own
from fakelowp.frontends.caffe2.exporting.writer import Writer
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.builder import Builder
from fakelowp.graph.inference import static_shape

EXPORTERS = {**computing.EXPORTERS, **moving.EXPORTERS, **own.EXPORTERS}


def net_from_graph(graph: Graph) -> tuple[NetDef, Tensors]:
    """The net and its weights. Raises Unsupported for a node that Caffe2 cannot express.

    Tensors keep their names as blobs. The scale and zero point of an Int8 blob `q` are not blobs: they are
    the weights (or the graph's inputs) `q.scale` and `q.zero_point`. The graph's shapes must be known.
    """
    writer = Writer(with_gemms_as_sent(graph))
    for node in writer.graph.nodes:
        try:
            if node.domain or node.op not in EXPORTERS:
                raise Unsupported("there is no such operator")
            if node.pinned:
                raise Unsupported("its arithmetic is pinned")
            writer.node = node
            EXPORTERS[node.op](writer, node)
            if not writer.written.issuperset(filter(None, node.outputs)):
                raise Unsupported("the operator has fewer outputs")
        except Unsupported as error:
            raise Unsupported(f"Caffe2 cannot express {node}: {error}") from None
    return writer.finish()


def with_gemms_as_sent(graph: Graph) -> Graph:
    """Caffe2 has only FC. Any other Gemm becomes MatMul, Mul and Add, which round in other places."""
    parts = {node: part for node in graph.nodes if (part := _taken_apart(node, graph))}
    if not parts:
        return graph
    nodes = tuple(each for node in graph.nodes for each in (parts[node].nodes if node in parts else [node]))
    factors = {name: array for part in parts.values() for name, array in part.constants.items()}
    return replace(graph, nodes=nodes, constants={**graph.constants, **factors})


def _taken_apart(node: Node, graph: Graph) -> Builder | None:
    if node.op != "Gemm" or node.domain or node.pinned:
        return None
    (x, w, c), given, result = (*node.inputs, "")[:3], node.settings, graph.types[node.outputs[0]]
    shape, bias = static_shape(result), static_shape(graph.types[c]) if c else ()
    if shape is None or bias is None or len(shape) != 2:
        return None
    if c and given["alpha"] == given["beta"] == 1 and bias in (shape[1:], (1, shape[1])):
        return None
    b = Builder(node.name, node, lambda what, name: getattr(graph.types[name], what))

    # Glow aborts if it must broadcast between equal ranks. So factors are a whole row, and C is tiled.
    def scaled(name: str, factor: float, shape: tuple[int, ...]) -> str:
        return name if factor == 1 else b("Mul", name, b.constant(np.full(shape[-1:], factor, result.dtype)))

    operands = (
        b("Transpose", name) if given[f"trans{side}"] else name for name, side in ((x, "A"), (w, "B"))
    )
    y = scaled(b("MatMul", *operands, step="product"), given["alpha"], shape)
    if c and given["beta"]:
        if len(bias) == 2 and bias != shape:
            c, bias = b("Tile", c, np.where(np.equal(bias, 1), shape, 1).tolist()), shape
        b("Add", y, scaled(c, given["beta"], bias))
    b.nodes[-1] = replace(b.nodes[-1], outputs=node.outputs, name=node.name)
    return b
