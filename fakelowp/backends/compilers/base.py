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
from fakelowp.backends.runtime import Runtime, declared_feeds, is_static
from fakelowp.errors import BackendFailure, CompileFailure, Unsupported
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.operators import OWN, PREPARING

# Takes the model's inputs and gives its outputs, both in order.
Executable = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

# Shrinking a case tries many values on the same shapes. Large models are not worth keeping.
_CACHED_MODELS = 64
_CACHED_MODEL_BYTES = 4 * 2**20


class Compiler(Runtime):
    needs_static_shapes: ClassVar[bool] = True

    def __init__(self, runtime: str) -> None:
        super().__init__(runtime)
        self._executables: OrderedDict[bytes, Executable] = OrderedDict()

    @abstractmethod
    def _build(self, model: onnx.ModelProto) -> Executable: ...

    def _knows(self, node: Node, graph: Graph) -> bool:
        return not node.domain and node.op not in (*OWN, *PREPARING)

    def compile(self, graph: Graph) -> Program:
        self._require_known(graph)
        if self.needs_static_shapes and not all(map(is_static, graph.inputs.values())):
            raise Unsupported(f"{self._runtime} compiles for known shapes, and this graph's inputs have none")
        outputs = tuple(dict.fromkeys(graph.outputs))
        executable = self._executable(replace(graph, outputs=outputs).to_onnx())

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            arrays = list(declared_feeds(graph, feeds).values())
            with self._failing_as(BackendFailure):
                return dict(zip(outputs, executable(arrays), strict=True))

        return run

    def _executable(self, model: onnx.ModelProto) -> Executable:
        small = model.ByteSize() <= _CACHED_MODEL_BYTES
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
