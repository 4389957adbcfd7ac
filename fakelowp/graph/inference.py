"""The dtype and shape of each tensor, found without running the graph.

ONNX infers each node. Small integer tensors are computed along the way, so that a shape which the
graph works out for itself is known too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from fakelowp.errors import Error
from fakelowp.graph.custom import infer_custom
from fakelowp.graph.layouts.resize import scaled_size
from fakelowp.graph.model import Graph, Node, TensorType
from fakelowp.graph.movement import INTEGER_OPERATORS, MOVES, PREDICATES
from fakelowp.graph.own_types import own_output_types
from fakelowp.graph.precision import data_positions, made_dtype
from fakelowp.graph.schemas import is_own, node_proto, schema_of, tensor_proto, tensor_type, type_proto
from fakelowp.profiles.formats import format_of

_SMALL = 64  # elements: enough for any shape, pads or list of axes
_UNKNOWN = TensorType()
_INVALID = (Error, ValueError, IndexError, TypeError, KeyError, ArithmeticError, RuntimeError)
_REFUSED = (*_INVALID, AssertionError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def static_shape(type: TensorType) -> tuple[int, ...] | None:
    """The shape, if every size in it is known."""
    sizes: Any = type.shape
    return sizes if sizes is not None and all(isinstance(size, int) for size in sizes) else None


def _is_small(type: TensorType) -> bool:
    shape = static_shape(type)
    return shape is not None and math.prod(shape) <= _SMALL


class Inference:
    """Takes nodes in order. What cannot be inferred, or is invalid, gets an unknown type."""

    def __init__(self, inputs: Mapping[str, TensorType], constants: Mapping[str, np.ndarray]) -> None:
        self.types = dict(inputs)
        self.values: dict[str, np.ndarray] = {}
        for name, array in constants.items():
            self.add_constant(name, array)

    def add_constant(self, name: str, array: np.ndarray) -> None:
        self.types[name] = TensorType.of(array)
        if array.size <= _SMALL:
            self.values[name] = array

    def add_node(self, node: Node) -> None:
        inputs = [self.types.get(name, _UNKNOWN) if name else None for name in node.inputs]
        try:
            types = self._output_types(node, inputs)
        except _REFUSED:
            types = []
        for position, name in enumerate(node.outputs):
            if name:
                self.types[name] = types[position] if position < len(types) else _UNKNOWN
        if types and not node.domain and all(map(_is_small, types)):
            try:
                with np.errstate(all="ignore"):
                    self.values.update(zip(node.outputs, self._evaluate(node, inputs), strict=False))
            except _INVALID:
                return  # running the node will say what is wrong with it

    def _output_types(self, node: Node, inputs: list[TensorType | None]) -> Sequence[TensorType]:
        if node.domain:
            return infer_custom(node, inputs)
        if is_own(node):
            return own_output_types(node, inputs)
        schema = schema_of(node.op)
        if not schema or any(type and type.dtype is None for type in inputs):
            return [TensorType(made_dtype(node))]
        known = _with_one_float_type(node, {name: self.types[name] for name in node.inputs if name})
        values = {
            name: tensor_proto(self.values[name].astype(type.dtype, copy=False))
            for name, type in known.items()
            if name in self.values
        }
        if node.op == "Resize" and (scales := "".join(node.inputs[2:3])) in values:
            # ONNX multiplies sizes by scales in float64, and the engines in fp32.
            values[scales] = tensor_proto(_as_float64_needs(self.values[scales], known[node.inputs[0]], node))
        protos = {name: type_proto(type) for name, type in known.items()}
        found = onnx.shape_inference.infer_node_outputs(schema, node_proto(node), protos, values)
        return [tensor_type(found[name]) if name in found else _UNKNOWN for name in node.outputs]

    def _evaluate(self, node: Node, inputs: list[TensorType | None]) -> Sequence[np.ndarray]:
        if node.op in ("Shape", "Size") and inputs[0] and (shape := static_shape(inputs[0])) is not None:
            return [MOVES[node.op](np.broadcast_to(False, shape), **node.attributes)]
        if node.op in ("Cast", "CastLike") and node.inputs[0] in self.values:
            return [self.values[node.inputs[0]].astype(self.types[node.outputs[0]].dtype)]
        if not all(name in self.values for name in node.inputs if name):
            return []
        arrays = [self.values.get(name) if name else None for name in node.inputs]
        function = MOVES.get(node.op)
        if not function and not any(array is not None and format_of(array.dtype) for array in arrays):
            function = PREDICATES.get(node.op) or INTEGER_OPERATORS.get(node.op)
        results = function(*arrays, **node.attributes) if function else ()
        return [*map(np.asarray, results if isinstance(results, tuple | list) else [results])]


def _as_float64_needs(scales: np.ndarray, x: TensorType, node: Node) -> np.ndarray:
    axes = node.attributes.get("axes") or range(scales.size)
    sizes = [x.shape[axis] if x.shape else None for axis in axes]
    short = [
        isinstance(size, int) and int(size * scale) < scaled_size(size, scale)
        for size, scale in zip(sizes, scales.tolist(), strict=True)
    ]
    return np.where(short, np.nextafter(scales, np.inf), scales)


def _with_one_float_type(node: Node, types: dict[str, TensorType]) -> dict[str, TensorType]:
    """ONNX refuses an Add of fp16 and fp32, which the engines compute in the type of the first."""
    if node.op == "CastLike":
        return types
    names = [node.inputs[position] for position in data_positions(node)]
    floats = [name for name in names if name and format_of(types[name].dtype)]
    return types | {name: replace(types[name], dtype=types[floats[0]].dtype) for name in floats[1:]}


def infer_types(graph: Graph) -> dict[str, TensorType]:
    inference = Inference(graph.inputs, graph.constants)
    for node in graph.nodes:
        inference.add_node(node)
    return inference.types
