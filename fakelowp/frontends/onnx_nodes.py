"""ONNX nodes as ours, with the model's own functions inlined."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, helper

from fakelowp.errors import Error
from fakelowp.frontends.onnx_tensors import TensorReader
from fakelowp.graph import Node
from fakelowp.graph.export import MODULE_KEY, PINNED_KEY
from fakelowp.graph.schemas import OWN_DOMAIN

MAX_NODES = 1_000_000
MAX_CALL_DEPTH = 64

# Stands for an attribute that a Node cannot hold, such as the body of a Loop.
OPAQUE = object()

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

    def __call__(self, protos: Iterable[onnx.NodeProto]) -> list[Node]:
        if self._count(protos, depth=0) > MAX_NODES:
            raise Error(f"the model has more than the limit of {MAX_NODES:,} nodes")
        return list(self._inlined(protos, _Scope()))

    def _count(self, protos: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise Error(f"the model's functions call themselves, or nest more than {MAX_CALL_DEPTH} deep")
        total = 0
        for proto in protos:
            key = proto.domain, proto.op_type, proto.overload
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self._count(self._functions[key].node, depth + 1)
            total += 1 + self._sizes.get(key, 0)
        return total

    def _inlined(self, protos: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[Node]:
        for proto in protos:
            node = self._node(proto, scope)
            function = self._functions.get((proto.domain, proto.op_type, proto.overload))
            if function is None:
                yield node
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
            if not proto.ref_attr_name:
                plain = proto.type in _PLAIN
                values[text(proto.name)] = self._value(helper.get_attribute_value(proto)) if plain else OPAQUE
            elif proto.ref_attr_name in scope.attributes:
                values[text(proto.name)] = scope.attributes[proto.ref_attr_name]
        return values

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        return self._read_tensor(value) if isinstance(value, onnx.TensorProto) else text(value)


def _torch_module(scopes: str) -> str:
    """torch records "['', 'layer1', 'layer1.0', 'relu_2']": the enclosing modules, then the call."""
    names = re.findall(r"'([^']*)'", scopes)
    return names[-2] if len(names) > 1 else ""
