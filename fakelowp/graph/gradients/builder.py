"""The little language in which gradient rules are written."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from fakelowp.graph.inference import static_shape
from fakelowp.graph.model import Node, TensorType

Shape = tuple[int, ...]


class Backward:
    """Collects the nodes of one backward. Calling it adds a node and gives the name of its output."""

    def __init__(self, node: Node, types: Mapping[str, TensorType], dy: str) -> None:
        self.node, self.dy, self.nodes = node, dy, list[Node]()
        self.inputs, self.x, self.y = node.inputs, node.inputs[0], node.outputs[0]
        self.get = node.attributes.get
        self._types, self._numbers = types, count()

    def __call__(self, op: str, *inputs: str | float | Sequence[int], **attributes: Any) -> str:
        names = tuple(each if isinstance(each, str) else self._constant(each) for each in inputs)
        output = f"{self.y}.backward/{op}_{next(self._numbers)}"
        self.nodes.append(Node(op, names, (output,), attributes))
        return output

    def _constant(self, value: float | Sequence[int]) -> str:
        if not isinstance(value, float | int):
            return self("Constant", value=np.array(value, np.int64))
        dtype = np.dtype(self._types[self.x].dtype)
        with np.errstate(over="ignore"):
            if dtype.itemsize >= 4 or float(dtype.type(value)) == value:
                return self("Constant", value=np.array(value, dtype))
        from onnx.helper import np_dtype_to_tensor_dtype

        # A kernel may hold the constant in float32, so rounding it is a step that a bound must allow for.
        wide = self("Constant", value=np.array(value, np.float32))
        return self("Cast", wide, to=np_dtype_to_tensor_dtype(dtype))

    def shape(self, name: str) -> Shape:
        return static_shape(self._types[name]) or ()

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self("Reshape", name, shape, allowzero=1)

    def swap(self, name: str, rank: int, first: int = -2, second: int = -1) -> str:
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self("Transpose", name, perm=tuple(order))

    def unbroadcast(self, name: str, shape: Shape, wanted: Shape) -> str:
        """Sums a tensor of `shape` over the axes along which one of the `wanted` shape was broadcast."""
        padded = (1,) * (len(shape) - len(wanted)) + wanted
        axes = [axis for axis, size in enumerate(shape) if padded[axis] != size]
        return self.reshape(self("ReduceSum", name, axes, keepdims=1) if axes else name, wanted)

    def broadcast_back(self, *gradients: str) -> list[str]:
        """The gradients of an operator that broadcasts its inputs to the output's shape."""
        return [
            name and gradient and self.unbroadcast(gradient, self.shape(self.y), self.shape(name))
            for name, gradient in zip(self.inputs, gradients, strict=False)
        ]

    def times_dy(self, slope: str | float) -> list[str]:
        return [self("Mul", self.dy, slope)]

    def above_zero(self, then: str | float, otherwise: str | float) -> str:
        return self("Where", self("Greater", self.x, 0.0), then, otherwise)
