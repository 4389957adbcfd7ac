"""Graphs and types as data that a worker's channel can carry."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fakelowp.graph import Graph, Node, TensorType

Message = dict[str, Any]


def types_to_message(types: Mapping[str, TensorType]) -> Message:
    return {
        name: (None if type.dtype is None else type.dtype.name, type.shape) for name, type in types.items()
    }


def types_from_message(message: Message) -> dict[str, TensorType]:
    return {name: TensorType(dtype and np.dtype(dtype), shape) for name, (dtype, shape) in message.items()}


def graph_to_message(graph: Graph) -> Message:
    return _fields(graph) | {
        "nodes": [_fields(node.with_subgraphs(graph_to_message)) for node in graph.nodes],
        "inputs": types_to_message(graph.inputs),
        "sources": (),  # a worker has no use for the files that the graph came from
    }


def graph_from_message(message: Message) -> Graph:
    def decoded(attributes: Message) -> Message:
        return {name: graph_from_message(x) if isinstance(x, dict) else x for name, x in attributes.items()}

    nodes = tuple(Node(**node | {"attributes": decoded(node["attributes"])}) for node in message["nodes"])
    return replace(Graph(**message), nodes=nodes, inputs=types_from_message(message["inputs"]))


def _fields(record: Graph | Node) -> Message:
    return {field.name: getattr(record, field.name) for field in fields(record)}
