"""What fakelowp asks of a backend."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from fakelowp.graph import Graph, Node, Tensors

Program = Callable[[Mapping[str, np.ndarray]], Tensors]


@runtime_checkable
class Backend(Protocol):
    """Something that runs graphs. docs/backends.md describes the optional members."""

    name: str

    def supports(self, node: Node, graph: Graph) -> bool:
        """Whether this backend runs the node. `graph.types` has the dtypes and shapes around it."""

    def compile(self, graph: Graph) -> Program:
        """A function from the graph's inputs to its outputs. May raise fakelowp.Unsupported."""
