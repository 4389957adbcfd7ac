"""A graph as an ONNX model, from which frontends.onnx_model reads the same graph back."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from fakelowp import __version__
from fakelowp.files import replacing, write_file
from fakelowp.graph.nodes import Node, TensorType, nested
from fakelowp.graph.schemas import (
    LOWEST_OPSET,
    NEWEST_OPSET,
    OWN_DOMAIN,
    attribute_types,
    node_proto,
    schema_of,
    tensor_proto,
    type_proto,
)
from fakelowp.records import Trait

if TYPE_CHECKING:  # a graph exports itself through this module
    from fakelowp.graph.model import Graph

PRODUCER = "fakelowp"
PINNED_KEY, MODULE_KEY, MIXED_KEY = "fakelowp.pinned", "fakelowp.module", "fakelowp.mixed"
OPSET_KEY = "fakelowp.opset"

_METADATA_IR_VERSION = 10
MAX_INLINE_BYTES = 2**31 - 2**27  # a protobuf ends at 2 GiB
_INLINE_ELEMENTS = 1024  # shape inference reads the values of small tensors
_PAGE = 4096  # a runtime can map weights that start on a page


def admits(op: str, opset: int, attributes: frozenset[str], dtypes: tuple[np.dtype | None, ...]) -> bool:
    schema = schema_of(op, opset)
    if not schema or len(dtypes) > schema.max_input or not attributes <= attribute_types(op, opset).keys():
        return False
    # Reading an input's own `types` raises in onnx 1.20.0.
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    allowed = [constraints.get(each.type_str, [each.type_str]) for each in schema.inputs]
    return all(
        dtype is None or _type_name(dtype) in allowed[min(position, len(allowed) - 1)]
        for position, dtype in enumerate(dtypes)
    )


def _type_name(dtype: np.dtype) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


@cache
def _lowest_opset(op: str, attributes: frozenset[str], dtypes: tuple[np.dtype | None, ...]) -> int:
    opsets = range(LOWEST_OPSET, NEWEST_OPSET + 1)
    choices = (
        opset
        for known in (dtypes, (None,) * len(dtypes))
        for opset in opsets
        if admits(op, opset, attributes, known)
    )
    return next(choices, LOWEST_OPSET)


def _opset_for(node: Node, graph: Graph) -> int:
    if node.domain or node.has(Trait.OWN):
        return LOWEST_OPSET
    needs = [_opset_for(each, inner) for inner in node.subgraphs.values() for each in inner.nodes]
    node = node.without_captures()
    given = {name: value for name, value in node.attributes.items() if value is not None}
    dtypes = tuple(graph.types.get(name, TensorType()).dtype for name in node.inputs)
    needs.append(_lowest_opset(node.op, frozenset(given), dtypes))
    needs += [node.operator.since.get(word, 0) for word in ("", *given.values()) if isinstance(word, str)]
    if node.has(Trait.CASTS) and node.operator.makes:  # it writes the types that it reads
        needs.append(_lowest_opset(node.op, frozenset(), (graph.types[node.outputs[0]].dtype,)))
    if node.has(Trait.QUANTISES) and node.made_dtype is not None:  # as if it had a zero point
        needs.append(_lowest_opset(node.op, frozenset(), (None, None, node.made_dtype)))
    return max(needs)


def _value_info(name: str, graph: Graph, ranks: Mapping[str, int] | None = None) -> onnx.ValueInfoProto:
    type = graph.types.get(name, TensorType())
    if type.shape is None and ranks and name in ranks:
        type = replace(type, shape=(None,) * ranks[name])
    return helper.make_value_info(name, type_proto(type))


def to_onnx(graph: Graph, ranks: Mapping[str, int] | None = None) -> onnx.ModelProto:
    """The model has the lowest opset that expresses the graph.

    ONNX's checker wants a rank for every output; `ranks` supplies those that cannot be inferred.
    """
    model = onnx.ModelProto(producer_name=PRODUCER, producer_version=__version__)
    _write(graph, model.graph, set())
    model.graph.input.extend(_value_info(name, graph) for name in graph.inputs)
    model.graph.output.extend(_value_info(name, graph, ranks) for name in graph.outputs)
    if graph.mixed is not None:
        model.metadata_props.add(key=MIXED_KEY, value=str(graph.mixed).lower())
    if graph.opset is not None:
        model.metadata_props.add(key=OPSET_KEY, value=str(graph.opset))
    opset = max((_opset_for(node, graph) for node in graph.nodes), default=LOWEST_OPSET)
    model.opset_import.add(domain="", version=opset)
    model.ir_version = max(helper.find_min_ir_version_for(list(model.opset_import)), _METADATA_IR_VERSION)
    domains = {OWN_DOMAIN if node.has(Trait.OWN) else node.domain for node in nested(graph.nodes)}
    for domain in sorted(domains - {""}):
        model.opset_import.add(domain=domain, version=1)
    return model


def _write(graph: Graph, target: onnx.GraphProto, outside: set[str]) -> None:
    """Writes the nodes and the constants. A subgraph's tensors may not have the names `outside` it."""
    target.name = graph.name or "graph"
    visible = {*outside, *graph.inputs, *graph.constants, *graph.producers}
    for node in graph.nodes:
        plain = node.without_captures()
        captured = node.inputs[len(plain.inputs) :]
        proto = node_proto(plain.with_subgraphs(partial(_subgraph_proto, captured, visible)))
        for key, value in ((PINNED_KEY, node.pinned), (MODULE_KEY, node.module)):
            if value:
                proto.metadata_props.add(key=key, value=value)
        target.node.append(proto)
    for name, array in graph.constants.items():
        target.initializer.add().CopyFrom(tensor_proto(array, name))  # `append` stops at 2 GiB


