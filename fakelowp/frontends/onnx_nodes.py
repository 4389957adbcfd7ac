"""ONNX nodes as ours, with the model's own functions inlined."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, helper

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.onnx_tensors import TensorReader, dtype_of
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.export import MODULE_KEY, PINNED_KEY
from fakelowp.graph.schemas import OWN_DOMAIN, tensor_type
from fakelowp.graph.shapes import checked_shape

MAX_NODES = 1_000_000
MAX_CALL_DEPTH = 64

_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_PLAIN = {
    *(AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING, AttributeProto.TENSOR),
    *(AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS),
}


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


@dataclass(frozen=True)
class _Scope:
    """One call of a function: what its names mean outside it."""

    caller: Node | None = None
    tensors: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""

    def tensor(self, name: str) -> str:
        return name and self.tensors.get(name, self.prefix + name)


class NodeReader:
    def __init__(self, model: onnx.ModelProto, read_tensor: TensorReader) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._read_tensor = read_tensor
        self._sizes: dict[tuple[str, str, str], int] = {}

    def __call__(self, proto: onnx.GraphProto, fed: Collection[str]) -> Graph:
        """The graph as it is written. An input with an initializer is a constant unless it is `fed`."""
        if self._count(proto.node, depth=0) > MAX_NODES:
            raise Error(f"the model has more than the limit of {MAX_NODES:,} nodes")
        return self._graph(proto, _Scope(), fed)

    def _graph(self, proto: onnx.GraphProto, scope: _Scope, fed: Collection[str] = ()) -> Graph:
        if proto.sparse_initializer:
            raise Unsupported("sparse initializers are not supported")
        declared = {scope.tensor(text(each.name)): each.type for each in proto.input}
        constants = {
            scope.tensor(text(tensor.name)): self._read_tensor(tensor)
            for tensor in proto.initializer
            if not (tensor.name in fed and tensor.name in declared)
        }
        inputs = {name: _input_type(name, type) for name, type in declared.items() if name not in constants}
        outputs = tuple(scope.tensor(text(each.name)) for each in proto.output)
        nodes = tuple(self._inlined(proto.node, scope))
        return Graph(nodes, inputs, outputs, constants, text(proto.name) or "graph")

    def _count(self, protos: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise Error(f"the model's functions call themselves, or nest more than {MAX_CALL_DEPTH} deep")
        total = 0
        for proto in protos:
            key = proto.domain, proto.op_type, proto.overload
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self._count(self._functions[key].node, depth + 1)
            total += 1 + self._sizes.get(key, 0)
            total += sum(
                self._count(each.g.node, depth + 1) for each in proto.attribute if each.HasField("g")
            )
        return total

    def _inlined(self, protos: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[Node]:
        for proto in protos:
            node = self._node(proto, scope)
            function = self._functions.get((proto.domain, proto.op_type, proto.overload))
            if function is None:
                yield _with_captures(node)
                continue
            omitted = dict.fromkeys(map(text, function.input), "")
            inputs = dict(zip(omitted, node.inputs, strict=False))
            outputs = zip(map(text, function.output), node.outputs, strict=False)
            tensors = omitted | inputs | {inner: outer for inner, outer in outputs if outer}
            attributes = self._attributes(function.attribute_proto, _Scope()) | dict(node.attributes)
            prefix = f"{scope.prefix}{text(next(filter(None, proto.output), node.name))}/"
            yield from self._inlined(function.node, _Scope(node, tensors, attributes, prefix))

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> Node:
        metadata = {entry.key: text(entry.value) for entry in proto.metadata_props}
        node = Node(
            text(proto.op_type),
            tuple(scope.tensor(text(name)) for name in proto.input),
            tuple(scope.tensor(text(name)) for name in proto.output),
            self._attributes(proto.attribute, scope),
            text(proto.name),
            "" if proto.domain in ("ai.onnx", OWN_DOMAIN) else text(proto.domain),
            metadata.get(PINNED_KEY, ""),
            metadata.get(MODULE_KEY) or _torch_module(metadata.get(_TORCH_SCOPES_KEY, "")),
        )
        if not scope.caller:
            return node
        name = f"{scope.caller.name}/{text(proto.name) or node.op}"
        return replace(node, name=name, module=node.module or scope.caller.module)

    def _attributes(self, protos: Iterable[AttributeProto], scope: _Scope) -> dict[str, Any]:
        values = {}
        for proto in protos:
            name = text(proto.name)
            if proto.ref_attr_name:
                if proto.ref_attr_name in scope.attributes:
                    values[name] = scope.attributes[proto.ref_attr_name]
            elif proto.type == AttributeProto.GRAPH:
                values[name] = self._graph(proto.g, scope)
            elif proto.type in _PLAIN:
                values[name] = self._value(helper.get_attribute_value(proto))
            else:
                raise Unsupported(
                    f"the attribute {name!r} is sparse, or of another kind that is not supported"
                )
        return values

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        return self._read_tensor(value) if isinstance(value, onnx.TensorProto) else text(value)


def _input_type(name: str, proto: onnx.TypeProto) -> TensorType:
    what = f"the input {name!r}"
    if proto.WhichOneof("value") not in ("tensor_type", None):
        raise Unsupported(f"{what} is not a tensor")
    if proto.tensor_type.elem_type:
        dtype_of(proto.tensor_type.elem_type, what)
    type = tensor_type(proto)
    checked_shape((size if isinstance(size, int) else 1 for size in type.shape or ()), what)
    return type


def _with_captures(node: Node) -> Node:
    """Makes inputs of what its subgraphs read from outside."""
    if not node.subgraphs:
        return node
    free = {
        name: TensorType()
        for graph in node.subgraphs.values()
        for name in graph.uses
        if name not in graph.producers and name not in graph.inputs and name not in graph.constants
    }
    loops = any(graph.inputs for graph in node.subgraphs.values())
    node = node.with_subgraphs(lambda graph: replace(graph, inputs={**graph.inputs, **free}))
    count = {"captures": len(free)} if loops else {}
    return replace(node, inputs=(*node.inputs, *free), attributes={**node.attributes, **count})


def _torch_module(scopes: str) -> str:
    """torch records "['', 'layer1', 'layer1.0', 'relu_2']": the enclosing modules, then the call."""
    names = re.findall(r"'([^']*)'", scopes)
    return names[-2] if len(names) > 1 else ""
