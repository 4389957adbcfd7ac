"""Operators whose bodies are ONNX's own functions, or a few lines."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import Builder
from fakelowp.graph.shapes import Shape, axis_of, checked_shape
from fakelowp.graph.windows import place_windows
from fakelowp.operators.bodies import composite, made, onnx_body, reshaped
from fakelowp.operators.windows.geometry import tap_rows
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role, Trait, record

DATA, INDEX = Role.DATA, Role.INDEX
_SUMS = Trait.COMPUTES | Trait.SUMS

_function = partial(record, body=onnx_body)
for _name in ("Shrink", "GeGLU", "SwiGLU", "LogCumSumExp"):
    _function(_name, Trait.COMPUTES)
for _name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
    _function(_name, _SUMS, roles=(DATA, INDEX, DATA))
for _name in ("Pack", "Unpack"):
    _function(_name, Trait.NONE)
_function("CausalConvWithState", _SUMS)
_function("LinearAttention", _SUMS, results=("data", "state"))
_function("GroupedMatMul", _SUMS, roles=(DATA, DATA, INDEX, DATA))
_function("RotaryEmbedding", Trait.COMPUTES, roles=(DATA, DATA, DATA, INDEX))


@composite("MeanVarianceNormalization", _SUMS | Trait.STAYS_WIDE)  # ONNX defines it for float32 alone
def _standardise(b: Builder, x: str, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> str:
    mean = b("ReduceMean", x, axes, step="mean")
    squares = b("ReduceMean", b("Mul", x, x, step="square"), axes)
    deviation = b("Sqrt", b("Sub", squares, b("Mul", mean, mean), step="variance"))
    return b("Div", b("Sub", x, mean), b("Add", deviation, epsilon))


def _norm(b: Builder, x: str, axes: Sequence[int], p: float, keepdims: int = 1) -> str:
    if p in (1, 2):
        return b(f"ReduceL{p:g}", x, axes, keepdims=keepdims, step="norm")
    powers = b("Pow", b("Abs", x), p, step="power")
    return b("Pow", b("ReduceSum", powers, axes, keepdims=keepdims, step="sum"), 1 / p, step="norm")


def _windows(sizes: Shape, kernel: Sequence[int], **placement: Any) -> np.ndarray:
    """The numbers of the pixels in each window. That after the last stands for padding."""
    pixels = np.arange(prod(checked_shape(sizes))).reshape(1, 1, *sizes)
    return tap_rows(pixels, place_windows(sizes, kernel, **placement), pixels.size)[0, 0]


def _gathered(b: Builder, x: str, shape: Shape, numbers: np.ndarray) -> str:
    """From each channel of `x`, once it has this shape and a zero after its last element."""
    return b("Gather", b("Pad", reshaped(b, x, shape), [0, 1], "", [2]), numbers, axis=2)


@composite("LpNormalization", _SUMS)
def _lp_normalise(b: Builder, x: str, *, axis: int = -1, p: int = 2) -> str:
    norm = _norm(b, x, [axis], p)
    return b("Div", x, b("Where", b("Equal", norm, 0), np.inf, norm))


@composite("GlobalLpPool", _SUMS)
def _global_lp_pool(b: Builder, x: str, *, p: int = 2) -> str:
    return _norm(b, x, range(2, b.rank(x)), p)


@composite("LpPool", _SUMS)
def _lp_pool(b: Builder, x: str, *, kernel_shape: Sequence[int], p: int = 2, **placement: Any) -> str:
    shape = b.shape(x)
    taps = _gathered(b, x, (*shape[:2], prod(shape[2:])), _windows(shape[2:], kernel_shape, **placement))
    return _norm(b, taps, [-1], p, keepdims=0)


@composite("Col2Im", _SUMS, roles=(DATA, INDEX))
def _columns_to_image(b: Builder, x: str, image: str, block: str, **placement: Any) -> str:
    sizes, kernel = tuple(b.value(image).tolist()), b.value(block).tolist()
    pixels, (batch, rows, _) = _windows(sizes, kernel, **placement).reshape(-1, prod(kernel)).T, b.shape(x)
    sources = np.full(checked_shape((prod(sizes) + 1, len(pixels))), pixels.size)  # of each pixel, tap by tap
    sources[pixels, np.arange(len(pixels))[:, None]] = np.arange(pixels.size).reshape(pixels.shape)
    terms = _gathered(b, x, (batch, rows // len(pixels), pixels.size), sources[:-1].reshape(*sizes, -1))
    return b("ReduceSum", terms, [-1], keepdims=0)


@composite("LRN", _SUMS)
def _local_response(
    b: Builder, x: str, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> str:
    near = _windows(b.shape(x)[1:2], [size], pads=[(size - 1) // 2, size // 2])
    squares = b("Gather", b("Pad", b("Mul", x, x, step="square"), [0, 1], "", [1]), near, axis=1)
    total = b("ReduceSum", squares, [2], keepdims=0, step="sum")
    return b("Div", x, b("Pow", b("Add", b("Mul", total, alpha / size), bias), beta))


@composite("Hardmax")
def _hardmax(b: Builder, x: str, *, axis: int = -1) -> str:
    shape = b.shape(x)[axis_of(axis, b.rank(x)) :]
    places = np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return b("Where", b("Equal", b("ArgMax", x, axis=axis), places), 1, 0)


@composite("CumProd", roles=(DATA, INDEX))
def _cumulative_product(b: Builder, x: str, axis: str, *, exclusive: int = 0, reverse: int = 0) -> str:
    along, order = int(b.value(axis).item()), -1 if reverse else 1
    if not (count := b.shape(x)[along]):
        return x
    factors = b.several(count, "Split", x, axis=along, num_outputs=count)[::order]
    if exclusive:
        one = np.ones((), np.float32 if format_of(b.dtype(x)) else b.dtype(x))
        factors = (b("Expand", one, b("Shape", factors[0])), *factors[:-1])
    return b("Concat", *[*accumulate(factors, partial(b, "Mul", step="product"))][::order], axis=along)


def _det(x: np.ndarray) -> np.ndarray:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"it takes square matrices, not the shape {list(x.shape)}")
    return np.asarray(np.linalg.det(x.astype(np.float64)))


@composite("Det", Trait.COMPUTES | Trait.STAYS_WIDE)
def _determinant(b: Builder, x: str) -> str:
    return b.host(_det, x, result="data")


@composite("EyeLike", Trait.NONE, typed_by="dtype")
def _eye(b: Builder, x: str, *, dtype: int = 0, k: int = 0) -> str:
    rows, columns = b.shape(x)
    return made(b, np.eye(rows, columns, k), x)


@composite("BitCast", Trait.NONE, roles=(INDEX,), typed_by="to")
def _bit_cast(b: Builder, x: str, *, to: int) -> str:
    source, target = b.dtype(x), np.dtype(b.node.made_dtype)
    if source.itemsize != target.itemsize:
        raise Error(f"{source} and {target} differ in width")
    return b.host(lambda array: array.astype(source).view(target), x, result=target.name)
