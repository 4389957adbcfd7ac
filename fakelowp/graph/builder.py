"""The little language in which operators' bodies and gradient rules are written."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from fakelowp.graph.nodes import Node
from fakelowp.graph.shapes import Shape
from fakelowp.records import UNKNOWN, Operator

# A tensor's name, a number, a constant, or a list of integers.
Operand = str | float | np.ndarray | Sequence[int]
# Gives the "rank", "shape", "dtype" or "value" of the input that has this name.
Ask = Callable[[str, str], Any]
# The trip that each enclosing loop is on, from which random operators draw.
TRIPS = ContextVar[tuple[int, ...]]("trips", default=())


@dataclass(frozen=True, eq=False)
class _OnHost(Node):
    own: Operator = UNKNOWN

    @property
    def operator(self) -> Operator:
        return self.own


class Builder:
    """Collects nodes on behalf of `node`. Calling it adds one, and gives the name of its output.

    `step` names the output. A body is expanded again whenever something that it asked of an input changes.
    """

    def __init__(self, prefix: str, node: Node, ask: Ask, is_narrow: bool = False) -> None:
        self.is_narrow = is_narrow  # whether the node's format is
        self.node, self._prefix, self._ask, self._pinned = node, prefix, ask, ""
        self._taken: Counter[str] = Counter()
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}

    def __call__(self, op: str, *inputs: Operand, step: str = "", **attributes: Any) -> str:
        return self.several(1, op, *inputs, step=step, **attributes)[0]

    def several(
        self, count: int, op: str, *inputs: Operand, step: str = "", **attributes: Any
    ) -> tuple[str, ...]:
        """Adds a node with this many outputs."""
        names, outputs = tuple(map(self._name_of, inputs)), tuple(self.fresh(step, op) for _ in range(count))
        given = {name: value for name, value in attributes.items() if value is not None}
        self.nodes.append(Node(op, names, outputs, given, pinned=self._pinned, module=self.node.module))
        return outputs

    def host(self, function: Callable[..., np.ndarray], *inputs: str, result: str = "int64") -> str:
        """Adds a NumPy function, to work out indices or to call a library. Nothing around it is rounded."""
        own = Operator("host", results=(result,), exact=function)
        self.nodes.append(_OnHost(own.name, inputs, (output := self.fresh("", own.name),), own=own))
        return output

    def at(self, profile: str) -> "Builder":
        """A builder of the same nodes, whose own follow this built-in profile and not the user's."""
        other = copy(self)
        other._pinned = profile
        return other

    def fresh(self, step: str, kind: str = "") -> str:
        """The second step called `sum` becomes `sum#2`, and one without a name is numbered."""
        number, self._taken[step] = self._taken[step], self._taken[step] + 1
        name = f"{kind}_{number}" if not step else f"{step}#{number + 1}" if number else step
        return f"{self._prefix}/{name}"

    def _name_of(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, float | int):
            return self.number(value)
        return self.constant(value if isinstance(value, np.ndarray) else np.array(value, np.int64))

    def number(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def constant(self, array: np.ndarray) -> str:
        self.constants[name := self.fresh("", "constant")] = array
        return name

    def rank(self, name: str) -> int:
        return self._ask(name, "rank")

    def shape(self, name: str) -> Shape:
        return self._ask(name, "shape")

    def dtype(self, name: str) -> np.dtype:
        return self._ask(name, "dtype")

    def value(self, name: str) -> np.ndarray:
        return self._ask(name, "value")

    def expand(self, inputs: Sequence[str]) -> tuple[str, ...]:
        """Adds the body of the node's operator, on these inputs, and gives its results."""
        assert self.node.operator.body
        given = inputs[: max((at + 1 for at, name in enumerate(inputs) if name), default=0)]
        results = self.node.operator.body(self, *given, **self.node.settings)
        return (results,) if isinstance(results, str) else tuple(results)
