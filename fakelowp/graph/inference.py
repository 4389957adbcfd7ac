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
from fakelowp.graph.nodes import Node, TensorType
from fakelowp.graph.schemas import node_proto, schema_of, tensor_proto, tensor_type, type_proto
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role, Trait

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

    def __init__(
        self,
        inputs: Mapping[str, TensorType],
        constants: Mapping[str, np.ndarray],
        nodes: Sequence[Node] = (),
    ) -> None:
        self.types = dict(inputs)
        self.values: dict[str, np.ndarray] = {}
        for name, array in constants.items():
            self.add_constant(name, array)
        for node in nodes:
            self.add_node(node)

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
        if types and not node.is_custom and all(map(_is_small, types)):
            try:
                with np.errstate(all="ignore"):
                    self.values.update(zip(node.outputs, self._evaluate(node, inputs), strict=False))
            except _INVALID:
                return  # running the node will say what is wrong with it

    def _output_types(self, node: Node, inputs: list[TensorType | None]) -> Sequence[TensorType]:
        if node.is_custom:
            return infer_custom(node, inputs)
        if node.has(Trait.OWN) or (node.operator.body and (node.domain or not schema_of(node.op))):
            return _own_types(node, inputs)
        if node.subgraphs:
            return _common_types(node, inputs)
        schema = schema_of(node.op)
        if not schema or any(type and type.dtype is None for type in inputs):
            return [TensorType(node.made_dtype)]
        known = _with_one_float_type(node, {name: self.types[name] for name in node.inputs if name})
        values = {
            name: tensor_proto(self.values[name].astype(type.dtype, copy=False))
            for name, type in known.items()
            if name in self.values
        }
        protos = {name: type_proto(type) for name, type in known.items()}
        found = onnx.shape_inference.infer_node_outputs(schema, node_proto(node), protos, values)
        types = [tensor_type(found[name]) if name in found else _UNKNOWN for name in node.outputs]
        if (rule := node.operator.shapes) and inputs[0]:
            for at, shape in enumerate(
                rule(inputs[0].shape, *map(self.values.get, node.inputs[1:]), **node.settings)
            ):
                types[at] = replace(types[at], shape=shape)
        return types

    def _evaluate(self, node: Node, inputs: list[TensorType | None]) -> Sequence[np.ndarray]:
        operator = node.operator
        if node.has(Trait.CASTS) and node.inputs[0] in self.values:
            return [self.values[node.inputs[0]].astype(self.types[node.outputs[0]].dtype)]
        arrays = [self.values.get(name) for name in node.inputs]
        if node.has(Trait.READS_SHAPE) and inputs[0] and (shape := static_shape(inputs[0])) is not None:
            arrays = [np.broadcast_to(False, shape)]
        elif not all(name in self.values for name in node.inputs if name):
            return []
        rounds = not node.has(Trait.MOVES) and any(
            format_of(each.dtype) for each in arrays if each is not None
        )
        return [] if rounds or not operator.exact else operator.exactly(arrays, node.settings)


def _own_types(node: Node, inputs: list[TensorType | None]) -> list[TensorType]:
    operator, shapes = node.operator, [each.shape if each else None for each in inputs]
    data = (format_of((inputs[position] or _UNKNOWN).dtype) for position in node.positions_of(Role.DATA))
    real = next((format.dtype for format in data if format), np.dtype(np.float32))

    def dtype(kind: str | int) -> np.dtype | None:
        if isinstance(kind, int):
            return like.dtype if (like := (*inputs, *[None] * (kind + 1))[kind]) else np.dtype(np.uint8)
        return real if kind in ("data", "float") else np.dtype(np.float32 if kind == "statistic" else kind)

    found = [*(operator.shapes(*shapes, **node.settings) if operator.shapes else shapes[:1])]
    found += [None] * len(node.outputs)
    return [TensorType(dtype(operator.result(at)), found[at]) for at in range(len(node.outputs))]


def with_types_from(node: Node, outer: Sequence[TensorType | None], subgraph: Any) -> Any:
    """The subgraph, told the types of the node's inputs. The shapes of those that it loops over may vary."""
    own, given = len(subgraph.inputs) - node.captures, outer[len(outer) - len(subgraph.inputs) :]
    inputs = {}
    for at, ((name, declared), type) in enumerate(zip(subgraph.inputs.items(), given, strict=True)):
        known = type if type and type.dtype is not None else declared
        inputs[name] = known if at >= own else TensorType(known.dtype, declared.shape)
    return replace(subgraph, inputs=inputs)


def _common_types(node: Node, inputs: list[TensorType | None]) -> list[TensorType]:
    """What the results of all the subgraphs agree on."""
    subgraphs = [with_types_from(node, inputs, each) for each in node.subgraphs.values()]
    results = [[each.types[name] for name in each.outputs[-len(node.outputs) :]] for each in subgraphs]
    loops, common = node.captures < len(subgraphs[0].inputs), []
    for types in zip(*results, strict=True):
        dtype = next((type.dtype for type in types if type.dtype is not None), None)
        common.append(TensorType(dtype, None if loops or len({*types}) > 1 else types[0].shape))
    return common


def _with_one_float_type(node: Node, types: dict[str, TensorType]) -> dict[str, TensorType]:
    """ONNX refuses an Add of fp16 and fp32, which the engines compute in the type of the first."""
    if node.has(Trait.CASTS) or "state" in node.operator.results:
        return types
    floats = [name for name in node.inputs_as(Role.DATA) if format_of(types[name].dtype)]
    return types | {name: replace(types[name], dtype=types[floats[0]].dtype) for name in floats[1:]}
