"""Moves, comparisons and integer arithmetic on values that may be uncertain.

Each function returns None where it can say nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.comparison.bound.intervals import (
    ZERO,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
    jumping,
    rearranged,
)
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


def either(written: Value, folded: Value, largest: float) -> Value:
    """The values of an output in a graph as it was written, or as a compiler may fold it."""
    if (
        not isinstance(written, Interval)
        and not isinstance(folded, Interval)
        and np.array_equal(written, folded)
    ):
        return written
    a, b = as_interval(written), as_interval(folded)
    both, first, second = rearranged(a, b, largest), a.admits, b.admits
    return replace(both, admits=lambda answer: first(answer) | second(answer)) if first and second else both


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
    operands = [as_interval(value).closed() for value in inputs if value is not None]
    if node.op in ("ArgMax", "ArgMin"):
        return [_contenders(operands[0] if node.op == "ArgMax" else -operands[0], **node.attributes)]
    truth = _predicate(node, operands)
    return [jumping(truth, operands[0].narrow & operands[-1].narrow)] if truth else None


def _move(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
    copied = {
        position: as_interval(value)
        for position, value in enumerate(inputs)
        if value is not None and position in _COPIED.get(node.op, (0,))
    }
    if node.op == "Where" and isinstance(condition := inputs[0], Interval):
        return [_either_branch(condition, copied[1], copied[2])]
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


def _either_branch(condition: Interval, yes: Interval, no: Interval) -> Interval:
    y = also(choose(condition.lower > 0, yes, no), condition.upper > 0, yes)
    narrow = (condition.lower < condition.upper) & condition.narrow & yes.narrow & no.narrow

    def admits(answer: Array) -> Array:
        """Nothing between the branches is right, but storing has yet to move their ends a little."""
        near = [np.abs(answer - x.lower) <= (np.maximum(x.most, x.scale) + y.most) / 8 for x in (yes, no)]
        return ~narrow | ~np.isfinite(answer) | near[0] | near[1]

    return replace(jumping(y, narrow), admits=admits)


def _predicate(node: Node, inputs: list[Interval]) -> Interval | None:
    a, b = inputs[0], inputs[-1]
    numbers = ~a.nan & ~b.nan
    if node.op in _ORDERINGS:
        one, other = _call(node, [a.lower, b.upper])[0], _call(node, [a.upper, b.lower])[0]
        return between(one & other & numbers, (one | other) & ~a.empty & ~b.empty)
    if node.op == "Equal":
        same = (a.lower == b.upper) & (a.upper == b.lower) & numbers
        return between(same, (a.lower <= b.upper) & (b.lower <= a.upper))
    if node.op in ("And", "Or", "Not"):
        ends = [_call(node, [x.fields[end] > 0 for x in inputs])[0] for end in (0, 1)]
        return between(ends[0] & ends[1], ends[0] | ends[1])
    if node.op == "IsNaN":
        return between(a.empty, a.nan)
    if node.op == "IsInf":
        low, high = _call(node, [a.lower])[0], _call(node, [a.upper])[0]
        return between(low & (a.lower == a.upper) & numbers, (low | high) & ~a.empty)
    return None


def _contenders(x: Interval, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Interval:
    """The positions that could hold the maximum."""
    could_win = (x.upper >= x.lower.max(axis, keepdims=True)) | x.nan.any(axis, keepdims=True)
    first = could_win.argmax(axis, keepdims=bool(keepdims))
    last = x.shape[axis] - 1 - np.flip(could_win, axis).argmax(axis, keepdims=bool(keepdims))

    def admits(answer: Array) -> Array:
        places = answer.astype(np.int64).clip(0, x.shape[axis] - 1)
        places = places if keepdims else np.expand_dims(places, axis)
        return np.take_along_axis(could_win, places, axis).reshape(answer.shape)

    narrow = (x.narrow | ~could_win).all(axis, keepdims=bool(keepdims))
    return replace(jumping(between(first, last), narrow), admits=admits)


def to_integers(x: Interval, dtype: np.dtype) -> Interval:
    """A Cast, which is undefined beyond the type's range."""
    x = x.closed()
    if dtype.kind == "b":
        return jumping(between(~x.has_zero, x.nan | (x.most > 0)), x.narrow)
    limits = ml_dtypes.iinfo(dtype)
    whole = jumping(between(np.trunc(x.lower), np.trunc(x.upper)), x.narrow)
    undefined = x.nan | (whole.lower < limits.min) | (whole.upper > limits.max)
    return also(whole, undefined, between(-np.inf, np.inf))
