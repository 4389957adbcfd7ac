"""An ONNX model of any opset as a graph."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fakelowp.errors import Error, Unsupported
from fakelowp.files import read_bytes
from fakelowp.frontends.onnx_nodes import NodeReader, text
from fakelowp.frontends.onnx_tensors import TensorReader, dtype_of
from fakelowp.frontends.onnx_upgrades import Upgrade
from fakelowp.frontends.validation import check_signature, in_topological_order, with_unique_names
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.export import MIXED_KEY, OPSET_KEY, PRODUCER
from fakelowp.graph.schemas import NEWEST_OPSET
from fakelowp.profiles import load_builtin

MAX_MODEL_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in external data


def read_onnx(path: Path, fed: Collection[str] = ()) -> Graph:
    try:
        model = onnx.ModelProto.FromString(read_bytes(path, MAX_MODEL_BYTES))
    except DecodeError:
        raise Error(f"{path} is not a binary ONNX model, or it is truncated or damaged") from None
    try:
        graph = from_onnx(model, path, fed)
    except Error as error:
        error.args = (f"{path}: {error}",)
        raise
    return replace(graph, sources=(path, *graph.sources))


def from_onnx(model: onnx.ModelProto, file: Path | None = None, fed: Collection[str] = ()) -> Graph:
    """Any external data lies beside `file`. An input with an initializer is a constant unless it is `fed`."""
    opset = _opset(model)
    read_tensor = TensorReader(file)
    written = NodeReader(model, read_tensor)(model.graph, fed)
    graph = _in_newest_form(opset, model.producer_name == PRODUCER, written)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    mixed = {"true": True, "false": False}.get(metadata.get(MIXED_KEY, ""))
    return replace(graph, mixed=mixed, sources=tuple(read_tensor.bytes_read), opset=opset)


def _in_newest_form(opset: int, is_ours: bool, graph: Graph) -> Graph:
    constants = dict(graph.constants)
    nodes = in_topological_order(graph.nodes, {*graph.inputs, *constants}, graph.outputs)
    try:
        nodes = _without_constants(nodes, constants)
        inside = partial(_in_newest_form, opset, is_ours)
        nodes = Upgrade(opset, graph.inputs, constants, nodes, is_ours, inside).nodes
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise Error(f"a node is not valid for opset {opset}: {error}") from error
    for node in nodes:
        check_signature(node.without_captures())
        if node.op == "Cast" and not node.domain:
            dtype_of(node.attributes["to"], f"the result of {node}")
        if node.operator.typed_by and (code := node.attributes.get(node.operator.typed_by)):
            dtype_of(code, f"the result of {node}")
        if node.pinned:
            load_builtin(node.pinned)
    return replace(graph, nodes=with_unique_names(nodes), constants=constants)


def recorded_opset(model: onnx.ModelProto) -> int | None:
    """The opset of the user's model, in one that we wrote from it."""
    recorded = next((text(entry.value) for entry in model.metadata_props if entry.key == OPSET_KEY), "")
    return int(recorded) if recorded.isdecimal() and len(recorded) < 9 else None


def _opset(model: onnx.ModelProto) -> int:
    if not (model.graph.output and model.opset_import):
        raise Error("it is not an ONNX model, or it is truncated: it has no outputs or no opset")
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    opset = max(versions, default=NEWEST_OPSET)
    if opset > NEWEST_OPSET:
        raise Error(f"the model has opset {opset}; the onnx package here knows {NEWEST_OPSET}, so upgrade it")
    return opset


def _without_constants(nodes: Sequence[Node], constants: Tensors) -> list[Node]:
    """Moves the values of Constant nodes to `constants`."""
    kept = []
    for node in nodes:
        if node.op != "Constant" or node.domain:
            kept.append(node)
            continue
        check_signature(node)
        ((kind, value),) = node.attributes.items()
        if "string" in kind:
            raise Unsupported(f"{node} holds strings")
        dtype = None if kind == "value" else np.float32 if "float" in kind else np.int64
        constants[node.outputs[0]] = np.asarray(value, dtype)
    return kept
