"""The backward of built-in operators, written as forward nodes, so that any backend or bound can take it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.builder import Builder
from fakelowp.graph.inference import Inference, static_shape
from fakelowp.graph.nodes import Fragment, Node, TensorType
from fakelowp.graph.shapes import Shape
from fakelowp.profiles.formats import format_of
from fakelowp.records import Registry

Types = Mapping[str, TensorType]

# A rule gives the names of its operator's input gradients, in order. It may stop early, or give "".
gradient = Registry[Callable[["Backward"], list[str]]]("gradient")


def gradient_name(name: str) -> str:
    return f"{name}.grad"


class Backward(Builder):
    """Collects the nodes of one node's backward. `dy` is the gradient of its first output."""

    def __init__(self, node: Node, types: Types, dy: str) -> None:
        super().__init__(f"{node.outputs[0]}.backward", node, self._answer)
        self.inputs, self.x, self.y, self.dy = node.inputs, node.inputs[0], node.outputs[0], dy
        self.settings, self.types = node.settings, types

    def _answer(self, name: str, question: str) -> Any:
        if question == "value":
            raise Unsupported(f"there is no gradient rule for {self.node.op}")
        return self.types[name].dtype if question == "dtype" else len(self.shape(name))

    def number(self, value: float) -> str:
        dtype = np.dtype(self.types[self.y].dtype)
        with np.errstate(over="ignore"):
            if dtype.itemsize >= 4 or float(dtype.type(value)) == value:
                return self.constant(np.array(value, dtype))
        from onnx.helper import np_dtype_to_tensor_dtype

        # A kernel may hold the constant in float32, so rounding it is a step that a bound must allow for.
        return self("Cast", super().number(value), to=np_dtype_to_tensor_dtype(dtype))

    def shape(self, name: str) -> Shape:
        return static_shape(self.types[name]) or ()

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

    def input_gradients(self) -> list[str]:
        if rule := gradient.all.get(self.node.full_op):
            return rule(self)
        if not self.node.operator.body:
            raise Unsupported(f"there is no gradient rule for {self.node.op}")
        copies = [name and self("Identity", name) for name in self.inputs]  # one tensor may be two inputs
        pairs = zip(copies, self.inputs, strict=True)
        self.types = {**self.types, **{copy: self.types[name] for copy, name in pairs if name}}
        y = self.expand(copies)[0]
        types = Inference(
            {name: self.types[name] for name in self.inputs if name}, self.constants, self.nodes
        ).types
        inner, reached = backward_of(self.nodes, types, {y: self.dy}, copies)
        self.nodes += inner.nodes
        self.constants |= inner.constants
        return [gradient_name(name) if name in reached else "" for name in copies]


def differentiable_inputs(node: Node, types: Types) -> list[int]:
    """The positions of the inputs that get a gradient. The types around the node must be known."""
    pairs = zip(node.inputs, Backward(node, types, "dy").input_gradients(), strict=False)
    return [position for position, pair in enumerate(pairs) if all(pair)]


def gradient_nodes(node: Node, types: Types, upstream: str, results: Sequence[str]) -> Fragment:
    """What takes `upstream`, the gradient of the first output, to `results`, those of the inputs.

    A result of "" is not wanted.
    """
    backward, needed, kept = Backward(node, types, upstream), set(results), []
    pairs = list(zip(results, backward.input_gradients(), strict=False))
    copies = [Node("Identity", (found,), (result,)) for result, found in pairs if result]
    for each in reversed([*backward.nodes, *copies]):
        if each.outputs[0] in needed:
            needed.update(each.inputs)
            kept.append(replace(each, module=node.module))
    return Fragment(kept[::-1], {name: array for name, array in backward.constants.items() if name in needed})


def backward_of(
    forward: Sequence[Node], types: Types, upstream: Mapping[str, str], sources: Collection[str]
) -> tuple[Fragment, list[str]]:
    """What takes the `upstream` gradients of some tensors to those of `sources`, and the sources reached."""
    varying = {name for name in sources if name and format_of(types[name].dtype)}
    for node in forward:
        if not varying.isdisjoint(node.inputs):
            varying.update(name for name in node.outputs if name and format_of(types[name].dtype))
    terms = defaultdict(list, {name: [given] for name, given in upstream.items()})
    nodes, constants = list[Node](), dict[str, np.ndarray]()

    def total(name: str) -> str:
        nodes.append(
            Node("Sum" if terms[name][1:] else "Identity", tuple(terms[name]), (gradient_name(name),))
        )
        return gradient_name(name)

    for node in reversed(forward):
        if not any(terms[name] for name in node.outputs if name in varying and name not in sources):
            continue
        if any(terms[name] for name in node.outputs[1:]):
            raise Unsupported(f"there is no gradient rule for the later outputs of {node}")
        results = [""] * len(node.inputs)
        for position in differentiable_inputs(node, types):
            if node.inputs[position] in varying:
                results[position] = f"{node.outputs[0]}.grad_of_input_{position}"
                terms[node.inputs[position]].append(results[position])
        part = gradient_nodes(node, types, total(node.outputs[0]), results)
        nodes += part.nodes
        constants |= part.constants
    reached = [name for name in sources if terms[name]]
    for name in reached:
        total(name)
    return Fragment(nodes, constants), reached
