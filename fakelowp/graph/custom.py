"""What users' libraries have registered. A node in a domain other than "" names one of these by its op."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.nodes import Fragment, Node, TensorType

DOMAIN = "custom"

Forward = Callable[..., Sequence[np.ndarray]]
Types = Sequence[TensorType | None]  # None for an omitted input


class CustomOperator(Protocol):
    def infer(self, node: Node, types: Types) -> Sequence[TensorType]:
        """The outputs' types, as far as they follow. Raises Unsupported if it declines the inputs."""

    def instantiate(self, node: Node) -> Forward:
        """A function for one node of one compiled graph. It keeps its state between calls."""

    def baseline_of(self, node: Node, types: Mapping[str, TensorType]) -> Fragment | None:
        """Built-in nodes that compute the same, if it names any."""


CUSTOM_OPERATORS: dict[str, CustomOperator] = {}
# The files that the user has loaded, for worker processes to load too.
LIBRARY_PATHS: list[Path] = []


def is_registered(node: Node) -> bool:
    return node.op in CUSTOM_OPERATORS


def instantiate_custom(node: Node) -> Forward:
    if not is_registered(node):
        raise Unsupported(
            f"{node} is in the domain {node.domain!r}; load the library that defines it "
            "with --library or fakelowp.library.load"
        )
    return CUSTOM_OPERATORS[node.op].instantiate(node)


def infer_custom(node: Node, types: Types) -> Sequence[TensorType]:
    """One type for each output. What is not known stays open; the complaint comes when the node runs."""
    try:
        known = CUSTOM_OPERATORS[node.op].infer(node, types) if is_registered(node) else ()
    except Error:
        known = ()
    return [*known, *[TensorType()] * len(node.outputs)][: len(node.outputs)]
