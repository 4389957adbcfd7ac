"""Partitioning a model ahead of time. The result is a model too, with one node for each subgraph."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fakelowp.backends import load_backend
from fakelowp.errors import Error
from fakelowp.files import write_file
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Node
from fakelowp.graph import partition as partitioner
from fakelowp.library.subgraphs import SUBGRAPH_DOMAIN, SubgraphBackend, body_of


class PartitionedGraph(Graph):
    @property
    def subgraphs(self) -> list[Graph]:
        """What the backend accepted, in running order. Each has `.nodes`, and each of those an `.op`."""
        return [body_of(node) for node in self.nodes if node.domain == SUBGRAPH_DOMAIN]

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an ONNX file, which `load_partitioned`, `run` and `check` read."""
        write_file(Path(path), self.to_onnx().SerializeToString())


@default_flags
def partition(model: Any, backend: str, feeds: Mapping[str, Any] | None = None) -> PartitionedGraph:
    """Gives a library's subgraph backend, written `name[,option=value...]`, the parts that it accepts.

    With `feeds` the backend sees their shapes; without, only what the model declares.
    """
    from fakelowp.frontends import load_model

    taker = getattr(load_backend(backend), "backend", None)
    if not isinstance(taker, SubgraphBackend):
        raise Error(f"{backend!r} is not a library's subgraph backend in this process")
    graph, arrays = load_model(model, feeds)
    if feeds is not None:
        graph = graph.bound_to(arrays)
    cut = partitioner.cutter(graph)
    nodes: list[Node] = []
    for part in partitioner.partition(
        graph.nodes, lambda node: taker.supports(node, graph), lambda offered: taker.review(cut(offered))
    ):
        name = f"{taker.definition.name}({part.nodes[0].name})"
        nodes += [taker.node_for(cut(part.nodes), name)] if part.taken else part.nodes
    return _with_nodes(graph, tuple(nodes))


def load_partitioned(path: str | PathLike[str]) -> PartitionedGraph:
    """Reads what `save` wrote. To run it, load the backend's library too; the file never does that."""
    from fakelowp.frontends import load_model

    graph, _ = load_model(path)
    for node in graph.nodes:
        if node.domain == SUBGRAPH_DOMAIN:
            body_of(node)
    return _with_nodes(graph, graph.nodes)


def _with_nodes(graph: Graph, nodes: tuple[Node, ...]) -> PartitionedGraph:
    read = {*graph.outputs, *(name for node in nodes for name in node.inputs)}
    constants = {name: array for name, array in graph.constants.items() if name in read}
    return PartitionedGraph(nodes, graph.inputs, graph.outputs, constants, graph.name, graph.mixed)
