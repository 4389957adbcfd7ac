"""The backward of built-in operators, written as forward nodes, so that any backend or bound can take it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.inference import static_shape
from fakelowp.graph.model import Node, TensorType
from fakelowp.graph.windows import place_windows

Shape = tuple[int, ...]


class _Backward:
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
        return self(
            "Constant", value=np.array(value, self._types[self.x].dtype if np.isscalar(value) else np.int64)
        )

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


def _matmul(b: _Backward) -> list[str]:
    left, right = map(b.shape, b.inputs)
    rows, columns = (1, *left) if len(left) == 1 else left, (*right, 1) if len(right) == 1 else right
    batch = np.broadcast_shapes(rows[:-2], columns[:-2])
    dy = b.reshape(b.dy, (*batch, rows[-2], columns[-1]))
    d_left = b("MatMul", dy, b.swap(b.reshape(b.inputs[1], columns), len(columns)))
    d_right = b("MatMul", b.swap(b.reshape(b.x, rows), len(rows)), dy)
    return [
        b.reshape(b.unbroadcast(d_left, (*batch, *rows[-2:]), rows), left),
        b.reshape(b.unbroadcast(d_right, (*batch, *columns[-2:]), columns), right),
    ]


def _gemm(b: _Backward) -> list[str]:
    left, right, alpha = b.x, b.inputs[1], b.get("alpha", 1.0)
    flip_left, flip_right = b.get("transA", 0), b.get("transB", 0)
    d_left = (
        b("Gemm", right, b.dy, alpha=alpha, transA=flip_right, transB=1)
        if flip_left
        else b("Gemm", b.dy, right, alpha=alpha, transB=1 - flip_right)
    )
    d_right = (
        b("Gemm", b.dy, left, alpha=alpha, transA=1, transB=flip_left)
        if flip_right
        else b("Gemm", left, b.dy, alpha=alpha, transA=1 - flip_left)
    )
    return [d_left, d_right, *b.broadcast_back("", "", b("Mul", b.dy, b.get("beta", 1.0)))[2:]]


def _conv(b: _Backward) -> list[str]:
    (batch, channels, *sizes), (maps, _, *kernel) = b.shape(b.x), b.shape(b.inputs[1])
    if not batch * channels * maps:
        return []
    given = {name: b.get(name) for name in ("strides", "dilations", "pads", "auto_pad") if b.get(name)}
    windows = place_windows(sizes, kernel, **given)
    group, rank = b.get("group", 1), len(sizes) + 2
    spatial = list(range(2, rank))
    # Unpadded, the transposed convolution covers what the windows read; the rest of x has no gradient.
    spread = b(
        "ConvTranspose", b.dy, b.inputs[1], group=group, strides=windows.strides, dilations=windows.dilations
    )
    spread = b("Pad", spread, [0] * (rank + 2) + list(windows.strides))
    dx = b("Slice", spread, windows.before, np.add(windows.before, sizes).tolist(), spatial)
    # The filter's gradient is a convolution too, with the batch as its channels and dy as its filter.
    grouped = b.swap(b.reshape(b.x, (batch, group, channels // group, *sizes)), rank + 1, 0, 2)
    dw = b(
        "Conv",
        b.reshape(grouped, (channels // group, group * batch, *sizes)),
        b.swap(b.dy, rank, 0, 1),
        group=group,
        strides=windows.dilations,
        dilations=windows.strides,
        pads=windows.before + windows.after,
    )
    dw = b.swap(b("Slice", dw, [0] * len(kernel), kernel, spatial), rank, 0, 1)
    return [dx, dw, b("ReduceSum", b.dy, [0, *spatial], keepdims=0)]


def _normalization(b: _Backward) -> list[str]:
    rank = len(b.shape(b.x))
    axes = list(range(b.get("axis", -1) % rank, rank))

    def mean(name: str) -> str:
        return b("ReduceMean", name, axes, keepdims=1)

    def centred(name: str) -> str:
        return b("Sub", name, mean(name)) if b.node.op == "LayerNormalization" else name

    deviation = centred(b.x)
    spread = b("Sqrt", b("Add", mean(b("Mul", deviation, deviation)), b.get("epsilon", 1e-5)))
    normal, scaled = b("Div", deviation, spread), b("Mul", b.dy, b.inputs[1])
    dx = b("Div", b("Sub", centred(scaled), b("Mul", normal, mean(b("Mul", scaled, normal)))), spread)
    return b.broadcast_back(dx, b("Mul", b.dy, normal), b.dy)


def _gaussian(b: _Backward, exponent: float, scale: float) -> str:
    return b("Mul", b("Exp", b("Mul", b("Mul", b.x, b.x), exponent)), scale)


def _gelu(b: _Backward) -> list[str]:
    if b.get("approximate", "none") != "none":
        raise Unsupported("there is no gradient rule for Gelu with approximate=tanh")
    below = b("Mul", b("Add", b("Erf", b("Mul", b.x, math.sqrt(0.5))), 1.0), 0.5)
    return b.times_dy(b("Add", below, b("Mul", b.x, _gaussian(b, -0.5, 1 / math.sqrt(2 * math.pi)))))


def _swish(b: _Backward) -> list[str]:
    scaled = b("Mul", b.x, b.get("alpha", 1.0))
    gate = b("Sigmoid", scaled)
    return b.times_dy(b("Mul", gate, b("Add", b("Mul", scaled, b("Sub", 1.0, gate)), 1.0)))


def _row_sum(b: _Backward, name: str) -> str:
    return b("ReduceSum", name, [b.get("axis", -1)], keepdims=1)


_RULES: dict[str, Callable[[_Backward], list[str]]] = {
    "Add": lambda b: b.broadcast_back(b.dy, b.dy),
    "Sum": lambda b: b.broadcast_back(*[b.dy] * len(b.inputs)),
    "Sub": lambda b: b.broadcast_back(b.dy, b("Neg", b.dy)),
    "Mul": lambda b: b.broadcast_back(b("Mul", b.dy, b.inputs[1]), b("Mul", b.dy, b.x)),
    "Div": lambda b: b.broadcast_back(
        b("Div", b.dy, b.inputs[1]), b("Neg", b("Div", b("Mul", b.dy, b.y), b.inputs[1]))
    ),
    "Neg": lambda b: [b("Neg", b.dy)],
    "Abs": lambda b: b.times_dy(b("Sign", b.x)),
    "Sqrt": lambda b: [b("Div", b.dy, b("Mul", b.y, 2.0))],
    "Reciprocal": lambda b: b.times_dy(b("Neg", b("Mul", b.y, b.y))),
    "Exp": lambda b: b.times_dy(b.y),
    "Log": lambda b: [b("Div", b.dy, b.x)],
    "Sin": lambda b: b.times_dy(b("Cos", b.x)),
    "Cos": lambda b: b.times_dy(b("Neg", b("Sin", b.x))),
    "Erf": lambda b: b.times_dy(_gaussian(b, -1.0, 2 / math.sqrt(math.pi))),
    "Tanh": lambda b: b.times_dy(b("Sub", 1.0, b("Mul", b.y, b.y))),
    "Sigmoid": lambda b: b.times_dy(b("Mul", b.y, b("Sub", 1.0, b.y))),
    "Softplus": lambda b: b.times_dy(b("Sigmoid", b.x)),
    "Relu": lambda b: [b.above_zero(b.dy, 0.0)],
    "LeakyRelu": lambda b: [b.above_zero(b.dy, b("Mul", b.dy, b.get("alpha", 0.01)))],
    "Elu": lambda b: [b.above_zero(b.dy, b("Mul", b.dy, b("Add", b.y, b.get("alpha", 1.0))))],
    "PRelu": lambda b: b.broadcast_back(
        b.above_zero(b.dy, b("Mul", b.dy, b.inputs[1])), b.above_zero(0.0, b("Mul", b.dy, b.x))
    ),
    "Gelu": _gelu,
    "Swish": _swish,
    "Softmax": lambda b: [b("Mul", b.y, b("Sub", b.dy, _row_sum(b, b("Mul", b.dy, b.y))))],
    "LogSoftmax": lambda b: [b("Sub", b.dy, b("Mul", b("Exp", b.y), _row_sum(b, b.dy)))],
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
}


def _apply_rule(backward: _Backward) -> list[str]:
    if backward.node.op not in _RULES:
        raise Unsupported(f"there is no gradient rule for {backward.node.op}")
    return _RULES[backward.node.op](backward)


def differentiable_inputs(node: Node, types: Mapping[str, TensorType]) -> list[int]:
    """The positions of the inputs that get a gradient. The types around the node must be known."""
    pairs = zip(node.inputs, _apply_rule(_Backward(node, types, "dy")), strict=False)
    return [position for position, pair in enumerate(pairs) if all(pair)]


def gradient_nodes(
    node: Node, types: Mapping[str, TensorType], upstream: str, results: Sequence[str]
) -> list[Node]:
    """Nodes that take `upstream`, the gradient of the first output, to `results`, those of the inputs.

    A result of "" is not wanted. Constants come as Constant nodes, for the caller to lift out.
    """
    backward = _Backward(node, types, upstream)
    needed = set(results)
    for result, gradient in zip(results, _apply_rule(backward), strict=False):
        if result:
            backward.nodes.append(Node("Identity", (gradient,), (result,)))
    kept = []
    for each in reversed(backward.nodes):
        if each.outputs[0] in needed:
            needed.update(each.inputs)
            kept.append(replace(each, module=node.module))
    return kept[::-1]
