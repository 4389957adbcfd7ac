"""The primitives that every formula is written in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.reference.rounding import Array, Stream, rounded, rounded_sum

# A Python number is an attribute, a count or a literal, and is rounded like a step before it is used.
Operand = Array | float

# Each takes a Unit, the inputs by position as the plan reads them, and every attribute by keyword.
FORMULAS: dict[str, Callable[..., Any]] = {}

erf = np.vectorize(math.erf, otypes=[np.float64])


def operator(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FORMULAS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Unit:
    """The arithmetic unit that runs one node.

    Values are float32, or float64 under fp64. NumPy's own operators on them are therefore the IEEE
    fp32 operations in which the NNPI and Glow recipes are written.
    """

    arithmetic: Arithmetic
    stream: Stream
    constant: Sequence[bool] = (False, False, False)

    def round(self, x: ArrayLike, rounding: Rounding) -> Array:
        return rounded(x, rounding, self.stream)

    def input(self, x: Array, position: int = 0, broadcast: bool = False) -> Array:
        """I(x), for values from the node's input at `position`."""
        return self.round(x, self.arithmetic.for_input(self.constant[position], broadcast))

    def result(self, x: ArrayLike) -> Array:
        """R(x)."""
        return self.round(x, self.arithmetic.for_results)

    def unclipped(self, x: ArrayLike) -> Array:
        """H(x): as R, but it never saturates."""
        return self.round(x, replace(self.arithmetic.for_results, overflow="inf"))

    def wide(self, x: ArrayLike) -> Array:
        """The nearest fp32 value."""
        return self.round(x, self.arithmetic.for_wide_steps)

    def step(self, x: ArrayLike) -> Array:
        return self.round(x, self.arithmetic.for_steps)

    def scalar(self, x: ArrayLike) -> Array:
        return self.step(self.wide(x))

    def _operand(self, x: Operand) -> Array:
        return np.asarray(x) if isinstance(x, np.ndarray | np.generic) else self.scalar(x)

    def add(self, a: Operand, b: Operand, rounding: Rounding | None = None) -> Array:
        rounding = rounding or self.arithmetic.for_steps
        return rounded_sum(self._operand(a), self._operand(b), rounding, self.stream)

    def sub(self, a: Operand, b: Operand) -> Array:
        return self.add(a, -self._operand(b))

    # A product of float32 values is exact in float64. An inexact quotient or root lies too far from
    # every 25-bit number for float64 to round it onto one. So each of these is rounded as if once.
    def mul(self, a: Operand, b: Operand) -> Array:
        return self.step(np.multiply(self._operand(a), self._operand(b), dtype=np.float64))

    def div(self, a: Operand, b: Operand) -> Array:
        return self.step(np.divide(self._operand(a), self._operand(b), dtype=np.float64))

    def sqrt(self, x: Array) -> Array:
        return self.step(np.sqrt(x, dtype=np.float64))

    def wide_call(self, function: Callable[..., Array], *arguments: Array) -> Array:
        """A library function, computed in float64 and rounded to the nearest fp32 value."""
        return self.wide(function(*(np.asarray(each, np.float64) for each in arguments)))

    def call(self, function: Callable[..., Array], *arguments: Array) -> Array:
        return self.step(self.wide_call(function, *arguments))

    def fused(self, a: Array, b: Array, c: Array) -> Array:
        """NNPI's F(a, b, c), which never overflows and has no -0."""
        unbounded = replace(self.arithmetic.for_results, overflow="unbounded")
        return self.round(np.multiply(a, b, dtype=np.float64) + c, unbounded) + 0.0

    def fma32(self, a: Array, b: Array, c: Array) -> Array:
        return self.add(np.multiply(a, b, dtype=np.float64), c, self.arithmetic.for_wide_steps)


def maximum(a: Array, b: Array) -> Array:
    """NaN if either is; +0 is greater than -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def minimum(a: Array, b: Array) -> Array:
    return -maximum(-a, -b)


def largest(terms: Array) -> Array:
    """The `maximum` along the last axis; -inf if it is empty."""
    best = terms.max(axis=-1, initial=-np.inf)
    return np.where(
        best == 0, np.where(((terms == 0) & ~np.signbit(terms)).any(axis=-1), 0, -abs(best)), best
    )
