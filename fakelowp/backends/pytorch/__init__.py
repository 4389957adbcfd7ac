"""PyTorch: one call, or a few, for each node, in eager mode or through torch.compile."""

import re
from collections.abc import Mapping
from functools import cache
from inspect import Signature, signature
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

from fakelowp.backends.protocol import Program
from fakelowp.backends.pytorch.calls import CallRecorder
from fakelowp.backends.pytorch.layers import LAYERS
from fakelowp.backends.pytorch.moves import MOVES
from fakelowp.backends.pytorch.pointwise import POINTWISE
from fakelowp.backends.pytorch.precision import TorchSettings
from fakelowp.backends.pytorch.tensors import to_array, to_tensor
from fakelowp.backends.reproduce import torch_function
from fakelowp.backends.runtime import Runtime, Shortcuts, declared_feeds, differentiable
from fakelowp.errors import BackendFailure, CompileFailure, Error, Unsupported, unknown
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.records import Role

# Each takes ONNX's inputs by position and its attributes by name.
_OPERATORS = POINTWISE | LAYERS | MOVES


class Torch(Runtime):
    refusal = re.compile(
        r"(?i)not implemented|not supported|unsupported|only supports?"
        r"|must be either a floating|expected a floating"
    )

    def __init__(
        self,
        device: str = "cpu",
        tf32: str = "false",
        bf16_products: str = "false",
        reduced_reduction: str = "false",
        fp16_accumulation: str = "false",
        compile: str = "",
    ) -> None:
        super().__init__("torch")
        self._compiler = compile.lower()
        if compile and self._compiler not in (compilers := torch.compiler.list_backends(())):
            raise unknown("torch.compile backend", compile, compilers)
        shortcuts = Shortcuts.parse(
            tf32=tf32,
            bf16_products=bf16_products,
            reduced_reduction=reduced_reduction,
            fp16_accumulation=fp16_accumulation,
        )
        self._precision = TorchSettings(shortcuts)
        try:
            self._device = torch.device(device.lower())
            torch.zeros(1, device=self._device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise Error(f"torch cannot use device={device}: {str(error).splitlines()[0]:.200}") from None
        versions = {"torch": str(torch.__version__), "device": str(self._device)}
        if self._device.type == "cuda":
            versions["gpu"] = torch.cuda.get_device_name(self._device)
        if compile:
            versions["compile"] = self._compiler
        self._declare(versions | self._precision.record(), gradients=None if compile else self.gradients)

    def _try(self, graph: Graph) -> None:
        """In eager mode, which refuses the same and takes no time to compile."""
        types: Any = graph.inputs
        ones = {name: np.ones(type.shape, type.dtype) for name, type in types.items()}
        self._forward(graph, self._tensors({**ones, **graph.constants}))

    def _knows(self, node: Node, graph: Graph) -> bool:
        if node.domain or node.op not in _OPERATORS:
            return False
        try:
            _signature(node.op).bind(*node.inputs, **node.attributes)
        except TypeError:
            return False
        return True

    def compile(self, graph: Graph) -> Program:
        self._require_known(graph)
        constants, compiled = self._tensors(graph.constants), dict[str, Any]()

        def run_compiled(feeds: Mapping[str, np.ndarray]) -> Tensors:
            tensors = self._tensors(declared_feeds(graph, feeds)) | constants
            with torch.no_grad(), self._precision.applied(self._device):
                program, given = self.recorded(graph, tensors), [*tensors.values()]
                if (key := repr(program)) not in compiled:  # the calls may depend on an input's values
                    compiled.clear()
                    with self._failing_as(CompileFailure):
                        compiled[key] = torch_function(program, str(self._device), self._compiler, given)
                        compiled[key](*given)
                with self._failing_as(BackendFailure):
                    return dict(zip(graph.outputs, map(to_array, compiled[key](*given)), strict=True))

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            with torch.no_grad(), self._precision.applied(self._device):
                outputs = self._forward(graph, constants | self._tensors(declared_feeds(graph, feeds)))
            return {name: to_array(outputs[name]) for name in graph.outputs}

        return run_compiled if self._compiler else run

    def recorded(self, graph: Graph, tensors: Mapping[str, Any]) -> dict[str, Any]:
        with CallRecorder([*tensors.values()]) as recorder:
            outputs = self._forward(graph, dict(tensors))
        return recorder.program([outputs[name] for name in graph.outputs])

    def calls_for(self, graph: Graph, arrays: Tensors, pretend: bool) -> dict[str, Any]:
        """With `pretend` no kernel runs on float data, since one has crashed."""
        tensors, mode = self._tensors(arrays), FakeTensorMode(allow_non_fake_inputs=True)
        data = {name for node in graph.nodes for name in node.inputs_as(Role.DATA)[:1]} if pretend else ()
        with torch.no_grad():
            return self.recorded(
                graph, {name: mode.from_tensor(x) if name in data else x for name, x in tensors.items()}
            )

    def gradients(self, graph: Graph, feeds: Tensors, output_gradients: Tensors) -> Tensors:
        self._require_known(graph)
        feeds = declared_feeds(graph, feeds)
        inputs = self._tensors(feeds)
        wanted = {name: inputs[name].requires_grad_() for name in differentiable(graph, feeds)}
        with torch.enable_grad(), self._precision.applied(self._device), self._failing_as(BackendFailure):
            outputs = self._forward(graph, self._tensors(graph.constants) | inputs)
            given = self._tensors(
                {name: array for name, array in output_gradients.items() if outputs[name].requires_grad}
            )
            if given:
                torch.autograd.backward(
                    [outputs[name] for name in given], [given[name].to(outputs[name].dtype) for name in given]
                )
        return {
            name: to_array(torch.zeros_like(x) if x.grad is None else x.grad) for name, x in wanted.items()
        }

    def _tensors(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {name: to_tensor(array, self._device) for name, array in arrays.items()}

    def _forward(self, graph: Graph, tensors: dict[str, Any]) -> dict[str, Any]:
        unread = graph.uses.copy()
        for node in graph.nodes:
            with self._failing_as(BackendFailure), self._device:
                inputs = [tensors[name] if name else None for name in node.inputs]
                results = _OPERATORS[node.op](*inputs, **node.attributes)
            results = results if isinstance(results, tuple) else (results,)
            if any(node.outputs[len(results) :]):
                raise Unsupported(f"torch gives only the first {len(results)} of the outputs of {node}")
            tensors.update(zip(node.outputs, results, strict=False))
            for name in filter(None, node.inputs):
                unread[name] -= 1
                if not unread[name]:
                    del tensors[name]
        return tensors


@cache
def _signature(op: str) -> Signature:
    return signature(_OPERATORS[op])
