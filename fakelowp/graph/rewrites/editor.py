"""A graph that is being rebuilt node by node, in topological order."""

from collections import Counter
from dataclasses import replace

import numpy as np

from fakelowp.graph.model import Graph, Node, TensorType
from fakelowp.graph.precision import is_mixed

FP32_PIN = "fp32,fma=false"


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.folded: set[str] = set()  # constants that were computed in fp32 and are not yet rounded
        self._nodes: dict[Node, None] = {}
        self._producers: dict[str, Node] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._made: set[str] = set()
        self._redirections: dict[str, str] = {}
        self._renamed_from: dict[str, str] = {}
        self._extra_uses: Counter[str] = Counter()

    def finish(self) -> Graph:
        nodes = tuple(self._nodes)
        if nodes == self.graph.nodes:
            return self.graph
        constants = {**self.graph.constants, **self._constants}
        # A new fp32 constant must not make a half graph look mixed.
        return replace(self.graph, nodes=nodes, constants=constants, mixed=is_mixed(self.graph))

    def append(self, node: Node) -> None:
        self._nodes[node] = None
        self._producers.update(dict.fromkeys(node.outputs, node))

    def remove(self, *nodes: Node) -> None:
        for node in nodes:
            del self._nodes[node]

    def redirect(self, name: str, source: str) -> None:
        """Later nodes read `source` in place of `name`."""
        self._redirections[name] = source
        self._extra_uses[source] += self.graph.uses[name] - 1

    def redirected(self, node: Node) -> Node:
        if self._redirections.keys().isdisjoint(node.inputs):
            return node
        return replace(node, inputs=tuple(self._redirections.get(name, name) for name in node.inputs))

    def private_producer(self, name: str, *ops: str) -> Node | None:
        """The unpinned node, one of `ops`, that makes `name` for a single reader.

        No node may read its other outputs, since merging moves it down to that reader.
        """
        node = self._producers.get(name)
        if not node or node.op not in ops or node.pinned or node.domain or node.outputs[0] != name:
            return None
        graph = self.graph
        if graph.uses[name] + self._extra_uses[name] != 1:
            return None
        return (
            None if any(graph.uses[other] > (other in graph.outputs) for other in node.outputs[1:]) else node
        )

    def is_constant(self, name: str) -> bool:
        return name in self._made or name in self.graph.constant_names

    def type(self, name: str) -> TensorType:
        return self.graph.types.get(self._renamed_from.get(name, name), TensorType())

    def shape(self, name: str) -> tuple[int | str | None, ...] | None:
        return self.type(name).shape

    def constant_name(self, name: str, like: str = "") -> str:
        """An unused name for a new constant, which has the type of the tensor `like`."""
        graph = self.graph
        while any(name in taken for taken in (self._made, graph.producers, graph.constants, graph.inputs)):
            name += "_"
        self._made.add(name)
        if like:
            self._renamed_from[name] = like
        return name

    def constant(self, name: str, array: np.ndarray) -> str:
        name = self.constant_name(name)
        self._constants[name] = array
        return name

    def compute(self, name: str, op: str, *inputs: str) -> str:
        """A new constant: the result of `op` in fp32."""
        name = self.constant_name(name)
        self.append(Node(op, inputs, (name,), pinned=FP32_PIN))
        return name

    def reshape(self, name: str, source: str, *shape: int) -> str:
        return self.compute(
            name, "Reshape", source, self.constant(f"{name}/shape", np.array(shape, np.int64))
        )


def operand_orders(node: Node) -> list[tuple[str, str]]:
    """The ways to read a binary node as (data, parameter)."""
    first, second = node.inputs
    return [(first, second), (second, first)] if node.op in ("Add", "Mul") else [(first, second)]


def optional_input(node: Node, position: int) -> str:
    return node.inputs[position] if position < len(node.inputs) else ""


def row_shape(editor: Editor, layer_norm: Node, parameter: str) -> tuple[int, ...] | None:
    """The shape of a layer norm's rows, if `parameter` has one value for each place in a row."""
    data, given = editor.shape(layer_norm.outputs[0]), editor.shape(parameter)
    if data is None or given is None:
        return None
    row = data[layer_norm.attributes.get("axis", 1 if layer_norm.op == "LayerNorm" else -1) :]
    sizes = tuple(size for size in row if isinstance(size, int))
    padded = (1,) * (len(data) - len(given)) + given
    return sizes if padded == (1,) * (len(data) - len(row)) + sizes else None
