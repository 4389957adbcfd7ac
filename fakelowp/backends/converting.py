"""The `format=` option of a real backend: the graph is converted to that float type first."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from ml_dtypes import finfo

from fakelowp.backends.protocol import Abilities, Backend, Program, abilities_of
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.operators.movement.rewrites import making
from fakelowp.profiles import parse_format
from fakelowp.profiles.formats import FP32, format_of
from fakelowp.records import Role, Trait


class Converting:
    def __init__(self, name: str, backend: Backend, format: str) -> None:
        self.name, self._backend, self.format = name, backend, parse_format(format)
        if self.format.dtype is None:
            raise Error(f"{self.format} is not a type that a graph can declare, so {name} cannot run it")
        self._dtype: np.dtype = self.format.dtype
        own = abilities_of(backend)
        why, gradients = own.why_unsupported, own.gradients
        self.abilities = Abilities(
            own.versions,
            format=self.format,
            preferred_format=self.format.name,
            gradients=gradients and partial(self._gradients, gradients),
            why_unsupported=why and (lambda graph, position: why(self._converted(graph), position)),
        )
        # `supports` is asked about each node of a graph in turn.
        self._converted = lru_cache(maxsize=1)(partial(convert, dtype=self._dtype))

    def supports(self, node: Node, graph: Graph) -> bool:
        converted = self._converted(graph)
        return self._backend.supports(converted.nodes[graph.nodes.index(node)], converted)

    def compile(self, graph: Graph) -> Program:
        converted = self._converted(graph)
        program = self._backend.compile(converted)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            return self._widened(program(_fed(converted, feeds)), graph)

        if hasattr(program, "placement"):
            run.placement = program.placement  # type: ignore[attr-defined]
        return run

    def _gradients(
        self, differentiate: Callable[..., Tensors], graph: Graph, feeds: Tensors, output_gradients: Tensors
    ) -> Tensors:
        converted = self._converted(graph)
        given = {name: _cast(array, self._dtype) for name, array in output_gradients.items()}
        return self._widened(differentiate(converted, _fed(converted, feeds), given), graph)

    @default_flags
    def _widened(self, results: Tensors, graph: Graph) -> Tensors:
        """A result gets the type that the user's graph declares, unless that would round it."""
        widened = dict(results)
        for name, array in results.items():
            declared = graph.types[name].dtype if name in graph.types else None
            format = format_of(declared)
            if format and array.dtype == self._dtype and format.holds(self.format):
                widened[name] = array.astype(declared)
        return widened


@default_flags
def convert(graph: Graph, dtype: np.dtype) -> Graph:
    """The graph with all of its float data in one type. Nodes keep their positions."""
    kept = _parameters(graph)
    inputs = {
        name: replace(type, dtype=dtype) if format_of(type.dtype) and name not in kept else type
        for name, type in graph.inputs.items()
    }
    constants = {
        name: array if name in kept else _constant(array, dtype) for name, array in graph.constants.items()
    }
    nodes = tuple(_retyped(node, dtype) if kept.isdisjoint(node.outputs) else node for node in graph.nodes)
    return replace(graph, nodes=nodes, inputs=inputs, constants=constants, mixed=None)


def _parameters(graph: Graph) -> set[str]:
    """The tensors that only ever end up as parameters, such as the scales of a Resize."""
    data = set(graph.outputs)
    parameters: set[str] = set()
    for node in reversed(graph.nodes):
        makes_data = not data.isdisjoint(node.outputs) or parameters.isdisjoint(node.outputs)
        for position, name in enumerate(node.inputs):
            (data if makes_data and node.operator.role(position) is not Role.INDEX else parameters).add(name)
    codes = (node.inputs_as(Role.TABLE) for node in graph.nodes if node.has(Trait.DEQUANTISES))
    return (parameters - data).union(*codes)


def _retyped(node: Node, dtype: np.dtype) -> Node:
    if node.has(Trait.QUANTISES) or not format_of(node.made_dtype):
        return node.with_subgraphs(lambda subgraph: convert(subgraph, dtype))
    return making(node, dtype, _constant)


@default_flags
def _cast(array: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    if not (format_of(array.dtype) and format_of(dtype)):
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def _constant(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As in the profiles, a mask's "lowest number", -FLT_MAX, becomes that of the new type."""
    if array.dtype == np.float32 and (extreme := np.abs(array) == FP32.largest).any():
        array = np.where(extreme, np.sign(array) * min(float(finfo(dtype).max), FP32.largest), array)
    return _cast(array, dtype)


def _fed(graph: Graph, feeds: Mapping[str, np.ndarray]) -> Tensors:
    return {name: _cast(feeds[name], type.dtype) for name, type in graph.inputs.items()}
