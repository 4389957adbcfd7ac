"""A library's subgraph backend, and the node that stands for one of its subgraphs in a stored graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fakelowp.backends import Program, load_backend
from fakelowp.backends.partitioned import Partitioned
from fakelowp.backends.protocol import Abilities
from fakelowp.errors import BackendFailure, Error, Unsupported, unknown
from fakelowp.files import check_version
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.custom import DOMAIN, Forward, Types
from fakelowp.graph.nodes import Fragment
from fakelowp.library.operator import blaming

SUBGRAPH_DOMAIN = f"{DOMAIN}.subgraph"
VERSION = 1

Options = Mapping[str, str]

_bodies: WeakKeyDictionary[Node, Graph] = WeakKeyDictionary()


@dataclass(frozen=True)
class SubgraphDefinition:
    """As a library registers it. It is also the custom operator that runs this backend's stored subgraphs."""

    name: str
    options: tuple[str, ...]
    takes: Callable[[Node, Graph, Options], bool]
    review: Callable[[Graph, Options], bool] | None
    compile: Callable[[Graph, Options], Program]

    def partitioned(self, /, fallback: str = "emulator:fp32", **options: str) -> Partitioned:
        return Partitioned(SubgraphBackend(self, options), load_backend(fallback))

    def infer(self, node: Node, types: Types) -> Sequence[TensorType]:
        body = body_of(node)
        known = {
            name: type if type and type.shape is not None else declared
            for (name, declared), type in zip(body.inputs.items(), types, strict=True)
        }
        inferred = replace(body, inputs=known).types
        return [inferred.get(name, TensorType()) for name in body.outputs]

    def instantiate(self, node: Node) -> Forward:
        body, backend = body_of(node), SubgraphBackend(self, options_of(node))
        programs: dict[tuple[TensorType, ...], Program] = {}

        def forward(*arrays: np.ndarray) -> list[np.ndarray]:
            feeds, types = dict(zip(body.inputs, arrays, strict=True)), tuple(map(TensorType.of, arrays))
            if types not in programs:
                graph = replace(body, inputs=dict(zip(feeds, types, strict=True)))
                # The file may be damaged, and the shapes or the library may have changed since it was saved.
                if not (all(backend.supports(each, graph) for each in graph.nodes) and backend.review(graph)):
                    raise Unsupported(f"{self.name} declines this subgraph on these inputs; partition again")
                programs[types] = backend.compile(graph)
            results = programs[types](feeds)
            return [results[name] for name in body.outputs]

        return forward

    def baseline_of(self, node: Node, types: Mapping[str, TensorType]) -> Fragment:
        body = body_of(node)
        outside = {
            "": "",
            **dict(zip((*body.inputs, *body.outputs), node.inputs + node.outputs, strict=True)),
        }

        def renamed(*names: str) -> tuple[str, ...]:
            return tuple(outside.get(name, f"{node.name}/{name}") for name in names)

        nodes = [
            replace(each, inputs=renamed(*each.inputs), outputs=renamed(*each.outputs)) for each in body.nodes
        ]
        return Fragment(nodes, dict(zip(renamed(*body.constants), body.constants.values(), strict=True)))


class SubgraphBackend:
    def __init__(self, definition: SubgraphDefinition, options: Options) -> None:
        for name in options:
            if name not in definition.options:
                raise unknown("option", name, [*definition.options, "fallback"], definition.name)
        self.definition, self.options = definition, options
        self.abilities = Abilities(review=self.review)
        self.name = ",".join([definition.name, *(f"{key}={value}" for key, value in options.items())])

    def supports(self, node: Node, graph: Graph) -> bool:
        with blaming(f"{self.name}, asked about {node},"):
            return node.domain != SUBGRAPH_DOMAIN and bool(self.definition.takes(node, graph, self.options))

    def review(self, graph: Graph) -> bool:
        with blaming(f"{self.name}'s review"):
            return not self.definition.review or bool(self.definition.review(graph, self.options))

    def compile(self, graph: Graph) -> Program:
        with blaming(f"compiling for {self.name}"):
            program = self.definition.compile(graph, self.options)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            with blaming(self.name):
                results = program({name: np.array(feeds[name], order="C") for name in graph.inputs})
                if missing := [name for name in graph.outputs if name not in results]:
                    raise BackendFailure(f"it gave no {missing[0]!r}")
                return {name: np.asarray(results[name]) for name in graph.outputs}

        return run

    def node_for(self, body: Graph, name: str) -> Node:
        attributes: dict[str, Any] = {
            "version": VERSION,
            "body": np.frombuffer(body.to_onnx().SerializeToString(), np.uint8),
            **{f"option.{key}": value for key, value in self.options.items()},
        }
        node = Node(self.definition.name, tuple(body.inputs), body.outputs, attributes, name, SUBGRAPH_DOMAIN)
        _bodies[node] = body
        return node


def options_of(node: Node) -> Options:
    return {
        name.removeprefix("option."): str(value)
        for name, value in node.attributes.items()
        if name.startswith("option.")
    }


def body_of(node: Node) -> Graph:
    if node not in _bodies:
        _bodies[node] = _read_body(node)
    return _bodies[node]


def _read_body(node: Node) -> Graph:
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    from fakelowp.frontends.onnx_model import from_onnx

    where = f"the subgraph {node.name!r}"
    check_version(node.attributes.get("version"), VERSION, where)
    stored = node.attributes.get("body")
    try:
        body = from_onnx(ModelProto.FromString(stored.tobytes() if isinstance(stored, np.ndarray) else b""))
    except (DecodeError, Error) as error:
        raise Error(f"{where} is damaged: {error}") from None
    wiring = [len(body.inputs), len(body.outputs)]
    if wiring != [len(node.inputs), len(node.outputs)] or not all(node.inputs) or not body.nodes:
        raise Error(f"{where} is damaged: its inputs and outputs do not match its body's")
    if any(each.domain == SUBGRAPH_DOMAIN for each in body.nodes):
        raise Error(f"{where} is damaged: it holds another subgraph")
    return body
