"""Records of the operators whose results are exact once their floats are rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.builder import Builder
from fakelowp.graph.shapes import check_broadcast, checked_shape
from fakelowp.operators.bodies import chosen, composite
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


def unique(x: np.ndarray, axis: int | None = None, sorted: int = 1) -> tuple[np.ndarray, ...]:
    rows = x.ravel() if axis is None else x
    comparable = rows if rows.dtype.isbuiltin == 1 else rows.astype(np.float32)
    _, first, inverse, counts = np.unique(comparable, True, True, True, axis)
    order = np.arange(first.size) if sorted else np.argsort(first)
    return np.take(rows, first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]


def count_ngrams(x: np.ndarray, pool_int64s: Sequence[int], **how: Any) -> np.ndarray:
    """TfIdfVectorizer's term frequencies."""
    grams = [
        tuple(pool_int64s[at : at + size])
        for size, (start, end) in enumerate(pairwise([*how["ngram_counts"], len(pool_int64s)]), 1)
        for at in range(start, end, size)
    ]
    columns = dict(zip(grams, how["ngram_indexes"], strict=True))
    counts = np.zeros(checked_shape((*x.shape[:-1], max(columns.values()) + 1)), np.int64)
    for row, found in zip(np.atleast_2d(x).tolist(), np.atleast_2d(counts), strict=True):
        for size in range(how["min_gram_length"], min(how["max_gram_length"], len(row)) + 1):
            for stride in range(1, 2 + (size > 1) * min(how["max_skip_count"], len(row))):
                for gram in zip(*(row[at * stride :] for at in range(size)), strict=False):
                    if gram in columns:
                        found[columns[gram]] += 1
    return counts


@composite("TfIdfVectorizer", Trait.NONE, results=("float",))
def _vectorise(b: Builder, x: str, *, mode: str, weights: Sequence[float] = (), **how: Any) -> str:
    counts = b("Cast", b.host(partial(count_ngrams, **how), x), to=1)
    terms = (
        b("Min", counts, 1) if chosen("mode", mode, {"TF": False, "IDF": True, "TFIDF": False}) else counts
    )
    return b("Mul", terms, np.array(weights, np.float32)) if weights and mode != "TF" else terms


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
record("Unique", Trait.COMPARES, results=("data", "int64"), exact=unique)
record("Mod", Trait.COMPARES, check=check_broadcast, exact=modulo)

_BITS: dict[str, Any] = {
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
for _name, _function in (_BITS | {"BitwiseNot": np.invert, "BitShift": bit_shift}).items():
    record(_name, Trait.NONE, check=check_broadcast, exact=_function)
