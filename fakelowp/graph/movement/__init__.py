"""The operators that both engines share, because they do no arithmetic on floats.

Each is a function of ONNX's inputs by position (None if omitted) and its attributes by keyword. It
returns an array or a tuple of them, which may be views of the inputs.
"""

from collections.abc import Callable
from typing import Any

from fakelowp.graph.movement import filling, indexing, reshaping
from fakelowp.graph.movement.integers import INTEGER_OPERATORS
from fakelowp.graph.movement.predicates import PREDICATES

MOVES: dict[str, Callable[..., Any]] = {**reshaping.OPERATORS, **indexing.OPERATORS, **filling.OPERATORS}

__all__ = ["INTEGER_OPERATORS", "MOVES", "PREDICATES"]
