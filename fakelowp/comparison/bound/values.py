"""The bound's values: an interval, or a plain array where the value is certain."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.comparison.bound.intervals import Array, Interval, also, between, exactly, jumping, rearranged

Value = Interval | Array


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


def all_certain(inputs: Sequence[Value | None]) -> list[Any] | None:
    arrays = [None if value is None else certain(value) for value in inputs]
    return None if any(a is None and v is not None for a, v in zip(arrays, inputs, strict=True)) else arrays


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


def to_integers(x: Interval, dtype: np.dtype) -> Interval:
    """A Cast, which is undefined beyond the type's range."""
    x = x.closed()
    if dtype.kind == "b":
        return jumping(between(~x.has_zero, x.nan | (x.most > 0)), x.narrow)
    limits = ml_dtypes.iinfo(dtype)
    whole = jumping(between(np.trunc(x.lower), np.trunc(x.upper)), x.narrow)
    undefined = x.nan | (whole.lower < limits.min) | (whole.upper > limits.max)
    return also(whole, undefined, between(-np.inf, np.inf))
