"""Each of our operators as calls of MXNet's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.backends.legacy.mxnet_values import Symbol, require
from fakelowp.graph.windows import Windows, place_windows


def _gemm(
    a: Symbol,
    b: Symbol,
    c: Symbol | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Symbol:
    require(len(a.shape) == 2, "Gemm only on matrices")
    if (alpha, beta, transA, transB) == (1, 1, 0, 1) and (not c or c.shape == b.shape[:1]):
        return a.call("FullyConnected", b, c, num_hidden=b.shape[0], no_bias=not c)
    layout = {"transpose_a": bool(transA), "transpose_b": bool(transB), "alpha": alpha}
    if not c:
        return a.call("linalg_gemm2", b, **layout)
    shape = a.shape[transA], b.shape[1 - transB]
    start = c.reshaped((1, 1, *c.shape)[-2:]).call("broadcast_to", shape=shape)
    return a.call("linalg_gemm", b, start, beta=beta, **layout)


def _matmul(a: Symbol, b: Symbol) -> Symbol:
    if len(b.shape) <= 2 and (len(a.shape) > 1) == (len(b.shape) > 1):
        return a.call("dot", b)
    left, right = (1, *a.shape)[-2:], b.shape[-2:] if len(b.shape) > 1 else (*b.shape, 1)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (
        x.reshaped((*(1,) * len(batch), *x.shape[:-2], *matrix)[-len(batch) - 2 :])
        .call("broadcast_to", shape=(*batch, *matrix))
        .reshaped((-1, *matrix))
        for x, matrix in ((a, left), (b, right))
    )
    return a.call("batch_dot", b)


def _placing(windows: Windows) -> dict[str, Any]:
    require(len(windows.kernel) <= 3, "at most three spatial axes")
    require(windows.before == windows.after, "only the same padding on both sides")
    return {"kernel": windows.kernel, "stride": windows.strides, "pad": windows.before}


def _conv(
    x: Symbol,
    w: Symbol,
    bias: Symbol | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **placing: Any,
) -> Symbol:
    windows = place_windows(x.shape[2:], w.shape[2:], **placing)
    if windows.before != windows.after and len(x.shape) > 3:
        amounts = [amount for pair in zip(windows.before, windows.after, strict=True) for amount in pair]
        x, nothing = x.call("pad", mode="constant", pad_width=[0, 0, 0, 0, *amounts]), (0,) * len(w.shape[2:])
        windows = replace(windows, before=nothing, after=nothing)
    sizes = {"num_filter": w.shape[0], "num_group": group, "dilate": windows.dilations}
    return x.call("Convolution", w, bias, no_bias=not bias, **sizes, **_placing(windows))


def _conv_transpose(
    x: Symbol,
    w: Symbol,
    bias: Symbol | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
) -> Symbol:
    rank = len(x.shape) - 2
    require(rank <= 2 and pads[:rank] == pads[rank:], "Deconvolution over one or two axes, padded evenly")
    require(
        all(map(int.__lt__, output_padding, strides or (1,) * rank)), "output padding only below the stride"
    )
    placing = {
        "kernel": w.shape[2:],
        "stride": strides,
        "dilate": dilations,
        "pad": pads[:rank],
        "adj": output_padding,
    }
    return x.call(
        "Deconvolution", w, bias, num_filter=w.shape[1] * group, num_group=group, no_bias=not bias, **placing
    )


def _pool(
    kind: str,
    x: Symbol,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    storage_order: int = 0,
    **placing: Any,
) -> Symbol:
    windows = place_windows(x.shape[2:], kernel_shape, **placing)
    require(max(windows.dilations) == 1 and not any(windows.overhang), "no dilation or ceil_mode in pools")
    require(all(map(int.__lt__, windows.before, windows.kernel)), "a pool's pads only within its kernel")
    return x.call("Pooling", pool_type=kind, count_include_pad=bool(count_include_pad), **_placing(windows))


def _global_pool(kind: str, x: Symbol) -> Symbol:
    require(3 <= len(x.shape) <= 5, "pools over one to three axes")
    return x.call("Pooling", pool_type=kind, global_pool=True, kernel=x.shape[2:])


def _batch_norm(
    x: Symbol, *parameters: Symbol, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Symbol]:
    """MXNet's momentum is ONNX's: the weight of the old statistics."""
    options = {
        "eps": epsilon,
        "momentum": momentum,
        "fix_gamma": False,
        "use_global_stats": not training_mode,
    }
    return x.calls("BatchNorm", 3 if training_mode else 1, *parameters, **options)


def _layer_norm(
    x: Symbol,
    scale: Symbol,
    bias: Symbol | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Symbol:
    row = x.shape[axis:]
    require(
        all(each.shape == row for each in (scale, bias) if each), "a scale and a bias for each column only"
    )
    shift = (bias or scale.call("zeros_like")).reshaped([-1])
    return x.reshaped([-1, math.prod(row)]).call("LayerNorm", scale.reshaped([-1]), shift, eps=epsilon)


def _instance_norm(x: Symbol, scale: Symbol, bias: Symbol, *, epsilon: float = 1e-5) -> Symbol:
    return x.call("InstanceNorm", scale, bias, eps=epsilon)


def _prelu(x: Symbol, slope: Symbol) -> Symbol:
    sizes = (1,) * (len(x.shape) - len(slope.shape)) + slope.shape
    # MXNet reads a vector as one slope for each entry of axis 1.
    by_channel = len(sizes) > 1 and math.prod(sizes) == sizes[1] == x.shape[1]
    if by_channel or math.prod(sizes) == 1:
        return x.call("LeakyReLU", slope.reshaped([-1]), act_type="prelu")
    slopes = slope.reshaped(sizes).call("broadcast_to", shape=x.shape).reshaped([-1])
    return x.reshaped([1, -1]).call("LeakyReLU", slopes, act_type="prelu")


def _gelu(x: Symbol, *, approximate: str = "none") -> Symbol:
    require(approximate == "none", "only the exact GELU")
    return x.call("LeakyReLU", act_type="gelu")


def _clip(x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    limits = low.numbers()[0] if low else -math.inf, high.numbers()[0] if high else math.inf
    require(limits[0] <= limits[1], "no clip to an empty range")
    return x.call("clip", a_min=limits[0], a_max=limits[1])


def _reduce(
    op: str,
    fixed: Mapping[str, int],
    x: Symbol,
    axes: Symbol | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Symbol:
    chosen = axes.numbers() if axes else []
    require(chosen or not noop_with_empty_axes, "no reduction over no axes")
    return x.call(op, axis=sorted(axis % len(x.shape) for axis in chosen) or None, **fixed)


def _cumulative_sum(x: Symbol, axis: Symbol, *, exclusive: int = 0, reverse: int = 0) -> Symbol:
    require(not exclusive and not reverse, "only the plain cumulative sum")
    return x.call("cumsum", axis=axis.numbers()[0] % len(x.shape))


def _sum(*terms: Symbol) -> Symbol:
    if len({term.shape for term in terms}) > 1:
        return _folding("broadcast_add")(*terms)
    return terms[0].call("add_n", *terms[1:])


def _plain(op: str, /, **parameters: Any) -> Callable[..., Symbol]:
    return lambda x, *others: x.call(op, *others, **parameters)


def _folding(op: str) -> Callable[..., Symbol]:
    return lambda *terms: reduce(_plain(op), terms)


_SAME_NAME = ("Abs", "Sign", "Floor", "Ceil", "Reciprocal", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos")
_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
}

# Every result is given its ONNX shape afterwards, which is all that the reshaping operators need.
OPERATORS: dict[str, Callable[..., Symbol | list[Symbol]]] = {
    **{op: _plain(op.lower()) for op in (*_SAME_NAME, "Relu", "Sigmoid", "Softsign")},
    **{op: _plain(f"broadcast_{op.lower()}") for op in ("Add", "Sub", "Mul", "Div")},
    **{op: partial(_reduce, name, {}) for op, name in _REDUCTIONS.items()},
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda x, *_, **__: x),
    "ReduceL1": partial(_reduce, "norm", {"ord": 1}),
    "ReduceL2": partial(_reduce, "norm", {"ord": 2}),
    "Neg": _plain("negative"),
    "Pow": _plain("broadcast_power"),
    "Max": _folding("broadcast_maximum"),
    "Min": _folding("broadcast_minimum"),
    "Sum": _sum,
    "Clip": _clip,
    "Softplus": _plain("Activation", act_type="softrelu"),
    "LeakyRelu": lambda x, *, alpha=0.01: x.call("LeakyReLU", act_type="leaky", slope=alpha),
    "Elu": lambda x, *, alpha=1.0: x.call("LeakyReLU", act_type="elu", slope=alpha),
    "PRelu": _prelu,
    "Selu": lambda x: x.call("LeakyReLU", act_type="selu"),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: x.call("hard_sigmoid", alpha=alpha, beta=beta),
    "Softmax": lambda x, *, axis=-1: x.call("softmax", axis=axis),
    "LogSoftmax": lambda x, *, axis=-1: x.call("log_softmax", axis=axis),
    "CumSum": _cumulative_sum,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "GlobalAveragePool": partial(_global_pool, "avg"),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "Transpose": lambda x, *, perm=(): x.call("transpose", axes=perm),
    "Concat": lambda first, *rest, axis: first.call("concat", *rest, dim=axis),
}