def _subgraph_proto(captured: Sequence[str], outside: set[str], graph: Graph) -> onnx.GraphProto:
    """ONNX's subgraphs read what they capture by its outer name."""
    own = [*graph.inputs][: len(graph.inputs) - len(captured)]
    names, local = dict(zip([*graph.inputs][len(own) :], captured, strict=True)), {""}
    for name in (*own, *graph.constants, *graph.producers):
        names[name] = name
        while names[name] in outside or names[name] in local:
            names[name] += "_"
        local.add(names[name])
    proto = onnx.GraphProto()
    _write(graph.renamed(names), proto, outside)
    # The results get no shapes, since the nodes may be in an old form, from which we infer wrong ones.
    results = [(name, TensorType(graph.types[name].dtype)) for name in graph.outputs]
    for infos, pairs in (
        (proto.input, [(name, graph.inputs[name]) for name in own]),
        (proto.output, results),
    ):
        for name, type in pairs:
            infos.add(name=names[name], type=None if type.dtype is None else type_proto(type))
    return proto


def weight_bytes(model: onnx.ModelProto) -> int:
    """Unlike `ByteSize`, this works past 2 GiB."""
    return sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )


def split_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """A model that can be serialised, and the initializers that were left out to make it so."""
    if weight_bytes(model) <= MAX_INLINE_BYTES:
        return model, []
    graph, large = onnx.GraphProto(**_fields(model.graph, but="initializer")), list[onnx.TensorProto]()
    for tensor in model.graph.initializer:
        is_large = math.prod(tensor.dims) > _INLINE_ELEMENTS and tensor.HasField("raw_data")
        (large if is_large else graph.initializer).append(tensor)
    return onnx.ModelProto(**_fields(model, but="graph"), graph=graph), large


def _fields(message: Any, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def save_onnx(graph: Graph, path: Path, ranks: Mapping[str, int] | None = None) -> None:
    """Weights too large for one file go in `<path>.data`."""
    save_model(to_onnx(graph, ranks), path)


def save_model(model: onnx.ModelProto, path: Path) -> None:
    model, large = split_weights(model)
    if not large:
        write_file(path, model.SerializeToString())
        return
    beside = path.with_name(f"{path.name}.data")
    with replacing(path) as model_scratch, replacing(beside) as scratch, scratch.open("wb") as file:
        for tensor in large:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": beside.name, "offset": file.tell(), "length": file.write(tensor.raw_data)}
            model.graph.initializer.add(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=tensor.EXTERNAL,
                external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
            )
        model_scratch.write_bytes(model.SerializeToString())


@contextmanager
def bytes_or_path(model: onnx.ModelProto) -> Iterator[bytes | str]:
    """The serialised model, or the path of a temporary copy if it is too large for that."""
    if weight_bytes(model) <= MAX_INLINE_BYTES:
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="fakelowp-model-", ignore_cleanup_errors=True) as folder:
        save_model(model, path := Path(folder, "model.onnx"))
        yield str(path)
