"""Sets of values, one for each element of a tensor, and exact arithmetic on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Array = np.ndarray

NAN, PLUS_INFINITY, MINUS_INFINITY = np.uint8(1), np.uint8(2), np.uint8(4)

# No interval is narrow if it is wider than this part of its element's scale.
WIDEST = 1 / 16


@dataclass(frozen=True)
class Interval:
    """Each element lies in [lower, upper], or is one of the special values that its flags name.

    An end may be infinite. The range is empty, as (+inf, -inf), where only flags apply. `scale` is the
    size of the terms that an element was summed from, against which its width is measured.

    `admits` tells which elements of an answer the operator could give, where ranges cannot say so.
    It holds for the operator's own output, and any further step drops it.
    """

    lower: Array
    upper: Array
    flags: Array
    scale: Array
    admits: Callable[[Array], Array] | None = field(default=None, kw_only=True)

    @property
    def fields(self) -> tuple[Array, ...]:
        return self.lower, self.upper, self.flags, self.scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lower.shape

    @property
    def empty(self) -> Array:
        return self.lower > self.upper

    @property
    def nan(self) -> Array:
        return self.flags & NAN != 0

    @property
    def most(self) -> Array:
        """The greatest magnitude in the range."""
        return np.maximum(np.maximum(-self.lower, self.upper), 0)

    @property
    def least(self) -> Array:
        return np.where(self.empty, 0, np.maximum(np.maximum(self.lower, -self.upper), 0))

    @property
    def has_zero(self) -> Array:
        return (self.lower <= 0) & (self.upper >= 0)

    @property
    def narrow(self) -> Array:
        """Whether the value is known closely, in proportion to its size or to that of its terms."""
        width = self.upper - self.lower
        return (self.flags == 0) & ~(width > WIDEST * np.maximum(self.scale, self.least))

    def map(self, move: Callable[[Array], Array]) -> "Interval":
        """Rearranges the elements. Any that `move` fills with zeros are exactly zero."""
        return Interval(*map(move, self.fields))

    def __getitem__(self, index: Any) -> "Interval":
        return self.map(lambda field: field[index])

    def reshape(self, shape: Sequence[int]) -> "Interval":
        return self.map(lambda field: field.reshape(shape))

    def transpose(self, order: Sequence[int]) -> "Interval":
        return self.map(lambda field: field.transpose(order))

    def swapaxes(self, first: int, second: int) -> "Interval":
        return self.map(lambda field: field.swapaxes(first, second))

    def diagonal(self, *which: int) -> "Interval":
        return self.map(lambda field: field.diagonal(*which))

    def flagged(self, flags: ArrayLike) -> "Interval":
        return between(self.lower, self.upper, self.flags | np.asarray(flags, np.uint8), self.scale)

    def closed(self) -> "Interval":
        """The same set or more, with the range stretched to take in the flagged infinities."""
        if not (self.flags & ~NAN).any():
            return self
        plus, minus = self.flags & PLUS_INFINITY != 0, self.flags & MINUS_INFINITY != 0
        lower, upper = np.where(minus, -np.inf, self.lower), np.where(plus, np.inf, self.upper)
        return Interval(lower, upper, self.flags & NAN, self.scale)

    def keeping_flags(self, function: Callable[["Interval"], "Interval"]) -> "Interval":
        """Applies a function that takes each special value to itself, without stretching the range."""
        return function(replace(self, flags=np.zeros_like(self.flags))).flagged(self.flags)

    def widened(self, error: ArrayLike) -> "Interval":
        """Moves each finite end outward. An error that is NaN counts as infinite."""
        error = np.where(np.isnan(error), np.inf, error)
        lower = np.where(np.isinf(self.lower), self.lower, self.lower - error)
        upper = np.where(np.isinf(self.upper), self.upper, self.upper + error)
        return between(lower, upper, self.flags, self.scale)

    def limited(self, low: ArrayLike, high: ArrayLike) -> "Interval":
        """Clamps every value."""
        x = self.closed()
        return x.unless_empty(between(np.clip(x.lower, low, high), np.clip(x.upper, low, high), x.flags))

    def unless_empty(self, result: "Interval") -> "Interval":
        """`result`, with an empty range wherever this one's is."""
        if not (empty := self.empty).any():
            return result
        lower, upper = np.where(empty, np.inf, result.lower), np.where(empty, -np.inf, result.upper)
        return between(lower, upper, result.flags, result.scale)

    def __neg__(self) -> "Interval":
        swapped = self.flags & NAN | (self.flags & PLUS_INFINITY) << 1 | (self.flags & MINUS_INFINITY) >> 1
        return Interval(-self.upper, -self.lower, swapped, self.scale)

    def __abs__(self) -> "Interval":
        x = self.closed()
        return x.unless_empty(between(x.least, x.most, x.flags, x.scale))

    def __add__(self, other: "Interval") -> "Interval":
        a, b = self.closed(), other.closed()
        opposed = np.isposinf(a.upper) & np.isneginf(b.lower) | np.isneginf(a.lower) & np.isposinf(b.upper)
        scale = np.maximum(np.maximum(a.scale, b.scale), np.maximum(a.least, b.least))
        return between(a.lower + b.lower, a.upper + b.upper, a.flags | b.flags | NAN * opposed, scale)

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        a, b = self.closed(), other.closed()
        product = spanning([x * y for x in (a.lower, a.upper) for y in (b.lower, b.upper)])
        # Zero times (-inf, inf) is NaN at every corner, yet zero between them.
        product = choose(product.empty & ((a.lower < a.upper) | (b.lower < b.upper)), ZERO, product)
        invalid = a.has_zero & np.isinf(b.most) | b.has_zero & np.isinf(a.most)
        scale = np.fmax(a.scale * b.least, b.scale * a.least)
        result = between(product.lower, product.upper, a.flags | b.flags | NAN * invalid, scale)
        return a.unless_empty(b.unless_empty(result))

    def __truediv__(self, other: "Interval") -> "Interval":
        b = other.closed()
        ranged = b.lower < b.upper  # a range that ends at zero stays on its own side
        low = np.where(ranged & (b.lower == 0), 0.0, b.lower)
        high = np.where(ranged & (b.upper == 0), -0.0, b.upper)
        crosses = (low < 0) & (high > 0)
        inverse = between(np.where(crosses, -np.inf, 1 / high), np.where(crosses, np.inf, 1 / low), b.flags)
        return self * b.unless_empty(inverse)


