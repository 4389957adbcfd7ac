"""Tensors that record the MXNet calls made on them, for the worker to play back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported

# MXNet's operator, its inputs, its outputs and its parameters.
Step = tuple[str, list[str], list[str], dict[str, Any]]


@dataclass
class Symbol:
    """A tensor of the plan. Only those of the graph have a known shape."""

    name: str
    steps: list[Step] = field(repr=False)
    shape: tuple[int, ...] = ()
    constant: np.ndarray | None = None

    def calls(self, op: str, count: int, *others: "Symbol | None", **parameters: Any) -> list["Symbol"]:
        names = [f"\0{len(self.steps)}.{i}" for i in range(count)]  # no tensor of a graph has such a name
        self.steps.append((op, [each.name for each in (self, *others) if each], names, parameters))
        return [Symbol(name, self.steps) for name in names]

    def call(self, op: str, /, *others: "Symbol | None", **parameters: Any) -> "Symbol":
        return self.calls(op, 1, *others, **parameters)[0]

    def reshaped(self, shape: Sequence[int]) -> "Symbol":
        """MXNet has no scalars, so one is kept as a vector of one."""
        return self.call("reshape", shape=tuple(shape) or (1,))

    def numbers(self) -> list[Any]:
        require(self.constant is not None, "axes and limits only as constants")
        return np.ravel(self.constant).tolist()  # type: ignore[arg-type]


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"MXNet has {what}")
