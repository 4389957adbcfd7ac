"""What ONNX's operator schemas say about a node, and the node as a protobuf."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.defs import OpSchema

from fakelowp.graph.nodes import Node, TensorType
from fakelowp.records import Trait

OWN_DOMAIN = "ai.fakelowp"
NEWEST_OPSET = onnx.defs.onnx_opset_version()
# From this opset on, operators only gain inputs, attributes and types. Runtimes lag behind the newest.
LOWEST_OPSET = 18

_ELEMENTS = {
    AttributeProto.FLOAT: float,
    AttributeProto.FLOATS: float,
    AttributeProto.INT: int,
    AttributeProto.INTS: int,
}


@cache
def schema_of(op: str, opset: int = NEWEST_OPSET) -> OpSchema | None:
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def attribute_types(op: str, opset: int = NEWEST_OPSET) -> Mapping[str, int]:
    schema: Any = schema_of(op, opset)  # ONNX's stubs leave out that an attribute's type has a number
    return {name: each.type.value for name, each in schema.attributes.items()} if schema else {}


def tensor_proto(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(array), name)


def _attribute_proto(name: str, value: Any, kind: Any) -> AttributeProto:
    """The schema's `kind`, if there is one, decides what an empty tuple or a whole number is."""
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, tensor_proto(value))
    element = _ELEMENTS.get(kind, lambda each: each.item() if isinstance(each, np.generic) else each)
    if isinstance(value, tuple | list):
        kind = kind or (None if value else AttributeProto.INTS)
        return helper.make_attribute(name, [*map(element, value)], attr_type=kind)
    return helper.make_attribute(name, element(value))


def attribute_value(proto: AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value


def node_proto(node: Node) -> onnx.NodeProto:
    kinds = {} if node.domain else attribute_types(node.op)
    return onnx.NodeProto(
        op_type=node.op,
        input=node.inputs,
        output=node.outputs,
        name=node.name,
        domain=OWN_DOMAIN if node.has(Trait.OWN) else node.domain or None,
        attribute=[
            _attribute_proto(name, value, kinds.get(name))
            for name, value in node.attributes.items()
            if value is not None
        ],
    )


def type_proto(type: TensorType) -> onnx.TypeProto:
    element = 0 if type.dtype is None else helper.np_dtype_to_tensor_dtype(np.dtype(type.dtype))
    return helper.make_tensor_type_proto(element, type.shape)


def tensor_type(proto: onnx.TypeProto) -> TensorType:
    tensor = proto.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return TensorType(dtype)
    return TensorType(dtype, tuple(map(_dimension, tensor.shape.dim)))


def _dimension(proto: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None  # some exporters write -1 for "any"
    return str(proto.dim_param) or None
