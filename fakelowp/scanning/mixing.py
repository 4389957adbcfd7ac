"""Writes out a choice of precisions as a graph's own types, with Casts between them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from fakelowp.graph import Graph, Node
from fakelowp.graph.model import claim_name
from fakelowp.graph.precision import float_formats, is_mixed, with_extremes_clamped
from fakelowp.operators.movement.rewrites import cast_node, making, without_cast
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import BF16, FP16, FP32, format_of
from fakelowp.records import Role, Trait
from fakelowp.scanning.layers import all_graphs
from fakelowp.scanning.measures import relative_error

FLOAT32 = np.dtype(np.float32)
_CONVERTIBLE = (FP16, BF16, FP32)
_LARGE = 2**16  # elements of a weight that is worth storing narrow for an fp32 node
# Parameters share the data's type, in the form that runtimes take.
_SHARING = (Role.DATA, Role.PARAMETER, Role.STATISTIC, Role.VARIANCE)


class Mixer:
    """`choices` has the nodes that compute in the narrow type unless they are kept in fp32.

    Moves and Casts have no precision of their own: each takes the type that loses nothing. A look-up in a
    table is a choice all the same, or one wide reader would keep the whole table wide.
    """

    def __init__(
        self, graph: Graph, arithmetic: Arithmetic, seen: Mapping[str, np.dtype], mixed: bool | None = None
    ) -> None:
        """`seen` has the types that only a run can tell. A subgraph is told whether the model is `mixed`."""
        self.graph, self._arithmetic, self.narrow = graph, arithmetic, np.dtype(arithmetic.format.dtype)
        self.dtypes = {name: seen.get(name, type.dtype) for name, type in graph.types.items()}
        self._converted: dict[tuple[str, np.dtype], np.ndarray] = {}
        narrow_types = float_formats(graph) & {FP16, BF16}
        mixed = is_mixed(graph) and bool(narrow_types) if mixed is None else mixed
        self.is_mixed_already = mixed and narrow_types == {arithmetic.format}
        self._inner = {
            subgraph: Mixer(subgraph, arithmetic, {}, mixed)
            for node in graph.nodes
            if node.is_built_in
            for subgraph in node.subgraphs.values()
        }
        retyped = [node for node in graph.nodes if self._can_be_retyped(node)]
        moves = {node for node in retyped if node.has(Trait.MOVES | Trait.CASTS) and not self._looks_up(node)}
        self.carriers = {node for node in moves if self._makes_float(node)}
        self.choices: list[Node] = [
            node
            for node in retyped
            if node not in moves and (not mixed or self._is_narrow(self.data_of(node)[0]))
        ] + [node for inner in self._inner.values() for node in inner.choices]

    def _looks_up(self, node: Node) -> bool:
        data, constants = self.data_of(node), self.graph.constant_names
        picks = not (node.has(Trait.RESHAPES) or _is_source(node) or node.outputs[0] in constants)
        return picks and len(data) == 1 and data[0] in constants and self._makes_float(node)

    @cached_property
    def _storable(self) -> set[str]:
        """The large weights that the narrow type holds to its full precision."""
        ulp = 2.0**-self._arithmetic.format.mantissa_bits
        return {
            name
            for name, array in self.graph.constants.items()
            if _is_large_weight(array) and relative_error(self.constant_as(name, self.narrow), array) <= ulp
        }

    def can_be_compact(self, kept: Collection[str]) -> bool:
        return any(
            _is_large_weight(x) for graph in all_graphs(self.mix(kept)) for x in graph.constants.values()
        )

    def _is_convertible(self, name: str) -> bool:
        return format_of(self.dtypes.get(name)) in _CONVERTIBLE

    def _is_narrow(self, name: str) -> bool:
        return self._is_convertible(name) and self.dtypes[name] != FLOAT32

    def _makes_float(self, node: Node) -> bool:
        return self._is_convertible(node.outputs[0])

    def _can_be_retyped(self, node: Node) -> bool:
        is_typed = node.has(Trait.STAYS_WIDE | Trait.QUANTISES | Trait.DEQUANTISES) or node.operator.typed_by
        if is_typed or node.subgraphs or not node.is_built_in:
            return False
        return self._makes_float(node) if _is_source(node) else bool(self.data_of(node))

    def _positions(self, node: Node) -> list[int]:
        has_data = any(map(self._is_convertible, node.inputs_as(Role.DATA)))
        positions = [0] if _is_source(node) else node.positions_of(*_SHARING) if has_data else []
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
            elif not node.has(Trait.READS_SHAPE):
                wanted.update(node.inputs)
        return wanted

    def constant_as(self, name: str, dtype: np.dtype) -> np.ndarray:
        """Kept from one mix to the next."""
        if (name, dtype) not in self._converted:
            array = with_extremes_clamped(self.graph.constants[name], self._arithmetic)
            with np.errstate(over="ignore"):
                self._converted[name, dtype] = array.astype(dtype)
        return self._converted[name, dtype]

    def mix(self, kept: Collection[str], compact: bool = False) -> Graph:
        """The inputs and outputs keep their types. If `compact`, large weights are all stored narrow."""
        graph, chosen = self.graph, set(self.choices)
        narrow_nodes = {node for node in chosen if node.name not in kept}
        stored = dict.fromkeys(self._storable if compact else (), self.narrow)
        wanted_wide, writer = self._wanted_wide(narrow_nodes), _Writer(self, stored)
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
            elif node.subgraphs and node.is_built_in:
                writer.add(node.with_subgraphs(lambda each: self._inner[each].mix(kept, compact)), [], None)
            elif data and (node.has(Trait.READS_SHAPE) or _is_source(node)):
                writer.add(node, [0], writer.dtypes[data[0]])
            else:
                writer.add(node, [], None)
        return writer.finish()


def _is_large_weight(array: np.ndarray) -> bool:
    return array.dtype == FLOAT32 and array.ndim > 1 and array.size >= _LARGE


def _is_source(node: Node) -> bool:
    """Whether it chooses its result's type."""
    return node.has(Trait.CASTS) or bool(node.operator.makes)


