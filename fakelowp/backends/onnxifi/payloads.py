"""The two forms in which a library is sent a graph. Neither holds the values of weights."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fakelowp.backends.onnxifi.abi import data_type
from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.blobs import DATA_TYPES, parameter_names
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.schemas import type_proto
from fakelowp.records import Role

Types = Mapping[str, TensorType]

_OWN_ARGUMENTS = ("input_shape_info", "input_qshape_info", "initializers")


def types_of(tensors: Tensors) -> dict[str, TensorType]:
    return {name: TensorType.of(array) for name, array in tensors.items()}


def is_quantised(name: str, types: Types) -> bool:
    return types[name].dtype in (np.uint8, np.int32) and all(each in types for each in parameter_names(name))


def with_packed_weights(given: Any, weights: Tensors) -> tuple[Any, Tensors]:
    """Glow takes FbFCPacked only with float16 weights. They are renamed, as others may read them too."""
    net, weights = NetDef(), dict(weights)
    net.CopyFrom(given)
    for op in net.op:
        if op.type == "FbFCPacked" and op.input[1] in weights:
            packed = f"{op.input[1]}/float16"
            weights[packed] = np.clip(weights[op.input[1]], -65504, 65504).astype(np.float16)
            op.input[1] = packed
            net.external_input.append(packed)
    read = {*net.external_output, *(name for op in net.op for name in op.input)}
    net.external_input[:] = [
        name for name in dict.fromkeys(net.external_input) if name in read or name not in weights
    ]
    return net, weights


def netdef_payload(
    net: Any, types: Types, weights: Collection[str], values: Tensors, is_query: bool = False
) -> bytes:
    """`values` has the scales and zero points of Int8 blobs. A query can do without them."""
    payload = NetDef()
    payload.CopyFrom(net)
    del payload.arg[:]
    payload.arg.extend(each for each in net.arg if each.name not in _OWN_ARGUMENTS)
    _add_shapes(payload, "input", net.external_input, types, values)
    if is_query:
        _add_shapes(payload, "output", net.external_output, types, values)
    payload.arg.add(
        name="initializers", strings=[name.encode() for name in net.external_input if name in weights]
    )
    return bytes(payload.SerializeToString())


def _add_shapes(payload: Any, side: str, names: Collection[str], types: Types, values: Tensors) -> None:
    plain, quantised = (payload.arg.add(name=f"{side}_{kind}_info") for kind in ("shape", "qshape"))
    for name in names:
        type = static_type(name, types)
        if type.dtype not in DATA_TYPES:
            raise Unsupported(f"a NetDef has no {type.dtype} tensors")
        fields = {"name": name, "dims": type.shape, "data_type": DATA_TYPES[type.dtype]}
        if not is_quantised(name, types):
            plain.tensors.add(**fields)
            continue
        scale, zero_point = quantisation(name, values)
        # Glow reads the lists and insists on axis 1. The schema requires the four single fields.
        unread = {"precision": 0, "scale": 1, "bias": 0, "is_signed": False}
        quantised.qtensors.add(
            **fields, **unread, scales=[scale], biases=[zero_point], axis=1, is_multiparam=True
        )


def quantisation(name: str, values: Tensors) -> tuple[float, int]:
    scale, zero_point = (values.get(each) for each in parameter_names(name))
    return 1.0 if scale is None else float(scale.item()), 0 if zero_point is None else int(zero_point.item())


def static_type(name: str, types: Types) -> TensorType:
    if not (name in types and types[name].is_static):
        raise Unsupported(f"ONNXIFI needs to know the shape and type of {name!r}")
    if 0 in (types[name].shape or ()):  # Glow's query passes it, and then its compiler does not
        raise Unsupported(f"{name!r} is empty, and ONNXIFI libraries are sent no empty tensors")
    data_type(types[name].dtype)
    return types[name]


def onnx_payload(graph: Graph) -> tuple[bytes, Tensors]:
    """The model, and the weights, which it lists as inputs.

    Small integer constants stay in the model: they are shapes and axes, which a query needs too.
    """
    for name in (
        *graph.inputs,
        *graph.outputs,
        *(name for node in graph.nodes for name in node.inputs_as(Role.DATA) if name in graph.constants),
    ):
        static_type(name, graph.types)
    if unexpressed := [node for node in graph.nodes if node.pinned]:
        raise Unsupported(f"{unexpressed[0]} has pinned arithmetic")
    weights = {
        name: array
        for name, array in graph.constants.items()
        if array.dtype.kind not in "ib" or array.size > 64
    }
    model = graph.to_onnx()
    inline = [each for each in model.graph.initializer if each.name not in weights]
    del model.graph.initializer[:]
    model.graph.initializer.extend(inline)
    for name, type in types_of(weights).items():
        model.graph.input.add(name=name, type=type_proto(type))
    return model.SerializeToString(), weights
