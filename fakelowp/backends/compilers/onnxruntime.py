"""ONNX Runtime, on one execution provider."""

import ctypes
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from fakelowp.backends.compilers.base import Compiler, Executable, trains
from fakelowp.errors import Error, unknown
from fakelowp.graph import Graph, Node

# It reads this while it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_FATAL_ONLY = 4  # errors arrive as exceptions


class OnnxRuntime(Compiler):
    needs_static_shapes = False
    refusal = re.compile(
        r"(?i)NOT_IMPLEMENTED|unsupported|not supported|only supports?"
        r"|No Op registered|not a registered|Type Error: Type"
        r"|fallback to CPU EP has been explicitly disabled|official support for domain"
    )

    def __init__(self, provider: str = "CPU") -> None:
        super().__init__("onnxruntime")
        onnxruntime.disable_telemetry_events()
        self._provider = _provider_named(provider)
        self.versions = {"onnxruntime": onnxruntime.__version__, "provider": self._provider}

    def _knows(self, node: Node, graph: Graph) -> bool:
        return node.domain == "com.microsoft" or super()._knows(node, graph)

    def _build(self, model: onnx.ModelProto) -> Executable:
        for output in model.graph.output:
            if not output.type.tensor_type.elem_type:  # it infers the results of its own operators
                output.ClearField("type")
        first = self._session(model)
        if not trains(model):
            return first
        # It writes the new running statistics over the old, be they weights or inputs.
        return lambda arrays: self._session(model)([array.copy() for array in arrays])

    def _session(self, model: onnx.ModelProto) -> Executable:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if threads := os.environ.get("FAKELOWP_THREADS", "").strip():
            options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
        if self._provider != _CPU:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=[self._provider], enable_fallback=False
        )
        if session.get_providers()[0] != self._provider:
            raise Error(f"ONNX Runtime could not start {self._provider}; check its drivers and libraries")
        names = [value.name for value in model.graph.input]

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            values = dict(zip(names, map(_to_value, arrays), strict=True))
            return list(map(_to_array, session.run_with_ort_values(None, values)))

        return run


def _provider_named(text: str) -> str:
    def short(name: str) -> str:
        return name.lower().removesuffix(_SUFFIX.lower())

    known, available = onnxruntime.get_all_providers(), onnxruntime.get_available_providers()
    provider = next((name for name in known if short(name) == short(text)), None)
    if not provider:
        raise unknown("execution provider", short(text), [name.removesuffix(_SUFFIX) for name in known])
    if provider not in available:
        raise Error(f"this build of ONNX Runtime lacks {provider}; it has {', '.join(available)}")
    return provider


# ONNX Runtime's own conversions know only NumPy's types, so bf16 and fp8 go as bits.
def _to_value(array: np.ndarray) -> Any:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), element)


def _to_array(value: Any) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype.isbuiltin == 1:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtype).reshape(value.shape()).copy()
