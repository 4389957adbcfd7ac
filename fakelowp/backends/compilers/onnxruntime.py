"""ONNX Runtime, on one execution provider."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from fakelowp.backends.compilers.base import Compiler, Executable, trains
from fakelowp.backends.runtime import Shortcuts
from fakelowp.errors import Error, unknown
from fakelowp.frontends.onnx_downgrades import set_opset
from fakelowp.graph import Graph, Node
from fakelowp.graph.export import bytes_or_path
from fakelowp.graph.model import single_node
from fakelowp.records import Trait

# It reads this while it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_CUDA = f"CUDA{_SUFFIX}"
_BF16_PRODUCTS = "mlas.enable_gemm_fastmath_arm64_bfloat16"
_FATAL_ONLY = 4  # errors arrive as exceptions


class OnnxRuntime(Compiler):
    needs_static_shapes = False
    refusal = re.compile(
        r"(?i)NOT_IMPLEMENTED|unsupported|not supported|only supports?"
        r"|No Op registered|not a registered|Type Error: Type"
        r"|fallback to CPU EP has been explicitly disabled|official support for domain"
    )

    def __init__(
        self,
        provider: str = "CPU",
        tf32: str = "false",
        bf16_products: str = "false",
        reduced_reduction: str = "false",
        fp16_accumulation: str = "false",
    ) -> None:
        super().__init__("onnxruntime")
        shortcuts = Shortcuts.parse(
            tf32=tf32,
            bf16_products=bf16_products,
            reduced_reduction=reduced_reduction,
            fp16_accumulation=fp16_accumulation,
        )
        onnxruntime.disable_telemetry_events()
        self._provider = _provider_named(provider)
        versions = {"onnxruntime": onnxruntime.__version__, "provider": self._provider}
        self._config = {_BF16_PRODUCTS: str(int(shortcuts.bf16_products))}
        self._provider_options, self._environment = {}, {}
        if self._provider == _CUDA:
            self._provider_options["use_tf32"] = str(int(shortcuts.tf32))
            # Bit 0 accumulates in fp16, and bit 1 forbids reductions in fp16.
            bits = 1 if shortcuts.fp16_accumulation else 0 if shortcuts.reduced_reduction else 2
            self._environment["ORT_CUDA_GEMM_OPTIONS"] = str(bits)
        elif shortcuts.tf32 or shortcuts.reduced_reduction or shortcuts.fp16_accumulation:
            raise Error(f"tf32, reduced_reduction and fp16_accumulation need provider=CUDA, not {provider}")
        elif self._provider == _CPU:
            versions["use_tf32"] = "0"
        else:
            versions["precision"] = "the provider's defaults"
        self._declare(versions | self._config | self._provider_options | self._environment)
        self.opsets = range(self.opsets.start, next(filter(_loads, reversed(self.opsets))) + 1)

    def _knows(self, node: Node, graph: Graph) -> bool:
        # A few of its own operators are in ONNX's domain.
        return node.domain in ("", "com.microsoft", "com.microsoft.nchwc") and not node.has(Trait.OWN)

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
        for key, value in self._config.items():
            options.add_session_config_entry(key, value)
        if threads := os.environ.get("FAKELOWP_THREADS", "").strip():
            options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
        if self._provider != _CPU:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with bytes_or_path(model) as source:
            providers = [(self._provider, self._provider_options)]
            session = onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)
        if session.get_providers()[0] != self._provider:
            raise Error(f"ONNX Runtime could not start {self._provider}; check its drivers and libraries")
        names = [value.name for value in model.graph.input]

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            values = dict(zip(names, map(_to_value, arrays), strict=True))
            with _environment(self._environment):
                return list(map(_to_array, session.run_with_ort_values(None, values)))

        return run


def _loads(opset: int) -> bool:
    """Whether this build reads models of the opset."""
    model = single_node("Identity", {"x": np.zeros(1, np.float32)}).to_onnx()
    set_opset(model, opset)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, [_CPU], enable_fallback=False)
    except Exception:  # its exceptions have no other common base
        return False
    return True


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved)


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


# ONNX Runtime's own conversions know only NumPy's types, so the others go as ONNX stores them.
def _to_value(array: np.ndarray) -> Any:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    stored = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, stored.data_type)
    ctypes.memmove(value.data_ptr(), stored.raw_data, min(len(stored.raw_data), value.tensor_size_in_bytes()))
    return value


def _to_array(value: Any) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype.isbuiltin == 1:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    stored = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(stored).copy()
