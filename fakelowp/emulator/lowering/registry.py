"""Which function lowers which operator."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

ALL = range(2**31)
LOWERINGS: dict[str, tuple[Callable[..., Any], Container[int]]] = {}


def lowers(*operators: str, unrounded: Container[int] = ()) -> Callable[[Lowering], Lowering]:
    """The function takes Steps, the inputs by position and the attributes by keyword.

    Float inputs arrive rounded, except those at the `unrounded` positions.
    """

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, (function, unrounded)))
        return function

    return register
