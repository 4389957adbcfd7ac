"""Operators that read floats, once they are rounded, and give exact results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.limits import checked_shape


def broadcasting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function of two tensors, refusing a result that would fill memory."""

    def checked(a: np.ndarray, b: np.ndarray, **attributes: Any) -> Any:
        if a.shape != b.shape:
            checked_shape(np.broadcast_shapes(a.shape, b.shape))
        return function(a, b, **attributes)

    return checked


def is_inf(x: np.ndarray, detect_negative: int = 1, detect_positive: int = 1) -> np.ndarray:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def arg_extreme(
    find: Callable[..., Any], x: np.ndarray, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> np.ndarray:
    found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)


def top_k(
    x: np.ndarray, k: np.ndarray, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Of equal values, the one with the lower index comes first."""
    count, length = int(k.item()), x.shape[axis]
    if not 0 <= count <= length:
        raise Error(f"cannot take {count} of {length} values")
    if largest:
        order = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


def modulo(a: np.ndarray, b: np.ndarray, fmod: int = 0) -> np.ndarray:
    if b.dtype.kind in "iu" and not b.all():
        raise Error("an integer is divided by zero")
    return np.fmod(a, b) if fmod else np.mod(a, b)


def non_zero(x: np.ndarray) -> np.ndarray:
    return np.argwhere(x != 0).T.astype(np.int64)


PREDICATES: dict[str, Callable[..., Any]] = {
    "Equal": broadcasting(np.equal),
    "Less": broadcasting(np.less),
    "LessOrEqual": broadcasting(np.less_equal),
    "Greater": broadcasting(np.greater),
    "GreaterOrEqual": broadcasting(np.greater_equal),
    "And": broadcasting(np.logical_and),
    "Or": broadcasting(np.logical_or),
    "Xor": broadcasting(np.logical_xor),
    "Not": lambda x: np.logical_not(x),
    "IsNaN": lambda x: np.isnan(x),
    "IsInf": is_inf,
    "ArgMax": partial(arg_extreme, np.argmax),
    "ArgMin": partial(arg_extreme, np.argmin),
    "TopK": top_k,
    "Mod": broadcasting(modulo),
    "NonZero": non_zero,
}
