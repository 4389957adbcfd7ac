"""A graph as a Caffe2 net, for real Caffe2 and for ONNXIFI libraries."""

from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.exporting import computing, moving, own
from fakelowp.frontends.caffe2.exporting.writer import Writer
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph import Graph, Tensors

EXPORTERS = {**computing.EXPORTERS, **moving.EXPORTERS, **own.EXPORTERS}


def net_from_graph(graph: Graph) -> tuple[NetDef, Tensors]:
    """The net and its weights. Raises Unsupported for a node that Caffe2 cannot express.

    Tensors keep their names as blobs. The scale and zero point of an Int8 blob `q` are not blobs: they are
    the weights (or the graph's inputs) `q.scale` and `q.zero_point`. The graph's shapes must be known.
    """
    writer = Writer(graph)
    for node in graph.nodes:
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
