"""Compiled graphs and nets: from named arrays to a session's descriptors, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fakelowp.backends.onnxifi.abi import Descriptors
from fakelowp.backends.onnxifi.payloads import (
    Types,
    is_quantised,
    netdef_payload,
    quantisation,
    static_type,
    types_of,
)
from fakelowp.backends.onnxifi.session import Session
from fakelowp.errors import Error
from fakelowp.frontends.caffe2.blobs import Blob, Int8Tensor, parameter_names, to_blob, to_tensors
from fakelowp.graph import Tensors

Open = Callable[[bytes, Sequence[tuple[str, Blob]]], Session]

# Glow computes in int8. It shifts uint8 inputs itself, and leaves it to the caller to shift results back.
_UINT8_SHIFT = 128


def run_session(
    session: Session, inputs: Sequence[tuple[str, Blob]], outputs: Sequence[tuple[str, Blob]], timeout_ms: int
) -> Tensors:
    """Both lists are in the payload's order, since Glow binds them by position."""
    described = Descriptors(outputs)
    session.run(Descriptors(inputs), described, timeout_ms)
    results: dict[str, Blob] = {}
    for (name, blob), item, array in zip(outputs, described.items, described.arrays, strict=True):
        results[name] = array
        if isinstance(blob, Int8Tensor):
            array += _UINT8_SHIFT
            results[name] = Int8Tensor(array, item.scales[0], item.biases[0] + _UINT8_SHIFT)
    return to_tensors(results)


def unwritten(name: str, types: Types) -> np.ndarray:
    """Room for an output. A float that the library skips is then a NaN."""
    type: Any = static_type(name, types)
    return np.full((*type.shape, type.dtype.itemsize), 0xFF, np.uint8).view(type.dtype).reshape(type.shape)


class NetProgram:
    """The scale of an Int8 input is part of the payload, so a net is compiled for each that it is fed."""

    def __init__(
        self, open: Open, net: Any, inputs: Types, weights: Tensors, outputs: Types, timeout_ms: int
    ) -> None:
        self._open, self._net, self._inputs, self._timeout_ms = open, net, inputs, timeout_ms
        self._weights = {name: array.copy() for name, array in weights.items()}
        self._types = {**outputs, **inputs, **types_of(weights)}
        self._fed = [name for name in net.external_input if name not in weights]
        for name in (*self._fed, *net.external_output):
            static_type(name, self._types)
        quantised = [name for name in net.external_input if is_quantised(name, self._types)]
        self._parameters = [
            each for name in quantised for each in parameter_names(name) if each not in weights
        ]
        self._compiled_for: list[float] | None = None
        if not self._parameters:
            self._compile(self._weights)

    def _compile(self, tensors: Tensors) -> None:
        parameters = [tensors[name].item() for name in self._parameters]
        if parameters != self._compiled_for:
            weights = [
                (name, to_blob(name, tensors)) for name in self._net.external_input if name in self._weights
            ]
            self._session = self._open(
                netdef_payload(self._net, self._types, self._weights, tensors), weights
            )
            self._compiled_for = parameters

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        tensors = dict(self._weights)
        for name in (*self._fed, *self._parameters):
            if name not in feeds:
                raise Error(f"the input {name!r} is missing")
            tensors[name] = np.array(feeds[name], self._inputs[name].dtype, order="C")
        self._compile(tensors)
        inputs = [(name, to_blob(name, tensors)) for name in self._fed]
        outputs = [(name, self._room(name, tensors)) for name in self._net.external_output]
        return run_session(self._session, inputs, outputs, self._timeout_ms)

    def _room(self, name: str, tensors: Tensors) -> Blob:
        array = unwritten(name, self._types)
        if not is_quantised(name, self._types):
            return array
        scale, zero_point = quantisation(name, tensors)
        return Int8Tensor(array, scale, zero_point - _UINT8_SHIFT)
