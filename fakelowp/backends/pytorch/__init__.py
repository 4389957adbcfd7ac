"""PyTorch in eager mode: one call, or a few, for each node."""

import re
from collections.abc import Mapping
from functools import cache
from inspect import Signature, signature
from typing import Any

import numpy as np
import torch

from fakelowp.backends.protocol import Program
from fakelowp.backends.pytorch.layers import LAYERS
from fakelowp.backends.pytorch.moves import MOVES
from fakelowp.backends.pytorch.pointwise import POINTWISE
from fakelowp.backends.pytorch.precision import TorchSettings
from fakelowp.backends.pytorch.tensors import to_array, to_tensor
from fakelowp.backends.runtime import Runtime, Shortcuts, declared_feeds, differentiable
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.graph import Graph, Node, Tensors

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
    ) -> None:
        super().__init__("torch")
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
        self._declare(versions | self._precision.record(), gradients=self.gradients)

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
        constants = self._tensors(graph.constants)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            with torch.no_grad(), self._precision.applied(self._device):
                outputs = self._forward(graph, constants | self._tensors(declared_feeds(graph, feeds)))
            return {name: to_array(outputs[name]) for name in graph.outputs}

        return run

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
