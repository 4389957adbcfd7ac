"""What fakelowp asks of a backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fakelowp.graph import Graph, Node, Tensors
from fakelowp.profiles import Format, Profile

Program = Callable[[Mapping[str, np.ndarray]], Tensors]


@runtime_checkable
class Backend(Protocol):
    """Something that runs graphs. docs/backends.md describes the optional members."""

    name: str

    def supports(self, node: Node, graph: Graph) -> bool:
        """Whether this backend runs the node. `graph.types` has the dtypes and shapes around it."""

    def compile(self, graph: Graph) -> Program:
        """A function from the graph's inputs to its outputs. May raise fakelowp.Unsupported."""


@dataclass(frozen=True)
class Abilities:
    """All that a backend may have beyond the protocol."""

    versions: Mapping[Any, Any] = field(default_factory=dict)  # for dumps, and to tell builds apart
    profile: Profile | None = None  # it is the reference or the emulator
    format: Format | None = None  # it converts a graph to this float type
    preferred_format: str | None = None  # the float type that sweeps should draw
    gradients: Callable[[Graph, Tensors, Tensors], Tensors] | None = None
    review: Callable[[Graph], bool] | None = None  # whether it takes a part that it is offered
    why_unsupported: Callable[[Graph, int], str] | None = None  # for the node at that position
    whole_graph: bool = False  # it computes one graph, so it is never given a part or other weights
    # How the Caffe2 API hands an ONNXIFI library the user's own operators.
    supports_operator: Callable[..., bool] | None = None
    compile_net: Callable[..., Program] | None = None


def abilities_of(backend: object) -> Abilities:
    """Our backends declare them as `abilities`. A plug-in has each as a member of its own."""
    if isinstance(declared := getattr(backend, "abilities", None), Abilities):
        return declared
    members = {each.name: getattr(backend, each.name, None) for each in fields(Abilities)}
    if not isinstance(members["profile"], Profile):  # its own option of that name
        del members["profile"]
    return Abilities(**{name: value for name, value in members.items() if value})
