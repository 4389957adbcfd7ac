"""A graph's nodes, and the types of its tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fakelowp.records import UNKNOWN, Operator, Role, Trait, record_of

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class TensorType:
    """A dimension is a size, a symbol, or None if unknown; so is a whole shape or dtype."""

    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "TensorType":
        return cls(array.dtype, array.shape)

    @property
    def is_static(self) -> bool:
        """Whether the dtype and every size are known."""
        return (
            self.dtype is not None
            and self.shape is not None
            and all(type(size) is int for size in self.shape)
        )


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted optional input or output is "".

    Attributes are Python numbers, strings, tuples of those, arrays or subgraphs. A subgraph reads nothing
    from outside: what it needs are the node's last inputs, which become its own last inputs. The attribute
    `captures` counts them, where a subgraph has other inputs too.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""  # the user's name for it; its first output if there is none
    domain: str = ""  # "" for ONNX's operators and ours
    pinned: str = ""  # a built-in profile with knobs, which this node follows on every profile
    module: str = ""  # the path of the torch module that it came from

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", next(filter(None, self.outputs), self.op))

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"

    @property
    def operator(self) -> Operator:
        operator = record_of(self.full_op)
        return (operator.variant and operator.variant(**self.attributes)) or operator

    @property
    def full_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def is_pure(self) -> bool:
        """Whether its results follow from its inputs alone."""
        inner = (node for graph in self.subgraphs.values() for node in graph.nodes)
        return not (self.is_custom or self.has(Trait.RANDOM)) and all(node.is_pure for node in inner)

    @property
    def is_custom(self) -> bool:
        """Whether only a user's library, or a runtime, can know it."""
        return bool(self.domain) and self.operator is UNKNOWN

    def has(self, traits: Trait) -> bool:
        """Whether its operator has any of these."""
        return bool(self.operator.traits._value_ & traits._value_)  # `&` and `value` are slow

    @property
    def is_built_in(self) -> bool:
        """Whether both engines run it."""
        operator = self.operator
        is_known = operator is not UNKNOWN and not self.has(Trait.PREPARES)
        return (
            is_known
            and (not operator.takes or operator.takes(*self.inputs, **self.attributes))
            and all(node.is_built_in for subgraph in self.subgraphs.values() for node in subgraph.nodes)
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes, and the defaults of the others. Floats have float32 values, as in ONNX."""
        return {
            name: float(np.float32(value)) if isinstance(value, float | np.floating) else value
            for name, value in {**self.operator.attributes, **self.attributes}.items()
            if name not in self.operator.ignores
        }

    @property
    def subgraphs(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes.items() if hasattr(value, "nodes")}

    @property
    def made_dtype(self) -> np.dtype | None:
        """The dtype that its attributes give its output."""
        operator = self.operator
        if operator.typed_by and (code := self.settings.get(operator.typed_by)):
            from onnx.helper import tensor_dtype_to_np_dtype

            return tensor_dtype_to_np_dtype(code)
        return operator.makes(**self.attributes) if operator.makes else None

    @property
    def captures(self) -> int:
        """How many of its inputs are there only for its subgraphs to read."""
        first = next(iter(self.subgraphs.values()), None)
        return self.settings.get("captures", len(first.inputs)) if first else 0

    def without_captures(self) -> "Node":
        """With the inputs and the attributes that ONNX knows of."""
        if not self.subgraphs:
            return self
        attributes = {name: value for name, value in self.attributes.items() if name != "captures"}
        return replace(self, inputs=self.inputs[: len(self.inputs) - self.captures], attributes=attributes)

    def with_subgraphs(self, change: Callable[[Any], Any]) -> "Node":
        """Itself, if none changes."""
        changed = {name: new for name, old in self.subgraphs.items() if (new := change(old)) is not old}
        return replace(self, attributes={**self.attributes, **changed}) if changed else self

    def positions_of(self, *roles: Role) -> list[int]:
        """Those of the inputs that are given and have one of these roles."""
        role = self.operator.role
        return [position for position, name in enumerate(self.inputs) if name and role(position) in roles]

    def inputs_as(self, *roles: Role) -> list[str]:
        return [self.inputs[position] for position in self.positions_of(*roles)]


class Fragment(NamedTuple):
    """Nodes to put into a graph, and the constants that they bring."""

    nodes: Sequence[Node]
    constants: Mapping[str, np.ndarray]


def nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for subgraph in node.subgraphs.values():
            yield from nested(subgraph.nodes)


def list_by_operator(nodes: Iterable[Node]) -> str:
    """Such as "Optional ('maybe' and 2 more), com.microsoft.MoE ('experts')"."""
    names = defaultdict(list)
    for node in nodes:
        inside = [each for each in nested([node]) if not (each.operator.control or each.is_built_in)]
        for each in inside or [node]:  # what stops an If may be in a branch
            names[each.full_op].append(each.name)
    return ", ".join(
        f"{op} ({first!r}{f' and {len(others)} more' if others else ''})"
        for op, (first, *others) in sorted(names.items())
    )
