"""Each rule gives the names of its operator's input gradients, in order. It may stop early, or give ""."""

import math
from collections.abc import Callable

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.gradients.builder import Backward
from fakelowp.graph.windows import place_windows


def _matmul(b: Backward) -> list[str]:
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


def _gemm(b: Backward) -> list[str]:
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


def _conv(b: Backward) -> list[str]:
    (batch, channels, *sizes), (maps, _, *kernel) = b.shape(b.x), b.shape(b.inputs[1])
    if not batch * channels * maps:
        return []
    given = {
        name: value for name, value in b.node.attributes.items() if name not in ("group", "kernel_shape")
    }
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


def _normalization(b: Backward) -> list[str]:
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


def _batch_normalization(b: Backward) -> list[str]:
    shape = b.shape(b.x)
    axes = [0, *range(2, len(shape))]
    scale, _, centre, variance = (
        b.reshape(name, (shape[1], *[1] * (len(shape) - 2))) for name in b.inputs[1:]
    )

    def mean(name: str) -> str:
        return b("ReduceMean", name, axes, keepdims=1)

    is_training = b.get("training_mode", 0)
    deviation = b("Sub", b.x, mean(b.x) if is_training else centre)
    variance = mean(b("Mul", deviation, deviation)) if is_training else variance
    spread = b("Sqrt", b("Add", variance, b.get("epsilon", 1e-5)))
    normal = b("Div", deviation, spread)
    weighted = b("Mul", b.dy, normal)
    dx = b("Sub", b("Sub", b.dy, mean(b.dy)), b("Mul", normal, mean(weighted))) if is_training else b.dy
    sums = [b("ReduceSum", name, axes, keepdims=0) for name in (weighted, b.dy)]
    return [b("Mul", dx, b("Div", scale, spread)), *sums]


def _reduction(b: Backward) -> list[str]:
    shape, dy = b.shape(b.x), b.dy
    if any(b.inputs[1:]) and not b.get("keepdims", 1):
        dy = b("Unsqueeze", dy, b.inputs[1])
    if b.node.op != "ReduceSum" and 0 not in shape:
        dy = b("Mul", dy, math.prod(b.shape(b.y)) / math.prod(shape))
    return [b("Expand", dy, shape)]


def _transpose(b: Backward) -> list[str]:
    order = b.get("perm") or range(len(b.shape(b.x)))[::-1]
    return [b("Transpose", b.dy, perm=tuple(np.argsort(order).tolist()))]


def _gaussian(b: Backward, exponent: float, scale: float) -> str:
    return b("Mul", b("Exp", b("Mul", b("Mul", b.x, b.x), exponent)), scale)


def _gelu(b: Backward) -> list[str]:
    if b.get("approximate", "none") != "none":
        raise Unsupported("there is no gradient rule for Gelu with approximate=tanh")
    below = b("Mul", b("Add", b("Erf", b("Mul", b.x, math.sqrt(0.5))), 1.0), 0.5)
    return b.times_dy(b("Add", below, b("Mul", b.x, _gaussian(b, -0.5, 1 / math.sqrt(2 * math.pi)))))


def _swish(b: Backward) -> list[str]:
    scaled = b("Mul", b.x, b.get("alpha", 1.0))
    gate = b("Sigmoid", scaled)
    return b.times_dy(b("Mul", gate, b("Add", b("Mul", scaled, b("Sub", 1.0, gate)), 1.0)))


def _row_sum(b: Backward, name: str) -> str:
    return b("ReduceSum", name, [b.get("axis", -1)], keepdims=1)


RULES: dict[str, Callable[[Backward], list[str]]] = {
    "Add": lambda b: b.broadcast_back(b.dy, b.dy),
    "Sum": lambda b: b.broadcast_back(*[b.dy] * len(b.inputs)),
    "Sub": lambda b: b.broadcast_back(b.dy, b("Neg", b.dy)),
    "Mul": lambda b: b.broadcast_back(b("Mul", b.dy, b.inputs[1]), b("Mul", b.dy, b.x)),
    "Div": lambda b: b.broadcast_back(
        b("Div", b.dy, b.inputs[1]), b("Neg", b("Mul", b.dy, b("Div", b.y, b.inputs[1])))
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
    "BatchNormalization": _batch_normalization,
    "Transpose": _transpose,
    **dict.fromkeys(("ReduceSum", "ReduceMean", "GlobalAveragePool"), _reduction),
    **dict.fromkeys(
        ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda b: [b.reshape(b.dy, b.shape(b.x))]
    ),
}
