"""Moves, comparisons and integer arithmetic on values that may be uncertain.

Each function returns None where it can say nothing.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.comparison.bound.intervals import ZERO, Array, Interval, also, between, choose, exactly, hull
from fakelowp.graph import Node
from fakelowp.graph.movement import INTEGER_OPERATORS, MOVES, PREDICATES

Value = Interval | Array

_FUNCTIONS = {**INTEGER_OPERATORS, **PREDICATES, **MOVES}
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# The inputs that a move copies from; the first alone for any other.
_COPIED = {
    "Concat": range(2**31),
    "Where": (1, 2),
    "Pad": (0, 2),
    "ScatterElements": (0, 2),
    "ScatterND": (0, 2),
    "OneHot": (2,),
    **dict.fromkeys(("Range", "ConstantOfShape", "Shape", "Size"), ()),
}


def as_interval(value: Value) -> Interval:
    return value if isinstance(value, Interval) else exactly(value)


def certain(value: Value) -> Array | None:
    """The one array that a value can be, if there is only one."""
    if not isinstance(value, Interval):
        return value
    x = value.closed()
    if not np.where(x.nan, x.empty, x.lower == x.upper).all():
        return None
    return np.where(x.nan, np.nan, x.lower)


def settled(value: Value, dtype: np.dtype) -> Value:
    """Integers or booleans as an array of their own type, if they are certain, so that they can index."""
    return (
        array.astype(dtype)
        if isinstance(value, Interval) and (array := certain(value)) is not None
        else value
    )


def either(a: Value, b: Value) -> Value:
    is_one = not isinstance(a, Interval) and not isinstance(b, Interval) and np.array_equal(a, b)
    return a if is_one else hull(as_interval(a), as_interval(b))


def _call(node: Node, arrays: Sequence[Any]) -> list[Array]:
    results = _FUNCTIONS[node.op](*arrays, **node.attributes)
    return [np.asarray(each) for each in (results if isinstance(results, tuple | list) else [results])]


def _all_certain(inputs: Sequence[Value | None]) -> list[Array | None] | None:
    arrays = [None if value is None else certain(value) for value in inputs]
    return None if any(a is None and v is not None for a, v in zip(arrays, inputs, strict=True)) else arrays


def evaluate(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
    if node.op in ("Shape", "Size"):
        return _call(node, [as_interval(value).lower for value in inputs if value is not None])
    if node.op in MOVES and any(isinstance(value, Interval) for value in inputs):
        return _move(node, inputs)
    if (arrays := _all_certain(inputs)) is not None:
        return _call(node, arrays)
    return _predicate(node, [as_interval(value).closed() for value in inputs if value is not None])


def _move(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
    copied = {
        position: as_interval(value)
        for position, value in enumerate(inputs)
        if value is not None and position in _COPIED.get(node.op, (0,))
    }
    if node.op == "Where" and isinstance(condition := inputs[0], Interval):
        return [also(choose(condition.lower > 0, copied[1], copied[2]), condition.upper > 0, copied[1])]
    others = _all_certain([None if position in copied else value for position, value in enumerate(inputs)])
    if others is None:
        return None
    if not copied:
        return _call(node, others)
    by_field = [
        _call(node, [copied[at].fields[field] if at in copied else other for at, other in enumerate(others)])
        for field in range(len(ZERO.fields))
    ]
    return [
        fields[0] if fields[0].dtype == bool else Interval(*fields) for fields in zip(*by_field, strict=True)
    ]


def _predicate(node: Node, inputs: list[Interval]) -> Sequence[Value] | None:
    a, b = inputs[0], inputs[-1]
    numbers = ~a.nan & ~b.nan
    if node.op in _ORDERINGS:
        one, other = _call(node, [a.lower, b.upper])[0], _call(node, [a.upper, b.lower])[0]
        return [between(one & other & numbers, (one | other) & ~a.empty & ~b.empty)]
    if node.op == "Equal":
        same = (a.lower == b.upper) & (a.upper == b.lower) & numbers
        return [between(same, (a.lower <= b.upper) & (b.lower <= a.upper))]
    if node.op in ("And", "Or", "Not"):
        ends = [_call(node, [x.fields[end] > 0 for x in inputs])[0] for end in (0, 1)]
        return [between(ends[0] & ends[1], ends[0] | ends[1])]
    if node.op == "IsNaN":
        return [between(a.empty, a.nan)]
    if node.op == "IsInf":
        low, high = _call(node, [a.lower])[0], _call(node, [a.upper])[0]
        return [between(low & (a.lower == a.upper) & numbers, (low | high) & ~a.empty)]
    if node.op in ("ArgMax", "ArgMin"):
        return [_contenders(a if node.op == "ArgMax" else -a, **node.attributes)]
    return None


def _contenders(x: Interval, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Interval:
    """The first and the last position that could hold the maximum."""
    could_win = (x.upper >= x.lower.max(axis, keepdims=True)) | x.nan.any(axis, keepdims=True)
    first = could_win.argmax(axis, keepdims=bool(keepdims))
    return between(first, x.shape[axis] - 1 - np.flip(could_win, axis).argmax(axis, keepdims=bool(keepdims)))


def to_integers(x: Interval, dtype: np.dtype) -> Interval:
    """A Cast, which is undefined beyond the type's range."""
    x = x.closed()
    if dtype.kind == "b":
        return between(~x.has_zero, x.nan | (x.most > 0))
    limits = ml_dtypes.iinfo(dtype)
    whole = between(np.trunc(x.lower), np.trunc(x.upper))
    undefined = x.nan | (whole.lower < limits.min) | (whole.upper > limits.max)
    return also(whole, undefined, between(-np.inf, np.inf))
