"""Writes out a choice of precisions as a graph's own types, with Casts between them."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.graph import Graph, Node
from fakelowp.graph.coverage import is_built_in
from fakelowp.graph.extremes import with_extremes_clamped
from fakelowp.graph.model import claim_name
from fakelowp.graph.movement import MOVES
from fakelowp.graph.precision import data_positions, is_mixed
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import BF16, FP16, FP32, format_of

FLOAT32 = np.dtype(np.float32)
_CONVERTIBLE = (FP16, BF16, FP32)
_SHARES_ITS_TYPE = ("Pow", "BatchNormalization")  # with its parameters, in the form that runtimes take
_SOURCES = ("Cast", "CastLike", "ConstantOfShape")


class Mixer:
    """`choices` has the nodes that compute in the narrow type unless they are kept in fp32.

    Moves and Casts have no precision of their own: each takes the type that loses nothing.
    """

    def __init__(self, graph: Graph, arithmetic: Arithmetic) -> None:
        self.graph, self._arithmetic, self.narrow = graph, arithmetic, np.dtype(arithmetic.format.dtype)
        self._dtypes = {name: type.dtype for name, type in graph.types.items()}
        self._converted: dict[tuple[str, np.dtype], np.ndarray] = {}
        retyped = [node for node in graph.nodes if self._can_be_retyped(node)]
        self.carriers = {
            node for node in retyped if node.op in (*MOVES, *_SOURCES) and self._makes_float(node)
        }
        narrow_types = {dtype for name, dtype in self._dtypes.items() if self._is_narrow(name)}
        mixed = is_mixed(graph) and bool(narrow_types)
        self.is_mixed_already = mixed and narrow_types == {self.narrow}
        self.choices = [
            node
            for node in retyped
            if node.op not in (*MOVES, *_SOURCES) and (not mixed or self._is_narrow(self.data_of(node)[0]))
        ]
        self._shape_readers = {
            node for node in graph.nodes if node.op in ("Shape", "Size") and not node.domain
        }

    def _is_convertible(self, name: str) -> bool:
        return format_of(self._dtypes.get(name)) in _CONVERTIBLE

    def _is_narrow(self, name: str) -> bool:
        return self._is_convertible(name) and self._dtypes[name] != FLOAT32

    def _makes_float(self, node: Node) -> bool:
        return self._is_convertible(node.outputs[0])

    def _can_be_retyped(self, node: Node) -> bool:
        if not is_built_in(node) or node.op in ("Range", "OneHot"):
            return False
        return self._makes_float(node) if node.op in _SOURCES else bool(self.data_of(node))

    def _positions(self, node: Node) -> list[int]:
        if node.op in _SHARES_ITS_TYPE:
            positions = [*range(len(node.inputs))] if self._is_convertible(node.inputs[0]) else []
        else:
            positions = [0] if node.op in _SOURCES else data_positions(node)
        return [position for position in positions if self._is_convertible(node.inputs[position])]

    def data_of(self, node: Node) -> list[str]:
        """The float inputs that take the node's type."""
        return [node.inputs[position] for position in self._positions(node)]

    def _wanted_wide(self, narrow_nodes: Collection[Node]) -> set[str]:
        """The tensors that some node reads in fp32, or that become a wide output."""
        wanted = {name for name in self.graph.outputs if not self._is_narrow(name)}
        for node in reversed(self.graph.nodes):
            if node in self.carriers:
                wanted.update(self.data_of(node) if wanted.intersection(node.outputs) else ())
            elif node in narrow_nodes:
                wanted.update(set(node.inputs) - set(self.data_of(node)))
            elif node not in self._shape_readers:
                wanted.update(node.inputs)
        return wanted

    def _constant_as(self, name: str, dtype: np.dtype) -> np.ndarray:
        """Kept from one mix to the next."""
        if (name, dtype) not in self._converted:
            array = with_extremes_clamped(self.graph.constants[name], self._arithmetic)
            with np.errstate(over="ignore"):
                self._converted[name, dtype] = array.astype(dtype)
        return self._converted[name, dtype]

    def mix(self, kept: Collection[Node]) -> Graph:
        """The inputs and outputs keep their types."""
        graph, narrow_nodes, chosen = self.graph, set(self.choices) - set(kept), set(self.choices)
        wanted_wide, writer = self._wanted_wide(narrow_nodes), _Writer(self.graph, self._constant_as)
        for node in graph.nodes:
            data = self.data_of(node)
            if node in self.carriers:
                computed = [writer.dtypes[name] for name in data if name in graph.producers]
                unrounded = len(computed) < len(data) or not data
                is_wide = FLOAT32 in computed or (unrounded and not wanted_wide.isdisjoint(node.outputs))
                dtype = FLOAT32 if is_wide else self.narrow
                writer.add(_making(node, dtype, bool(data)), self._positions(node), dtype)
            elif node in chosen:
                dtype = self.narrow if node in narrow_nodes else FLOAT32
                writer.add(
                    node if node in narrow_nodes else replace(node, pinned=""), self._positions(node), dtype
                )
            elif data and (node in self._shape_readers or node.op in _SOURCES):
                writer.add(node, [0], writer.dtypes[data[0]])
            else:
                writer.add(node, [], None)
        return writer.finish()


