"""A C subgraph backend's functions, as the Python functions that `register_backend` takes."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.library.devices import Cpu
from fakelowp.library.native import abi
from fakelowp.library.subgraphs import Options


def backend_arguments(definition: abi.CBackend) -> dict[str, Any]:
    own = abi.CBackend.from_buffer_copy(definition)
    return {
        "name": abi.text_of(own.name),
        "options": abi.text_of(own.options),
        "takes": partial(_takes, own.takes) if own.takes else None,
        "review": partial(_review, own.review) if own.review else None,
        "compile": partial(_Program, own) if own.run else None,
    }


def _takes(function: Any, node: Node, graph: Graph, options: Options) -> bool:
    reads = dict.fromkeys(filter(None, node.inputs))
    alone = Graph(
        (node,),
        {name: TensorType() for name in reads if name not in graph.constants},
        tuple(filter(None, node.outputs)),
        {name: graph.constants[name] for name in reads if name in graph.constants},
    )
    return _accepts(function, alone, graph.types, options)


def _review(function: Any, graph: Graph, options: Options) -> bool:
    return _accepts(function, graph, graph.types, options)


def _accepts(function: Any, graph: Graph, types: Mapping[str, TensorType], options: Options) -> bool:
    constants = _dense_constants(graph)
    try:
        abi.invoke(function, _describe_graph(graph, types, constants, options))
    except Unsupported:
        return False
    return True


class _Program:
    def __init__(self, backend: abi.CBackend, graph: Graph, options: Options) -> None:
        for name in graph.producers:
            if not graph.types[name].is_static:
                raise Unsupported(f"the type of {name!r} cannot be inferred, so it cannot be allocated")
        self._run, self._graph, self._options = backend.run, graph, options
        self._constants = {name: Cpu().receive(array) for name, array in graph.constants.items()}
        native = _describe_graph(graph, graph.types, self._constants, options)
        if backend.create:
            abi.invoke(backend.create, native)
            if backend.destroy:
                weakref.finalize(self, backend.destroy, native.state)
        self._state = native.state

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        graph, cpu = self._graph, Cpu()
        for name, array in feeds.items():
            if TensorType.of(array) != graph.inputs[name]:
                raise Unsupported(f"{name!r} is not of the type that the subgraph was compiled for")
        made = {name: cpu.allocate(graph.types[name]) for name in graph.producers}
        native = _describe_graph(graph, graph.types, {**self._constants, **feeds, **made}, self._options)
        native.state = self._state
        abi.invoke(self._run, native)
        for name, array in made.items():
            if cpu.is_overrun(array):
                raise BackendFailure(f"it wrote past the end of {name!r}")
        return {name: made[name] for name in graph.outputs}


def _dense_constants(graph: Graph) -> Tensors:
    return {name: np.asarray(array, order="C") for name, array in graph.constants.items()}


def _describe_graph(
    graph: Graph, types: Mapping[str, TensorType], data: Tensors, options: Options
) -> abi.CGraph:
    tensors = {
        name: ctypes.pointer(abi.describe(data[name]) if name in data else abi.describe_type(types.get(name)))
        for name in (*graph.inputs, *graph.constants, *graph.producers)
    }

    def wiring(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, Any]:
        pointer = ctypes.POINTER(abi.CTensor)
        return {
            "num_inputs": len(inputs),
            "num_outputs": len(outputs),
            "inputs": abi.array_of(pointer, [tensors.get(name) for name in inputs]),
            "outputs": abi.array_of(pointer, [tensors.get(name) for name in outputs]),
        }

    nodes = [
        abi.CNode(
            node.op.encode(),
            node.name.encode(),
            abi.describe_attributes(node.attributes),
            **wiring(node.inputs, node.outputs),
        )
        for node in graph.nodes
    ]
    return abi.CGraph(
        options=abi.describe_attributes(options),
        num_nodes=len(nodes),
        nodes=abi.array_of(abi.CNode, nodes),
        **wiring(list(graph.inputs), graph.outputs),
    )
