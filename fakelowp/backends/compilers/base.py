"""From a graph to the ONNX model that a compiler gets, and from its results back."""

import hashlib
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import onnx

from fakelowp.backends.protocol import Program
from fakelowp.backends.runtime import Runtime, declared_feeds
from fakelowp.errors import BackendFailure, CompileFailure, Unsupported
from fakelowp.frontends.onnx_downgrades import OLDEST_OPSET, at_own_opset
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.export import weight_bytes
from fakelowp.graph.inference import Inference
from fakelowp.graph.schemas import NEWEST_OPSET, schema_of
from fakelowp.records import Trait

# Takes the model's inputs and gives its outputs, both in order.
Executable = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

# Shrinking a case tries many values on the same shapes. Large models are not worth keeping.
_CACHED_MODELS = 64
_CACHED_MODEL_BYTES = 4 * 2**20


class Compiler(Runtime):
    needs_static_shapes: ClassVar[bool] = True
    opsets = range(OLDEST_OPSET, NEWEST_OPSET + 1)  # those that it can be given

    def __init__(self, runtime: str) -> None:
        super().__init__(runtime)
        self._executables: OrderedDict[bytes, Executable] = OrderedDict()

    @abstractmethod
    def _build(self, model: onnx.ModelProto) -> Executable: ...

    def _knows(self, node: Node, graph: Graph) -> bool:
        return not node.domain and not node.has(Trait.OWN) and bool(schema_of(node.op))

    def compile(self, graph: Graph) -> Program:
        self._require_known(graph)
        if self.needs_static_shapes:
            if not all(type.is_static for type in graph.inputs.values()):
                raise Unsupported(f"{self._runtime} compiles for known shapes, and the inputs have none")
            graph = _with_shapes_folded(graph)
        outputs = tuple(dict.fromkeys(graph.outputs))
        executable = self._executable(self._model(replace(graph, outputs=outputs)))

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            arrays = list(declared_feeds(graph, feeds).values())
            with self._failing_as(BackendFailure):
                return dict(zip(outputs, executable(arrays), strict=True))

        return run

    def _model(self, graph: Graph) -> onnx.ModelProto:
        return at_own_opset(graph, self.opsets)

    def _executable(self, model: onnx.ModelProto) -> Executable:
        small = weight_bytes(model) <= _CACHED_MODEL_BYTES and model.ByteSize() <= _CACHED_MODEL_BYTES
        key = hashlib.blake2b(model.SerializeToString()).digest() if small else b""
        if key in self._executables:
            self._executables.move_to_end(key)
            return self._executables[key]
        with self._failing_as(CompileFailure):
            executable = self._build(model)
        if small:
            self._executables[key] = executable
            if len(self._executables) > _CACHED_MODELS:
                self._executables.popitem(last=False)
        return executable


def trains(model: onnx.ModelProto) -> bool:
    """Whether it has a BatchNormalization in training mode."""
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    return any(attribute.name == "training_mode" and attribute.i for attribute in attributes)


def _with_shapes_folded(graph: Graph) -> Graph:
    """Exporters compute shapes and axes with small integer tensors, where these compilers need constants."""
    inference = Inference(graph.inputs, graph.constants)
    nodes = []
    folded: Tensors = {}
    for node in graph.nodes:
        inference.add_node(node)
        values = {name: inference.values.get(name) for name in node.outputs if name}
        known = {
            name: value for name, value in values.items() if value is not None and value.dtype.kind == "i"
        }
        if len(known) == len(values) and known.keys().isdisjoint(graph.outputs):
            folded |= known
        else:
            nodes.append(node)
    if not folded:
        return graph
    return replace(
        replace(graph, nodes=tuple(nodes), constants={**graph.constants, **folded}).pruned(),
        inputs=graph.inputs,
    )
