"""Arithmetic on integers and booleans. It is exact, and wraps around as C's does."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.layouts.taps import gather_taps, max_pool_indices, spatial_sizes, tap_positions
from fakelowp.graph.limits import checked_shape
from fakelowp.graph.movement.predicates import broadcasting, modulo
from fakelowp.graph.movement.reshaping import integers
from fakelowp.graph.windows import place_windows


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounds toward zero."""
    return (a - modulo(a, b, fmod=1)) // b


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if exponent.dtype.kind not in "iu":
        return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)
    result = np.power(base.astype(np.int64), np.abs(exponent.astype(np.int64)))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result).astype(base.dtype)


def clip(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> np.ndarray:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _fold(function: np.ufunc, *arrays: np.ndarray) -> np.ndarray:
    return reduce(broadcasting(function), arrays)


def _reduce(
    function: np.ufunc,
    term: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    axes: np.ndarray | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> np.ndarray:
    chosen = () if axes is None else tuple(integers(axes))
    start = function.identity
    if start is None:
        low, high = (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        start = low if function is np.maximum else high
    axis = chosen if chosen or noop_with_empty_axes else None
    return function.reduce(term(x), axis, x.dtype, keepdims=bool(keepdims), initial=start)


def reduce_mean(x: np.ndarray, axes: np.ndarray | None = None, **attributes: int) -> np.ndarray:
    total = np.asarray(_reduce(np.add, np.asarray, x.astype(np.int64), axes, **attributes))
    return divide(total, np.array(x.size // max(total.size, 1) or 1)).astype(x.dtype)


def cumulative_sum(x: np.ndarray, axis: np.ndarray, exclusive: int = 0, reverse: int = 0) -> np.ndarray:
    along = int(axis.item())
    sums = np.cumsum(np.flip(x, along) if reverse else x, along, x.dtype)
    sums = np.flip(sums, along) if reverse else sums
    return sums - x if exclusive else sums


def max_pool(
    x: np.ndarray, kernel_shape: Sequence[int], storage_order: int = 0, **placement: Any
) -> tuple[np.ndarray, np.ndarray]:
    sizes = spatial_sizes(x.shape)
    windows = place_windows(sizes, kernel_shape, **placement)
    checked_shape((*x.shape[:2], *windows.kernel, *windows.counts), "its windows")
    taps = gather_taps(x, tap_positions(sizes, windows), np.iinfo(x.dtype).min)
    maxima = taps.max(axis=2).reshape(*x.shape[:2], *windows.counts)
    return maxima, max_pool_indices(x, maxima, windows, storage_order)


def bit_shift(x: np.ndarray, amount: np.ndarray, direction: str) -> np.ndarray:
    if direction not in ("LEFT", "RIGHT"):
        raise Unsupported(f"unknown direction {direction!r}")
    return x << amount if direction == "LEFT" else x >> amount


INTEGER_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": broadcasting(np.add),
    "Sub": broadcasting(np.subtract),
    "Mul": broadcasting(np.multiply),
    "Div": broadcasting(divide),
    "Pow": broadcasting(power),
    "Neg": lambda x: -x,
    "Abs": lambda x: np.abs(x),
    "Sign": lambda x: np.sign(x),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": clip,
    "Sum": partial(_fold, np.add),
    "Max": partial(_fold, np.maximum),
    "Min": partial(_fold, np.minimum),
    "ReduceSum": partial(_reduce, np.add, np.asarray),
    "ReduceL1": partial(_reduce, np.add, np.abs),
    "ReduceSumSquare": partial(_reduce, np.add, np.square),
    "ReduceProd": partial(_reduce, np.multiply, np.asarray),
    "ReduceMax": partial(_reduce, np.maximum, np.asarray),
    "ReduceMin": partial(_reduce, np.minimum, np.asarray),
    "ReduceMean": reduce_mean,
    "CumSum": cumulative_sum,
    "MaxPool": max_pool,
    "MatMul": lambda a, b: a @ b,
    "Einsum": lambda *operands, equation: np.einsum(equation, *operands),
    "BitwiseAnd": broadcasting(np.bitwise_and),
    "BitwiseOr": broadcasting(np.bitwise_or),
    "BitwiseXor": broadcasting(np.bitwise_xor),
    "BitwiseNot": lambda x: ~x,
    "BitShift": broadcasting(bit_shift),
}
