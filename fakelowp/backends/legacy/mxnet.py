"""MXNet 1.9.1, with its gradients and with the operators of an extension library."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fakelowp.backends.legacy import legacy_worker
from fakelowp.backends.legacy.mxnet_calls import OPERATORS
from fakelowp.backends.legacy.mxnet_values import Step, Symbol, require
from fakelowp.backends.protocol import Program
from fakelowp.backends.registry import DEFAULT_TIMEOUT
from fakelowp.backends.runtime import Runtime, declared_feeds, differentiable
from fakelowp.errors import BackendFailure, Error, Unsupported, unknown
from fakelowp.files import user_path
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.records import Trait, names_with

_DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")


class MxNet(Runtime):
    """An option such as `MatMul=my_gemm` has an operator of the library run in place of MXNet's own."""

    refusal = re.compile(
        r"(?i)not (yet )?(implemented|support)|unsupported|only supports?|only supported|uniform type"
        r"|Error calling (InferShape|InferType|ParseAttrs)"
    )

    def __init__(self, library: str = "", timeout: str = str(DEFAULT_TIMEOUT), **stand_ins: str) -> None:
        super().__init__("mxnet")
        path = user_path(library).resolve()
        if library and not path.is_file():
            raise Error(f"there is no MXNet extension library at {path}")
        by_lower_case = {op.lower(): op for op in names_with(Trait.COMPUTES)}
        for key in stand_ins:
            if key.lower() not in by_lower_case:
                raise unknown(
                    "option",
                    key,
                    ["library", "format", "timeout", *by_lower_case.values()],
                    "the backend mxnet",
                )
        self._worker = legacy_worker("mxnet", timeout)
        version, added = self._worker.start(str(path) if library else "")
        # On a CPU it has no fp16 products.
        self._declare({"mxnet": version}, preferred_format="fp32", gradients=self.gradients)
        self._added = {name for name in added if not name.startswith("_backward_")}
        for name in stand_ins.values():
            if name not in self._added:
                raise unknown("operator", name, self._added, library or "MXNet, as no library= is given")
        self._stand_ins = {by_lower_case[key.lower()]: name for key, name in stand_ins.items()}

    def _knows(self, node: Node, graph: Graph) -> bool:
        return node.op in (self._added if node.domain else OPERATORS.keys() | self._stand_ins.keys())

    def compile(self, graph: Graph) -> Program:
        steps = self._steps(graph)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            with self._failing_as(BackendFailure):
                results = self._worker.call("run", steps, _tensors(graph, steps, feeds), graph.outputs)
            return {
                name: _restored(name, array, graph)
                for name, array in zip(graph.outputs, results, strict=True)
            }

        return run

    def gradients(self, graph: Graph, feeds: Tensors, output_gradients: Tensors) -> Tensors:
        steps = self._steps(graph)
        tensors = _tensors(graph, steps, feeds)
        # Constants too: FullyConnected leaves its bias's gradient at zero unless its weight has one.
        wanted = differentiable(graph, tensors)
        statistics = {
            name for node in graph.nodes if node.op == "BatchNormalization" for name in node.outputs[1:]
        }
        given = {
            name: np.atleast_1d(array) for name, array in output_gradients.items() if name not in statistics
        }
        with self._failing_as(BackendFailure):
            results = self._worker.call("gradients", steps, tensors, given, wanted)
        found = dict(zip(wanted, results, strict=True))
        return {name: found[name].reshape(feeds[name].shape) for name in graph.inputs if name in found}

    def _steps(self, graph: Graph) -> list[Step]:
        self._require_known(graph)
        return _translate(graph, self._stand_ins | {node.op: node.op for node in graph.nodes if node.domain})


def _tensors(graph: Graph, steps: list[Step], feeds: Mapping[str, np.ndarray]) -> Tensors:
    read = {name for _, inputs, _, _ in steps for name in inputs}.union(graph.outputs)
    constants = {name: array for name, array in graph.constants.items() if name in read}
    tensors = constants | declared_feeds(graph, feeds)
    for array in tensors.values():
        if array.dtype.name not in _DTYPES or not array.size:
            raise Unsupported(f"MXNet has no {array.dtype.name if array.size else 'empty'} tensors")
    return {name: np.atleast_1d(array) for name, array in tensors.items()}


def _restored(name: str, array: np.ndarray, graph: Graph) -> np.ndarray:
    is_scalar = name in graph.types and graph.types[name].shape == () and array.shape == (1,)
    return array.reshape(()) if is_scalar else array


def _translate(graph: Graph, extensions: Mapping[str, str]) -> list[Step]:
    """`extensions` names the library's operator that runs each of these operators of the graph."""
    steps: list[Step] = []
    for node in graph.nodes:
        inputs = [_value(name, graph, steps) if name else None for name in node.inputs]
        if node.op in extensions:
            attributes = {key: str(value) for key, value in node.attributes.items()}
            steps.append(
                (extensions[node.op], list(filter(None, node.inputs)), list(node.outputs), attributes)
            )
            continue
        if node.op == "Pow":
            require(len({graph.types[name].dtype for name in node.inputs}) == 1, "Pow only within one type")
        results = _built_in(node, inputs)
        require(not any(node.outputs[len(results) :]), f"only {len(results)} of the outputs of {node}")
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                steps.append(("reshape", [result.name], [name], {"shape": _shape(name, graph) or (1,)}))
    return steps


def _built_in(node: Node, inputs: list[Symbol | None]) -> list[Symbol]:
    try:
        inspect.signature(OPERATORS[node.op]).bind(*inputs, **node.attributes)
    except TypeError as error:
        raise Unsupported(f"MXNet cannot run {node}: {error}") from None
    results = OPERATORS[node.op](*inputs, **node.attributes)
    return results if isinstance(results, list) else [results]


def _value(name: str, graph: Graph, steps: list[Step]) -> Symbol:
    if name in graph.constants:
        return Symbol(name, steps, graph.constants[name].shape, graph.constants[name])
    made_by_library = name in graph.producers and graph.producers[name].domain
    return Symbol(
        name, steps, () if made_by_library and not graph.types[name].is_static else _shape(name, graph)
    )


def _shape(name: str, graph: Graph) -> tuple[int, ...]:
    require(graph.types[name].is_static, f"to know the shape of {name!r}")
    shape: Any = graph.types[name].shape
    require(0 not in shape, "no empty tensors")
    return shape
