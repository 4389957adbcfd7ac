"""Runs a list of MXNet operator calls, in the second interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet
import numpy as np

Tensors = dict[str, np.ndarray]


def start(library: str) -> tuple[str, list[str]]:
    """Returns MXNet's version, and the operators that the extension library adds."""
    before = set(mxnet.operator.get_all_registered_operators())
    if library:
        mxnet.library.load(library)
    return mxnet.__version__, sorted(set(mxnet.operator.get_all_registered_operators()) - before)


def _forward(steps: Sequence[Any], tensors: Tensors, wanted: Sequence[str]) -> dict[str, Any]:
    arrays = {name: mxnet.nd.array(array, dtype=array.dtype) for name, array in tensors.items()}
    for name in wanted:
        arrays[name].attach_grad()
    for op, inputs, outputs, parameters in steps:
        operands = [arrays[name] for name in inputs]
        if op == "BatchNorm" and not parameters["use_global_stats"]:
            results = _train_batch_norm(operands, parameters)
        else:
            results = getattr(mxnet.nd, op)(*operands, **parameters)
        arrays.update(zip(outputs, results if isinstance(results, list) else [results]))  # noqa: B905
    return arrays


def _train_batch_norm(operands: list[Any], parameters: dict[str, Any]) -> list[Any]:
    """MXNet updates the running statistics in place, and on a CPU only in the backward pass."""
    with mxnet.autograd.pause():
        copies = [operand.copy() for operand in operands]
        statistics = [operand.copy() for operand in operands[3:]]
        copies[0].attach_grad()
        with mxnet.autograd.record():
            y = mxnet.nd.BatchNorm(*copies, **parameters)
        y.backward(mxnet.nd.zeros_like(y))
    if mxnet.autograd.is_recording():
        y = mxnet.nd.BatchNorm(*operands[:3], *statistics, **parameters)
    return [y, *copies[3:]]


def run(steps: Sequence[Any], tensors: Tensors, outputs: Sequence[str]) -> list[np.ndarray]:
    arrays = _forward(steps, tensors, ())
    return [arrays[name].asnumpy() for name in outputs]


def gradients(
    steps: Sequence[Any], tensors: Tensors, given: Tensors, wanted: Sequence[str]
) -> list[np.ndarray]:
    with mxnet.autograd.record():
        arrays = _forward(steps, tensors, wanted)
    heads = [mxnet.nd.array(array, dtype=arrays[name].dtype) for name, array in given.items()]
    if heads:
        mxnet.autograd.backward([arrays[name] for name in given], heads)
    return [arrays[name].grad.asnumpy() for name in wanted]
