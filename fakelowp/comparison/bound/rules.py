"""The table of rules: what each operator can give, before its result is stored."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

# The inputs that a rule takes as arrays. It gets all others as intervals.
AS_ARRAYS: dict[str, tuple[int, ...]] = {}


def rule(*names: str, arrays: tuple[int, ...] = ()) -> Callable[[Rule], Rule]:
    """Registers `function(claim, *inputs, **attributes)`. The reference has already checked those."""

    def register(function: Rule) -> Rule:
        for name in names:
            RULES[name], AS_ARRAYS[name] = function, arrays
        return function

    return register
