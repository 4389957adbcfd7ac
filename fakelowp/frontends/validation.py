"""Puts a file's nodes in order, and refuses those that are not a well-formed graph."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.graph import Graph, Node
from fakelowp.graph.nodes import nested
from fakelowp.graph.schemas import attribute_types, node_proto, schema_of, tensor_proto, type_proto

_SMALL = 64  # elements: enough for any shape, pads or list of axes
_PYTHON_TYPES: dict[int, type] = {
    AttributeProto.FLOAT: float,
    AttributeProto.INT: int,
    AttributeProto.STRING: str,
    AttributeProto.TENSOR: np.ndarray,
    AttributeProto.GRAPH: Graph,
}
_LISTS: dict[int, type] = {
    AttributeProto.FLOATS: float,
    AttributeProto.INTS: int,
    AttributeProto.STRINGS: str,
}


def in_topological_order(nodes: Sequence[Node], given: Collection[str], outputs: Sequence[str]) -> list[Node]:
    """Nodes that are already in order stay as they are."""
    writers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in writers or name in given:
                raise Error(f"{node} writes the tensor {name!r}, which already has a value")
            writers[name] = node
    for name in outputs:
        if name not in writers and name not in given:
            raise Error(f"nothing computes the output {name!r}")
    readers, waiting = defaultdict(list), [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in filter(None, node.inputs):
            if name in writers:
                readers[name].append(index)
                waiting[index] += 1
            elif name not in given:
                raise Error(f"{node} reads the tensor {name!r}, which nothing computes")
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for name in ordered[-1].outputs:
            for index in readers[name]:
                waiting[index] -= 1
                if not waiting[index]:
                    heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        raise Error(f"the graph has a cycle through {_on_a_cycle(nodes, set(ordered), writers)}")
    return ordered


def _on_a_cycle(nodes: Sequence[Node], placed: set[Node], writers: dict[str, Node]) -> Node:
    node, seen = next(node for node in nodes if node not in placed), set()
    while node not in seen:
        seen.add(node)
        node = next(writers[name] for name in node.inputs if name in writers and writers[name] not in placed)
    return node


def with_unique_names(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The second node called `add` becomes `add#2`. Those in subgraphs come after the others."""
    taken, counts = {node.name for node in nested(nodes)}, Counter[str]()

    def named(node: Node) -> Node:
        counts[name := node.name] += 1
        while counts[name] > 1 and f"{name}#{counts[name]}" in taken:
            counts[name] += 1
        return node if counts[name] == 1 else replace(node, name=f"{name}#{counts[name]}")

    def all_named(nodes: Sequence[Node]) -> tuple[Node, ...]:
        outer = [*map(named, nodes)]
        return tuple(node.with_subgraphs(lambda g: replace(g, nodes=all_named(g.nodes))) for node in outer)

    return all_named(nodes)


@cache
def _required(op: str) -> tuple[list[int], list[str]]:
    """The positions of the inputs, and the names of the attributes, that cannot be left out."""
    schema = schema_of(op)
    assert schema
    optional = OpSchema.FormalParameterOption.Optional
    positions = [position for position, each in enumerate(schema.inputs) if each.option != optional]
    return positions, [name for name, each in schema.attributes.items() if each.required]


def check_signature(node: Node) -> None:
    """Holds one of ONNX's own operators to its schema."""
    if not (node.domain + node.op).isprintable():
        raise Error(f"{node.op!r} in the domain {node.domain!r} is not a name for an operator")
    schema = None if node.domain else schema_of(node.op)
    if not schema:
        return
    positions, names = _required(node.op)
    if len(node.inputs) > schema.max_input or not 0 < len(node.outputs) <= schema.max_output:
        raise Error(f"{node} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    for position in positions:
        if not any(node.inputs[position : position + 1]):
            raise Error(f"{node} lacks its input {schema.inputs[position].name!r}")
    for name in names:
        if name not in node.attributes:
            raise Error(f"{node} lacks its attribute {name!r}")
    kinds = attribute_types(node.op)
    for name, value in node.attributes.items():
        if name not in kinds:
            raise unknown("attribute", name, kinds, str(node))
        if kinds[name] in _LISTS:
            fits = isinstance(value, tuple) and all(isinstance(each, _LISTS[kinds[name]]) for each in value)
        else:
            fits = isinstance(value, _PYTHON_TYPES.get(kinds[name], ()))
        if not fits:
            kind = AttributeProto.AttributeType.Name(kinds[name]).lower()
            raise Error(f"the attribute {name!r} of {node} must be of type {kind}")


def check_subgraphs(node: Node) -> None:
    """Each has the node's inputs and outputs, less an If's condition and plus a Loop's."""
    if not node.operator.control:
        raise Unsupported(f"{node} has a subgraph, which only If, Loop and Scan may have")
    wanted = len(node.inputs) - (node.op == "If"), len(node.outputs) + (node.op == "Loop")
    for name, graph in node.subgraphs.items():
        if (len(graph.inputs), len(graph.outputs)) != wanted:
            raise Error(
                f"the {name} of {node} must have {wanted[0] - node.captures} inputs and {wanted[1]} outputs, "
                f"not {len(graph.inputs) - node.captures} and {len(graph.outputs)}"
            )


def require_valid(graph: Graph) -> None:
    """Raises if the graph is from an ONNX model that breaks ONNX's rules for types and shapes.

    The engines run some such models, so this is asked only before another backend would be blamed.
    """
    if graph.opset is None:
        return
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            require_valid(replace(subgraph, opset=graph.opset))
        schema = None if node.domain or node.subgraphs else schema_of(node.op)
        types = {name: graph.types[name] for name in node.inputs if name}
        if not schema or any(type.dtype is None for type in types.values()):
            continue
        protos = {name: type_proto(type) for name, type in types.items()}
        small = {name: graph.constants[name] for name in types if name in graph.constants}
        values = {name: tensor_proto(array) for name, array in small.items() if array.size <= _SMALL}
        try:
            onnx.shape_inference.infer_node_outputs(schema, node_proto(node), protos, values)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
            reads = ", ".join(f"{name!r} ({type.dtype})" for name, type in types.items())
            cause = " ".join(str(error).split())
            raise Error(f"the model is invalid: {node} reads {reads}, and ONNX says: {cause}") from None
