"""Graphs of ONNX operators at the newest opset, as plain immutable data.

These are dataclasses, not protobufs, because a sweep builds and runs hundreds of graphs a second.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fakelowp.graph.nodes import Node, TensorType

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in topological order, and each tensor is written once."""

    nodes: tuple[Node, ...]
    inputs: Mapping[str, TensorType]
    outputs: tuple[str, ...]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    name: str = "graph"
    # Whether each node keeps its declared float type. None: only if the graph has several. A part
    # of a mixed graph needs to be told, since it may have just one.
    mixed: bool | None = None
    sources: tuple[Path, ...] = ()  # the files that it was read from
    opset: int | None = None  # that of the ONNX model that it was read from
    fits_other_values: bool = True  # or it was recorded from code that read its inputs' values
    blind_note: str = ""  # what to tell of casts that were lost because all was float32

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def uses(self) -> Counter[str]:
        """How often each tensor is read, by a node or as a graph output."""
        return Counter(name for node in self.nodes for name in node.inputs if name) + Counter(self.outputs)

    @cached_property
    def constant_names(self) -> frozenset[str]:
        """The constants, and whatever built-in operators compute from them alone."""
        names = set(self.constants)
        for node in self.nodes:
            if node.inputs and node.is_pure and all(name in names for name in node.inputs if name):
                names.update(filter(None, node.outputs))
        return frozenset(names)

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        """The type of every tensor, as far as it can be inferred."""
        from fakelowp.graph.inference import Inference  # which takes a while to import onnx

        return Inference(self.inputs, self.constants, self.nodes).types

    def bound_to(self, feeds: Mapping[str, np.ndarray | TensorType]) -> "Graph":
        """This graph with the feeds' shapes, and with their dtypes where it declares none."""
        inputs = {
            name: TensorType(
                feeds[name].dtype if declared.dtype is None else declared.dtype, feeds[name].shape
            )
            for name, declared in self.inputs.items()
        }
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def pruned(self, outputs: Sequence[str] | None = None) -> "Graph":
        """Only what is needed to compute `outputs`, which default to the graph's own."""
        wanted = tuple(self.outputs if outputs is None else outputs)
        needed, nodes = set(wanted), []
        for node in reversed(self.nodes):
            if not node.outputs or needed.intersection(filter(None, node.outputs)):
                nodes.append(node)
                needed.update(node.inputs)
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            inputs={name: type for name, type in self.inputs.items() if name in needed},
            outputs=wanted,
            constants={name: array for name, array in self.constants.items() if name in needed},
        )

    def renamed(self, names: Mapping[str, str]) -> "Graph":
        """With new names for these tensors."""

        def new(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        return replace(
            self,
            nodes=tuple(
                replace(each, inputs=new(each.inputs), outputs=new(each.outputs)) for each in self.nodes
            ),
            inputs=dict(zip(new(self.inputs), self.inputs.values(), strict=True)),
            outputs=new(self.outputs),
            constants=dict(zip(new(self.constants), self.constants.values(), strict=True)),
        )

    def to_onnx(self) -> "onnx.ModelProto":
        from fakelowp.graph.export import to_onnx

        return to_onnx(self)


def claim_name(wanted: str, taken: set[str]) -> str:
    """A name like `wanted` that was not in `taken`, and now is."""
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def single_node(
    op: str, feeds: Mapping[str, np.ndarray], outputs: Iterable[str] = ("y",), **attributes: Any
) -> Graph:
    """A graph of one operator whose inputs are the feeds, in order."""
    node = Node(op, tuple(feeds), tuple(outputs), attributes)
    return Graph((node,), {name: TensorType.of(array) for name, array in feeds.items()}, node.outputs)
