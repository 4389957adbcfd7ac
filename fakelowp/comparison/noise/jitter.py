"""Rounding errors, drawn at random.

Rounding gives equal values equal errors, and those do not average out. So an error is a keyed hash of
its value, and in every other run values within a quarter of a step count as equal.
"""

from collections.abc import Iterator

import numpy as np

from fakelowp.comparison.bound.claims import Precision
from fakelowp.reference import round_to

Array = np.ndarray

_PIECE = 2**15  # elements, so that the passes over them stay in the cache


def _pieces(*arrays: Array) -> Iterator[list[Array]]:
    flat = [array.reshape(-1) for array in arrays]
    for first in range(0, flat[0].size, _PIECE):
        yield [each[first : first + _PIECE] for each in flat]


def reach(x: Array, unit: float, tiny: float) -> Array:
    """The most that rounding moves each value."""
    bits = f"u{x.itemsize}"
    binades = (x.view(bits) & np.array(np.inf, x.dtype).view(bits)).view(x.dtype)
    binades *= unit
    limits = np.finfo(x.dtype)
    return binades.clip(max(tiny, limits.smallest_subnormal), limits.max * min(unit, 0.5), out=binades)


def plainly_rounded(x: Array, precision: Precision) -> Array:
    """As the claim rounds, with no overflow."""
    rounding = precision.rounding
    if rounding.format.mantissa_bits >= np.finfo(x.dtype).nmant:
        return x
    if (rounding.mode, rounding.subnormals) != ("nearest_even", "keep"):
        return round_to(x, rounding.overflowing("unbounded")).astype(x.dtype)
    y = np.array(x, order="C")
    for (piece,) in _pieces(y):
        step = reach(piece, 2.0**-rounding.format.mantissa_bits, rounding.format.smallest)
        np.multiply(np.rint(piece / step), step, out=piece)
    return y


class Jitter:
    """The errors of one run, all `gain` times their size. They are added in place, to arrays in C order."""

    def __init__(self, seed: int, gain: float = 1.0) -> None:
        self._random, self._is_coarse, self._gain = np.random.PCG64(seed).random_raw, seed % 2 == 1, gain

    def shared(self) -> float:
        """For an error that all elements have in common."""
        return self._gain if self._random() & 1 else -self._gain

    def _uniform(self, x: Array, keys: Array, mantissa_bits: int) -> Array:
        """From -gain to gain."""
        dropped = max(np.finfo(x.dtype).nmant - mantissa_bits - 2, 0) * self._is_coarse
        hashed = x.view(keys.dtype) >> dropped
        hashed *= keys[0] | 1
        hashed += keys[1]
        hashed *= hashed
        drawn = hashed.view(f"i{x.itemsize}").astype(x.dtype)
        drawn *= self._gain * 2.0 ** (1 - 8 * x.itemsize)
        return drawn

    def _keys(self, x: Array) -> Array:
        return self._random(2).astype(f"u{x.itemsize}")

    def round(self, x: Array, precision: Precision, share: float = 1.0, more: float = 0.0) -> Array:
        """Adds `share` of a rounding's error, and `more` as a relative error."""
        rounding, keys = precision.rounding, self._keys(x)
        unit = max(precision.unit + more, np.finfo(x.dtype).eps)  # any less would itself be rounded away
        lean = 0 if precision.nearest or rounding.mode == "stochastic" else self.shared() / 2
        for (piece,) in _pieces(x):
            errors = self._uniform(piece, keys, rounding.format.mantissa_bits)
            if lean:
                errors = errors / 2 + lean * (np.sign(piece) if rounding.mode == "toward_zero" else 1)
            errors *= np.minimum(reach(piece, share * unit, share * precision.tiny), np.abs(piece))
            piece += errors
        return x

    def spread(self, x: Array, scatter: Array, lean: Array | None, mantissa_bits: int) -> Array:
        """Adds errors of up to `scatter`, and `lean` in one direction or the other."""
        keys, sign = self._keys(x), self.shared()
        for piece, most, *common in _pieces(x, scatter, *([] if lean is None else [lean])):
            piece += self._uniform(piece, keys, mantissa_bits) * most
            if common:
                piece += sign * common[0]
        return x