def _making(node: Node, dtype: np.dtype, reads_float: bool) -> Node:
    if node.op == "ConstantOfShape":
        with np.errstate(over="ignore"):
            return replace(
                node, attributes={"value": node.attributes.get("value", np.zeros(1)).astype(dtype)}
            )
    if node.op not in _SOURCES:
        return node
    if reads_float:  # the writer casts wherever that is needed
        return replace(node, op="Identity", inputs=node.inputs[:1], attributes={})
    return replace(
        node, op="Cast", inputs=node.inputs[:1], attributes={"to": np_dtype_to_tensor_dtype(dtype)}
    )


class _Writer:
    """Collects nodes, and gives each its inputs in the type that it needs."""

    def __init__(self, graph: Graph, constant_as: Callable[[str, np.dtype], np.ndarray]) -> None:
        self._graph, self._constant_as = graph, constant_as
        self.dtypes = {name: type.dtype for name, type in graph.types.items()}
        self._nodes: list[Node] = []
        self._constants = dict(graph.constants)
        self._taken = {*self.dtypes, *(node.name for node in graph.nodes)}
        self._homes: dict[str, str] = {}  # where a graph output is before it is cast to its own type
        self._versions: dict[tuple[str, np.dtype], str] = {}

    def _fresh(self, name: str, dtype: np.dtype) -> str:
        return claim_name(f"{name}/{format_of(dtype)}", self._taken)

    def _cast(self, source: str, target: str, dtype: np.dtype, name: str) -> None:
        self._nodes.append(Node("Cast", (source,), (target,), {"to": np_dtype_to_tensor_dtype(dtype)}, name))

    def _read(self, name: str, dtype: np.dtype | None) -> str:
        home = self._homes.get(name, name)
        if not name or dtype is None or self.dtypes[name] == dtype:
            return home
        if (name, dtype) not in self._versions:
            version = self._versions[name, dtype] = self._fresh(name, dtype)
            if name in self._graph.constants:
                self._constants[version] = self._constant_as(name, dtype)
            else:
                self._cast(home, version, dtype, version)
        return self._versions[name, dtype]

    def add(self, node: Node, positions: Collection[int], dtype: np.dtype | None) -> None:
        """The inputs at `positions`, and the results that had their type, take `dtype`."""
        types = self._graph.types
        inputs = tuple(
            name and self._read(name, dtype if position in positions else types[name].dtype)
            for position, name in enumerate(node.inputs)
        )
        # LayerNormalization's statistics are fp32 whatever its data is.
        following = node.outputs[:1] if node.op == "LayerNormalization" else node.outputs
        for name in filter(None, following if dtype is not None else ()):
            declared = types[name].dtype
            if dtype is not None and format_of(declared) and declared != dtype:
                self.dtypes[name] = dtype
                if name in self._graph.outputs:
                    self._homes[name] = self._fresh(name, dtype)
        outputs = tuple(self._homes.get(name, name) for name in node.outputs)
        self._nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def finish(self) -> Graph:
        graph = self._graph
        for name, home in self._homes.items():
            dtype = np.dtype(graph.types[name].dtype)
            self._cast(home, name, dtype, self._fresh(name, dtype))
        mixed = replace(graph, nodes=tuple(self._nodes), constants=self._constants, mixed=True)
        return replace(mixed.pruned(), inputs=graph.inputs)
