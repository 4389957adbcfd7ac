"""The little language in which operators' bodies and gradient rules are written."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.nodes import Node


class Builder:
    """Collects nodes on behalf of `node`. Calling it adds one, and gives the name of its output.

    An input is a tensor's name, a number, or a list of integers. `step` names the output.
    """

    def __init__(self, prefix: str, node: Node) -> None:
        self.node, self._prefix, self._numbers = node, prefix, count()
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}

    def __call__(
        self, op: str, *inputs: str | float | Sequence[int], step: str = "", **attributes: Any
    ) -> str:
        names = tuple(map(self._name_of, inputs))
        output = f"{self._prefix}/{step or f'{op}_{next(self._numbers)}'}"
        self.nodes.append(Node(op, names, (output,), attributes, module=self.node.module))
        return output

    def _name_of(self, value: str | float | Sequence[int]) -> str:
        if isinstance(value, str):
            return value
        return (
            self.number(value) if isinstance(value, float | int) else self.constant(np.array(value, np.int64))
        )

    def number(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def constant(self, array: np.ndarray) -> str:
        self.constants[name := f"{self._prefix}/constant_{next(self._numbers)}"] = array
        return name

    def expand(self, inputs: Sequence[str]) -> tuple[str, ...]:
        """Adds the body of the node's operator, on these inputs, and gives its results."""
        assert self.node.operator.body
        results = self.node.operator.body(self, *inputs, **self.node.settings)
        return (results,) if isinstance(results, str) else tuple(results)


def onnx_body(b: Builder, *inputs: str, **attributes: Any) -> list[str]:
    """A `body` that is ONNX's own function for the operator. Its steps have ONNX's names."""
    import onnx

    from fakelowp.graph.schemas import LOWEST_OPSET, attribute_value, node_proto, schema_of

    schema: Any = schema_of(b.node.op)
    opset = max([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])
    if opset < LOWEST_OPSET:
        raise Unsupported(f"ONNX's function for it is written for opset {opset}, whose operators differ")
    if schema.has_context_dependent_function:
        floats = [onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None).SerializeToString()]
        node = node_proto(Node(b.node.op, inputs, b.node.outputs, attributes)).SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(opset, node, floats * len(inputs))
    else:
        text = schema.get_function_with_opset_version(opset)
    function = onnx.FunctionProto.FromString(text)
    names = dict(zip(function.input, inputs, strict=False))
    for proto in function.node:
        given = {
            each.name: attributes[each.ref_attr_name] if each.ref_attr_name else attribute_value(each)
            for each in proto.attribute
        }
        (output,) = proto.output
        if proto.input:
            names[output] = b(
                proto.op_type, *(names.get(name, "") for name in proto.input), step=output, **given
            )
        else:  # a constant, as a tensor or as plain numbers
            ((kind, value),) = given.items()
            names[output] = b.constant(np.asarray(value, np.float32 if "float" in kind else None))
    return [names[name] for name in function.output]