def between(lower: ArrayLike, upper: ArrayLike, flags: ArrayLike = 0, scale: ArrayLike = 0.0) -> Interval:
    """An end that is NaN becomes that of the empty range."""
    low, high = np.fmin(lower, np.inf, dtype=np.float64), np.fmax(upper, -np.inf, dtype=np.float64)
    fields = [np.asarray(low), np.asarray(high), np.asarray(flags, np.uint8), np.asarray(scale, np.float64)]
    shape = np.broadcast(*fields).shape
    return Interval(*(field if field.shape == shape else np.full(shape, field) for field in fields))


def exactly(values: ArrayLike) -> Interval:
    x = np.asarray(values).astype(np.float64)
    return between(x, x, NAN * np.isnan(x))


ZERO, ONE = exactly(0), exactly(1)
ANYTHING = between(-np.inf, np.inf, NAN)
NOTHING = between(np.inf, -np.inf)


def spanning(values: Sequence[Array]) -> Interval:
    """The range of those values that are not NaN."""
    return between(reduce(np.fmin, values), reduce(np.fmax, values))


def choose(condition: ArrayLike, a: Interval, b: Interval) -> Interval:
    return Interval(*(np.where(condition, *pair) for pair in zip(a.fields, b.fields, strict=True)))


def hull(a: Interval, b: Interval) -> Interval:
    lower, upper = np.minimum(a.lower, b.lower), np.maximum(a.upper, b.upper)
    return between(lower, upper, a.flags | b.flags, np.maximum(a.scale, b.scale))


def also(x: Interval, condition: Array, other: Interval) -> Interval:
    """`x`, together with `other` where the condition holds."""
    return hull(x, choose(condition, other, NOTHING)) if condition.any() else x


def rearranged(textbook: Interval, other: Interval, largest: float) -> Interval:
    """The results of either formula. Where the textbook's stay finite, only the other's finite ones count."""
    closed = textbook.closed()
    stays_finite = ~closed.nan & (closed.most < 0.99 * largest)  # any nearer, lost digits may overflow
    finite = between(np.maximum(other.lower, -largest), np.minimum(other.upper, largest), 0, other.scale)
    return hull(textbook, choose(stays_finite, choose(finite.empty, NOTHING, finite), other))


def jumping(y: Interval, narrow: ArrayLike) -> Interval:
    """The result of a step function. Where its operands are narrow, either side of a step is right.

    The scale is raised until the range counts as narrow in any format up to fp32.
    """
    width = np.where(np.isfinite(y.most) & ~y.empty, y.upper - y.lower, 0)
    return replace(y, scale=np.where(narrow, np.maximum(y.scale, 2.0**19 * width), y.scale))


def one_of(options: Sequence[Interval]) -> Interval:
    """Any of these results is right, and nothing between them."""

    def admits(answer: Array) -> Array:
        inside = [(each.lower <= answer) & (answer <= each.upper) for each in options]
        return reduce(np.logical_or, inside, ~np.isfinite(answer))

    narrow = reduce(np.logical_and, (each.narrow for each in options))
    return replace(jumping(reduce(hull, options), narrow), admits=admits)


def rising(function: Callable[[Array], Array], x: Interval, start: float = -np.inf) -> Interval:
    """A function that never decreases, and is NaN below `start`."""
    x = x.closed()
    ends = function(np.where(x.lower < start, start, x.lower)), function(x.upper)
    return x.unless_empty(
        choose(x.upper < start, NOTHING, between(*ends)).flagged(x.flags | NAN * (x.lower < start))
    )


def squared(x: Interval) -> Interval:
    return rising(np.square, abs(x))


def maximum(a: Interval, b: Interval) -> Interval:
    """IEEE 754 has a maximum that passes NaN on and one that drops it; either is allowed."""
    a, b = a.closed(), b.closed()
    both = between(np.maximum(a.lower, b.lower), np.maximum(a.upper, b.upper), a.flags | b.flags)
    both = replace(both, scale=np.maximum(a.scale, b.scale))
    return also(also(a.unless_empty(b.unless_empty(both)), a.nan, b), b.nan, a)


def minimum(a: Interval, b: Interval) -> Interval:
    return -maximum(-a, -b)


def largest(x: Interval) -> Interval:
    """The maximum along the last axis. After a NaN, a scan by comparisons may end on any value."""
    x = x.closed()
    nan = x.nan.any(axis=-1)
    lower = np.where(nan, -np.inf, x.lower.max(axis=-1, initial=-np.inf))
    return between(lower, x.upper.max(axis=-1, initial=-np.inf), NAN * nan)
