"""The operators that users have registered. A graph names one by its domain and op."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.model import Node

Forward = Callable[..., Sequence[np.ndarray]]


class CustomOperator(Protocol):
    def instantiate(self, node: Node) -> Forward:
        """A function for one node of one compiled graph. It keeps its state between calls."""


CUSTOM_OPERATORS: dict[str, CustomOperator] = {}


def is_registered(node: Node) -> bool:
    return node.op in CUSTOM_OPERATORS


def instantiate_custom(node: Node) -> Forward:
    if not is_registered(node):
        raise Unsupported(f"{node} is in the domain {node.domain!r}; load the library that defines it")
    return CUSTOM_OPERATORS[node.op].instantiate(node)
