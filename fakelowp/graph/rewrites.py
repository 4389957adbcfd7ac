"""Changes to a graph before it runs. A profile's rewrites alter which roundings happen, and so the bits.

A rewrite never computes. New weights are nodes pinned to fp32, which each engine evaluates itself.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fakelowp.graph.custom import CUSTOM_OPERATORS, is_registered
from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Fragment, Node, TensorType
from fakelowp.graph.precision import cast_rule, float_formats, is_mixed
from fakelowp.profiles import REWRITES, Profile
from fakelowp.profiles.formats import FP32
from fakelowp.records import Registry, Role, Trait

FP32_PIN = "fp32,fma=false"

# A rule sees each unpinned node once, after its producers. It returns what takes the node's place:
# the node itself if it does not match, or None if the node is gone.
rewrites = Registry[Callable[["Editor", Node], Node | None]]("rewrites")


def rewrite(graph: Graph, profile: Profile, like_glow: bool = True) -> Graph:
    """The graph after `profile.rewrites`, with the same inputs and outputs; itself if none applies."""
    graph = _with_wide_geometry(_with_subgraphs_rewritten(graph, profile), profile)
    rules = [rewrites.all[name] for name in REWRITES if name in profile.rewrites]
    if not rules:
        return graph
    editor = Editor(graph, like_glow)
    for original in graph.nodes:
        node: Node | None = editor.redirected(original)
        for rule in rules:
            if node and not node.pinned and not node.domain:
                node = rule(editor, node)
        if node:
            editor.append(node)
    return editor.finish()


def _with_subgraphs_rewritten(graph: Graph, profile: Profile) -> Graph:
    def rewritten(subgraph: Graph) -> Graph:
        told = replace(subgraph, mixed=is_mixed(graph))
        return subgraph if (result := rewrite(told, profile)) is told else result

    nodes = tuple(node.with_subgraphs(rewritten) for node in graph.nodes)
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


def _with_wide_geometry(graph: Graph, profile: Profile) -> Graph:
    """Pins to fp32 the nodes that only work out a shape.

    In fp16, a scale of 0.1 would make 9 pixels of 100, and a range up to 2049 would end a step early.
    """
    shaped = [node for node in graph.nodes if node.has(Trait.FLOAT_SHAPE)]
    if not shaped or cast_rule(graph, profile) == "declared" or FP32 not in float_formats(graph):
        return graph
    reads = Counter(name for node in shaped for name in node.inputs_as(Role.INDEX))
    pinned = {}
    for node in reversed(graph.nodes):
        is_read = any(reads[name] for name in node.outputs)
        serves_only_that = is_read and all(reads[name] == graph.uses[name] for name in node.outputs)
        decides_a_shape = serves_only_that or (node.has(Trait.FLOAT_SHAPE) and node.has(Trait.MOVES))
        if decides_a_shape and not (node.pinned or node.domain or node.has(Trait.READS_SHAPE)):
            pinned[node] = replace(node, pinned=FP32_PIN)
            reads.update(filter(None, node.inputs))
    return replace(graph, nodes=tuple(pinned.get(node, node) for node in graph.nodes)) if pinned else graph


def with_baselines(graph: Graph) -> Graph:
    """The graph with each custom node replaced by its baseline; the same object if none has one."""
    baselines = {
        node: found
        for node in graph.nodes
        if node.is_custom and is_registered(node)
        if (found := CUSTOM_OPERATORS[node.op].baseline_of(node, graph.types)) is not None
    }
    if not baselines:
        return graph
    parts = [baselines.get(node) or Fragment([node], {}) for node in graph.nodes]
    nodes = tuple(node for part in parts for node in part.nodes)
    constants = {
        **graph.constants,
        **{name: array for part in parts for name, array in part.constants.items()},
    }
    return replace(graph, nodes=nodes, constants=constants, mixed=is_mixed(graph))


class Editor:
    """A graph that is being rebuilt node by node, in topological order."""

    def __init__(self, graph: Graph, like_glow: bool = True) -> None:
        self.graph = graph
        self.like_glow = like_glow  # whether to leave out the folds that Glow misses
        self.folded: set[str] = set()  # constants that were computed in fp32 and are not yet rounded
        self._nodes: dict[Node, None] = {}
        self._producers: dict[str, Node] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._made: set[str] = set()
        self._redirections: dict[str, str] = {}
        self._renamed_from: dict[str, str] = {}
        self._extra_uses: Counter[str] = Counter()

    def finish(self) -> Graph:
        nodes = tuple(self._nodes)
        if nodes == self.graph.nodes:
            return self.graph
        constants = {**self.graph.constants, **self._constants}
        # A new fp32 constant must not make a half graph look mixed.
        return replace(self.graph, nodes=nodes, constants=constants, mixed=is_mixed(self.graph))

    def append(self, node: Node) -> None:
        self._nodes[node] = None
        self._producers.update(dict.fromkeys(node.outputs, node))

    def remove(self, *nodes: Node) -> None:
        for node in nodes:
            del self._nodes[node]

    def redirect(self, name: str, source: str) -> None:
        """Later nodes read `source` in place of `name`."""
        self._redirections[name] = source
        self._extra_uses[source] += self.graph.uses[name] - 1

    def redirected(self, node: Node) -> Node:
        if self._redirections.keys().isdisjoint(node.inputs):
            return node
        return replace(node, inputs=tuple(self._redirections.get(name, name) for name in node.inputs))

    def private_producer(self, name: str, *ops: str) -> Node | None:
        """The unpinned node, one of `ops`, that makes `name` for a single reader.

        No node may read its other outputs, since merging moves it down to that reader.
        """
        node = self._producers.get(name)
        if not node or node.op not in ops or node.pinned or node.domain or node.outputs[0] != name:
            return None
        graph = self.graph
        if graph.uses[name] + self._extra_uses[name] != 1:
            return None
        return (
            None if any(graph.uses[other] > (other in graph.outputs) for other in node.outputs[1:]) else node
        )

    def is_constant(self, name: str) -> bool:
        return name in self._made or name in self.graph.constant_names

    def type(self, name: str) -> TensorType:
        return self.graph.types.get(self._renamed_from.get(name, name), TensorType())

    def shape(self, name: str) -> tuple[int | str | None, ...] | None:
        return self.type(name).shape

    def constant_name(self, name: str, like: str = "") -> str:
        """An unused name for a new constant, which has the type of the tensor `like`."""
        graph = self.graph
        while any(name in taken for taken in (self._made, graph.producers, graph.constants, graph.inputs)):
            name += "_"
        self._made.add(name)
        if like:
            self._renamed_from[name] = like
        return name

    def constant(self, name: str, array: np.ndarray) -> str:
        name = self.constant_name(name)
        self._constants[name] = array
        return name

    def compute(self, name: str, op: str, *inputs: str) -> str:
        """A new constant: the result of `op` in fp32."""
        name = self.constant_name(name)
        self.append(Node(op, inputs, (name,), pinned=FP32_PIN))
        return name
