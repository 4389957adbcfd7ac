"""The table of operators. Adding one is writing one decorated function."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fakelowp.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])

EVERY_INPUT = range(2**31)


class Operator(NamedTuple):
    function: Callable[..., Any]
    as_stored: Container[int]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, as_stored: Container[int] = ()) -> Callable[[Function], Function]:
    """Registers `function(unit, *inputs, **attributes)`, which returns an array or a tuple of them.

    Float inputs arrive rounded by I, except those at the positions `as_stored`.
    """

    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, as_stored)
        return function

    return register


def attributes_of(node: Node) -> dict[str, Any]:
    """The node's attributes and the operator's defaults. Floats have float32 values, as in ONNX."""
    attributes = {**(OPERATORS[node.op].function.__kwdefaults__ or {}), **node.attributes}
    return {
        name: float(np.float32(value)) if isinstance(value, float | np.floating) else value
        for name, value in attributes.items()
    }
