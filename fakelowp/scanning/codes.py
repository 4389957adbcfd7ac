"""A quantiser's codes, beside the floats that they would be if nothing were rounded or saturated."""

from collections.abc import Collection

import ml_dtypes
import numpy as np

from fakelowp.profiles.formats import format_of
from fakelowp.scanning.measures import plain, relative_error

_WASTED = 1 / 8  # a tensor within this share of the range has lost three bits


def limits_of(dtype: np.dtype) -> tuple[float, float]:
    limits = ml_dtypes.finfo(dtype) if format_of(dtype) else ml_dtypes.iinfo(dtype)
    return float(limits.min), float(limits.max)


def as_codes(unrounded: np.ndarray, dtype: np.dtype) -> np.ndarray:
    whole = unrounded if format_of(dtype) else np.rint(np.nan_to_num(unrounded, nan=0).astype(np.float64))
    return np.asarray(np.clip(whole, *limits_of(dtype))).astype(dtype)


class CodePair:
    def __init__(self, got: np.ndarray, want: np.ndarray, unshifted: np.ndarray) -> None:
        """`unshifted` is `want` before the zero point is added."""
        format, (low, high) = format_of(got.dtype), limits_of(got.dtype)
        self.name, self.want, self._got = str(format or got.dtype), want, plain(got)
        self.ends = np.where(unshifted > 0, high, low)
        zero, slack = np.rint(want - unshifted), high * 2.0 ** -(format.mantissa_bits + 2) if format else 0.5
        self.error = relative_error(self._got - zero, unshifted)
        self.saturated = np.isfinite(want) & ((want > high + slack) | (want < low - slack))
        # The share of the range, on its side of zero, that each value takes.
        self.shares = np.nan_to_num(np.abs(unshifted / (self.ends - zero)), nan=0)
        self.used = float(self.shares.max(initial=0))
        # Floats keep their digits until they near the subnormals.
        self.wastes = 0 < self.used < min(_WASTED, 4 * format.smallest_normal / high if format else 1)

    def without(self, events: Collection[str]) -> np.ndarray:
        """With no ends to the range, or with a scale that fills it."""
        fills = self.wastes and "underflow" in events
        codes = self.want + (self._got - self.want) * self.used if fills else self._got
        return np.where(self.saturated & ("overflow" in events), self.want, codes)
