"""A test case, and the blueprint from which it can be built again with changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Format


@dataclass(frozen=True, eq=False)
class Blueprint:
    """Whatever it leaves open is drawn. Choices have names, so each keeps its meaning when others change."""

    operator: str
    format: Format
    dtype: np.dtype | None
    choices: Mapping[str, Any] = field(default_factory=dict)
    room: int = 0  # for a case at real sizes, how many elements a tensor may have
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of each choice, simplest first
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    keep_ends: bool = False  # an array that is too large loses its start, not its end
    cuts: frozenset[str] = frozenset()  # computed tensors that become inputs, with values from `arrays`
    outputs: tuple[str, ...] = ()  # instead of the graph's own


@dataclass(frozen=True, eq=False)
class Case:
    """A graph with inputs, ready for `fakelowp.check(case.graph, case.feeds)`."""

    operator: str
    regime: str
    graph: Graph
    feeds: Tensors
    blueprint: Blueprint

    @property
    def tensors(self) -> Tensors:
        """The feeds and the constants."""
        return {**self.feeds, **self.graph.constants}

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in self.tensors.items())
        nodes = " ".join(f"{node.op}{dict(node.attributes) or ''}" for node in self.graph.nodes)
        return f"<{self.operator} case, {self.regime} values: {nodes} of {shapes}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every field of a falsifying example."""
        printer.text(repr(self))
