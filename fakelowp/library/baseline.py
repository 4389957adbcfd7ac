"""The built-in operator that a custom one should equal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.graph.custom import DOMAIN
from fakelowp.graph.nodes import Fragment, Node, TensorType
from fakelowp.operators.backward import gradient_nodes
from fakelowp.profiles.loading import split_options
from fakelowp.records import Trait, names_with

# A node in this domain runs forward and then backward, on one state. Its inputs are the operator's and then
# the first output's gradient. Its outputs are the inputs' gradients and then the operator's.
BACKWARD_DOMAIN = f"{DOMAIN}.backward"


@dataclass(frozen=True)
class Baseline:
    op: str
    fixed: Mapping[str, Any]  # attributes that the kernel has built in

    @classmethod
    def parse(cls, text: str, where: str) -> "Baseline":
        """From `Op[,attribute=value...]`."""
        op, options = split_options(text)
        choices = {*names_with(Trait.COMPUTES | Trait.MOVES)} - {*names_with(Trait.OWN)}
        if op not in choices:
            raise unknown("baseline", op, choices, where)
        attributes, fixed = _schema(op).attributes, {}
        for name, value in options.items():
            if name not in attributes:
                raise unknown(f"attribute of {op}", name, attributes, where)
            try:
                fixed[name] = _PARSERS[attributes[name].type.name](value)
            except (KeyError, ValueError):
                raise Error(f"{value!r} is not a value for {op}'s {name}, in {where}") from None
        return cls(op, fixed)

    def custom_attributes(self, node: Node, accepted: Sequence[str]) -> dict[str, Any] | None:
        """A built-in node's attributes for a kernel that takes only `accepted`; None if it needs others.

        A float, such as an epsilon, has no bearing on shapes, so it can be left to the kernel.
        """
        declared = _schema(self.op).attributes
        for name in {*node.attributes, *self.fixed} - {*accepted}:
            default = _default(declared[name]) if name in declared else None
            value = node.attributes.get(name, default)
            if not isinstance(value, float) and not np.array_equal(value, self.fixed.get(name, default)):
                return None
        defaults = {name: _default(declared[name]) for name in self.fixed if name in accepted}
        return defaults | {name: value for name, value in node.attributes.items() if name in accepted}

    def plain(self, node: Node) -> Node:
        declared = _schema(self.op)
        attributes = {name: value for name, value in node.attributes.items() if name in declared.attributes}
        outputs = node.outputs[: declared.max_output]
        return replace(node, op=self.op, outputs=outputs, attributes={**self.fixed, **attributes}, domain="")

    def fragment(self, node: Node, types: Mapping[str, TensorType]) -> Fragment:
        """Outputs that the baseline lacks, such as a counter, still come from the custom operator."""
        count = len(node.inputs) - 1 if node.domain == BACKWARD_DOMAIN else None
        forward = node
        if count is not None:
            forward = replace(node, inputs=node.inputs[:count], outputs=node.outputs[count:], domain=DOMAIN)
        plain = self.plain(forward)
        nodes = [plain]
        if any(extra := forward.outputs[len(plain.outputs) :]):
            nodes.append(replace(forward, outputs=("",) * len(plain.outputs) + extra))
        if count is None:
            return Fragment(nodes, {})
        backward = gradient_nodes(plain, types, node.inputs[count], node.outputs[:count])
        return Fragment([*nodes, *backward.nodes], backward.constants)


_PARSERS: dict[str, Any] = {
    "FLOAT": lambda text: float(np.float32(text)),
    "INT": int,
    "INTS": lambda text: tuple(map(int, text.split())),
    "STRING": str,
}


@cache
def _schema(op: str) -> Any:
    from onnx.defs import get_schema

    return get_schema(op)


def _default(attribute: Any) -> Any:
    from fakelowp.graph.schemas import attribute_value

    return attribute_value(attribute.default_value) if attribute.default_value.type else None
