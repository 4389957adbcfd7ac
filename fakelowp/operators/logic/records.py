"""Records of the operators whose results are exact once their floats are rounded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.shapes import check_broadcast
from fakelowp.records import Role, Trait, record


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


def bit_shift(x: np.ndarray, amount: np.ndarray, direction: str) -> np.ndarray:
    if direction not in ("LEFT", "RIGHT"):
        raise Unsupported(f"unknown direction {direction!r}")
    return x << amount if direction == "LEFT" else x >> amount


_TESTS: dict[str, Any] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
}
_TESTS |= {
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
for _name, _test in (_TESTS | {"Not": np.logical_not, "IsNaN": np.isnan, "IsInf": is_inf}).items():
    record(_name, Trait.COMPARES, results=("bool",), check=check_broadcast, exact=_test)
for _name, _find in (("ArgMax", np.argmax), ("ArgMin", np.argmin)):
    record(_name, Trait.COMPARES, results=("int64",), exact=partial(arg_extreme, _find))
record("TopK", Trait.COMPARES, roles=(Role.DATA, Role.INDEX), results=("data", "int64"), exact=top_k)
record("NonZero", Trait.COMPARES, results=("int64",), exact=lambda x: np.argwhere(x != 0).T.astype(np.int64))
record("Mod", Trait.COMPARES, check=check_broadcast, exact=modulo)

_BITS: dict[str, Any] = {
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
for _name, _function in (_BITS | {"BitwiseNot": np.invert, "BitShift": bit_shift}).items():
    record(_name, Trait.NONE, check=check_broadcast, exact=_function)
