"""How far one tensor is from another, and what of a tensor a format cannot hold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fakelowp.pages import number
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import format_of

ERROR = "error"  # the default metric


def is_float(array: np.ndarray) -> bool:
    return format_of(array.dtype) is not None


def plain(array: np.ndarray) -> np.ndarray:
    """Floats in a type that NumPy computes quickly in."""
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """The larger of the relative errors in the maximum norm and in the Euclidean norm.

    It is infinite if a finite value became NaN or infinite, and absolute if `want` is all zeros. For
    integers it is the share that differ. Elements that `want` has no finite value for do not count.
    """
    if got.shape != want.shape:
        return math.inf
    if not want.size or got is want:
        return 0.0
    if not is_float(want):
        return float(np.mean(got != want))
    got, want = plain(got).ravel(), plain(want).ravel()
    if not math.isfinite(scale := float(np.abs(want).max())):
        finite = np.isfinite(want)
        return relative_error(got[finite], want[finite])
    difference = got - want
    if not math.isfinite(worst := float(np.abs(difference).max())):
        return math.inf
    if not (worst and scale):
        return worst
    # Scaling first keeps the squares in range.
    norms = float(np.linalg.norm(difference / worst)) / float(np.linalg.norm(want / scale))
    return worst / scale * max(norms, 1.0)


def describe_error(error: float, metric: str = ERROR) -> str:
    if error == float("inf"):
        return "NaN or inf"
    return f"{number(100 * error)}%" if metric in (ERROR, "top1") else number(error)


def worst_error(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray], names: Iterable[str]) -> float:
    return max((relative_error(got[name], want[name]) for name in names if name), default=0.0)


@dataclass(frozen=True)
class Limits:
    """The magnitudes between which a rounding keeps a value finite and not zero."""

    rounding: Rounding

    @property
    def high(self) -> float:
        format = self.rounding.format
        return format.largest + 2.0 ** (format.max_exponent - format.mantissa_bits - 1)

    @property
    def low(self) -> float:
        format = self.rounding.format
        return format.smallest / 2 if self.rounding.subnormals == "keep" else format.smallest_normal

    def overflows(self, array: np.ndarray) -> np.ndarray:
        return (np.abs(array) >= self.high) & np.isfinite(array)

    def underflows(self, array: np.ndarray) -> np.ndarray:
        return (np.abs(array) < self.low) & (array != 0)

    def without_lost(self, array: np.ndarray) -> np.ndarray:
        """What is out of range becomes infinite or zero. The same object if nothing is."""
        if not (is_float(array) and self.rounding.format.is_narrow):
            return array
        values = plain(array)
        over, under = self.overflows(values), self.underflows(values)
        return (
            np.where(over, values * np.inf, np.where(under, 0, values))
            if over.any() or under.any()
            else array
        )


@dataclass(frozen=True)
class Span:
    """The finite magnitudes, other than zero, that a tensor holds."""

    smallest: float
    largest: float

    @classmethod
    def of(cls, array: np.ndarray) -> "Span | None":
        if not is_float(array):
            return None
        sizes = np.abs(plain(array))
        sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        return cls(float(sizes.min()), float(sizes.max())) if sizes.size else None

    @classmethod
    def around(cls, spans: Iterable["Span | None"]) -> "Span | None":
        known = [span for span in spans if span]
        return (
            cls(min(each.smallest for each in known), max(each.largest for each in known)) if known else None
        )
