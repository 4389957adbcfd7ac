"""What comparisons can give when their operands are uncertain."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import Array, Interval, between, jumping
from fakelowp.comparison.bound.values import Value, as_interval
from fakelowp.records import record_of

Truth = tuple[Array, Array]  # where it must be true, and where it may be


def _predicate(*names: str) -> Callable[[Callable[..., Truth]], None]:
    """Registers a function of the exact test and of closed intervals."""

    def decided(
        function: Callable[..., Truth], name: str, claim: Claim, *inputs: Value, **how: int
    ) -> Interval:
        operands = [as_interval(value).closed() for value in inputs]
        test: Any = record_of(name).exact
        return jumping(
            between(*function(partial(test, **how), *operands)), operands[0].narrow & operands[-1].narrow
        )

    return lambda function: rule.update({name: partial(decided, function, name) for name in names})


@_predicate("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def _ordering(test: Callable[..., Array], a: Interval, b: Interval) -> Truth:
    one, other = test(a.lower, b.upper), test(a.upper, b.lower)
    return one & other & ~a.nan & ~b.nan, (one | other) & ~a.empty & ~b.empty


@_predicate("Equal")
def _equality(test: Callable[..., Array], a: Interval, b: Interval) -> Truth:
    same = (a.lower == b.upper) & (a.upper == b.lower) & ~a.nan & ~b.nan
    return same, (a.lower <= b.upper) & (b.lower <= a.upper)


@_predicate("And", "Or", "Not")
def _connective(test: Callable[..., Array], *operands: Interval) -> Truth:
    low, high = test(*(x.lower > 0 for x in operands)), test(*(x.upper > 0 for x in operands))
    return low & high, low | high


@_predicate("IsInf")
def _infinity(test: Callable[..., Array], x: Interval) -> Truth:
    return test(x.lower) & (x.lower == x.upper) & ~x.nan, (test(x.lower) | test(x.upper)) & ~x.empty


_predicate("IsNaN")(lambda test, x: (x.empty, x.nan))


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


rule("ArgMax")(lambda claim, x, **how: _contenders(as_interval(x).closed(), **how))
rule("ArgMin")(lambda claim, x, **how: _contenders(-as_interval(x).closed(), **how))