@np.errstate(over="ignore")
def _making(node: Node, dtype: np.dtype, reads_float: bool) -> Node:
    if not _is_source(node):
        return node
    return without_cast(node) if reads_float else making(node, dtype, np.ndarray.astype)  # the writer casts


class _Writer:
    """Collects nodes, and gives each its inputs in the type that it needs."""

    def __init__(self, mixer: Mixer, stored: Mapping[str, np.dtype]) -> None:
        """The constants in `stored` have that type in the file, and a Cast for readers of another."""
        self._graph = graph = mixer.graph
        self._constant_as, self._stored = mixer.constant_as, stored
        self._declared, self.dtypes = mixer.dtypes, dict(mixer.dtypes)
        self._nodes: list[Node] = []
        self._constants = dict(graph.constants)
        self._taken = {*self.dtypes, *(node.name for node in graph.nodes)}
        self._homes: dict[str, str] = {}  # where a graph output is before it is cast to its own type
        self._versions: dict[tuple[str, np.dtype], str] = {}

    def _fresh(self, name: str, dtype: np.dtype) -> str:
        return claim_name(f"{name}/{format_of(dtype)}", self._taken)

    def _read(self, name: str, dtype: np.dtype | None) -> str:
        home = self._homes.get(name, name)
        if not name or dtype is None or (self.dtypes[name] == dtype and name not in self._stored):
            return home
        if (name, dtype) not in self._versions:
            version = self._versions[name, dtype] = self._fresh(name, dtype)
            if self._stored.get(name, dtype) != dtype:
                self._nodes.append(cast_node(self._read(name, self._stored[name]), version, dtype))
            elif name in self._graph.constants:
                self._constants[version] = self._constant_as(name, dtype)
            else:
                self._nodes.append(cast_node(home, version, dtype))
        return self._versions[name, dtype]

    def add(self, node: Node, positions: Collection[int], dtype: np.dtype | None) -> None:
        """The inputs at `positions`, and the results that had their type, take `dtype`."""
        inputs = tuple(
            name and self._read(name, dtype if position in positions else self._declared[name])
            for position, name in enumerate(node.inputs)
        )
        following = [name for at, name in enumerate(node.outputs) if node.operator.result(at) != "statistic"]
        for name in filter(None, following if dtype is not None else ()):
            declared = self._declared[name]
            if dtype is not None and format_of(declared) and declared != dtype:
                self.dtypes[name] = dtype
                if name in self._graph.outputs:
                    self._homes[name] = self._fresh(name, dtype)
        outputs = tuple(self._homes.get(name, name) for name in node.outputs)
        self._nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def finish(self) -> Graph:
        graph = self._graph
        for name, home in self._homes.items():
            dtype = np.dtype(self._declared[name])
            self._nodes.append(cast_node(home, name, dtype, self._fresh(name, dtype)))
        mixed = replace(graph, nodes=tuple(self._nodes), constants=self._constants, mixed=True)
        return replace(mixed.pruned(), inputs=graph.inputs)
