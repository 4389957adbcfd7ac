"""One tensor against another. Figures are computed when asked for, so that agreement is cheap."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fakelowp.comparison.criteria import Criterion
from fakelowp.comparison.judgement import Judgement, largest_margins
from fakelowp.comparison.ulps import holds, nearest, spacing, steps_between
from fakelowp.float_flags import default_flags
from fakelowp.profiles import Format
from fakelowp.profiles.formats import FP64, format_of


@dataclass(frozen=True)
class Source:
    """What is known of the backend that gave a tensor."""

    # Whether a wider dtype than the other side's is by design, as with `exact`.
    may_be_wider: bool = False
    # The format that its values should have, whatever their dtype.
    format: Format | None = None


def as_float64(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.float64, copy=False).reshape(-1)


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are identical, where any NaN equals any NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.tobytes() == second.tobytes():
        return True
    return bool(format_of(first.dtype) and identical(as_float64(first), as_float64(second)).all())


def identical(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first.view(np.uint64) == second.view(np.uint64)) | (np.isnan(first) & np.isnan(second))


@dataclass(frozen=True, eq=False)
class TensorComparison:
    """Every array of figures is flat, with one entry for each element."""

    actual: np.ndarray
    expected: np.ndarray
    criterion: Criterion
    sources: tuple[Source, Source] = (Source(), Source())
    interval: Judgement | None = None  # for `bound` and `noise`

    @cached_property
    @default_flags
    def ok(self) -> bool:
        if not self.interval and same_bits(self.actual, self.expected):
            return True
        return not self.problem and not self.failed.any()

    @property
    def comparable(self) -> bool:
        return self.actual.shape == self.expected.shape

    @cached_property
    def problem(self) -> str:
        """A difference in shape or dtype."""
        if not self.comparable:
            return f"the shape is {list(self.actual.shape)}, expected {list(self.expected.shape)}"
        if self.actual.dtype != self.expected.dtype and self._wide_side is None:
            return f"the dtype is {self.actual.dtype}, expected {self.expected.dtype}"
        return ""

    @cached_property
    def _wide_side(self) -> int | None:
        """0 or 1 if that side is rightly of a wider float type than the other."""
        formats = format_of(self.actual.dtype), format_of(self.expected.dtype)
        for side, source in enumerate(self.sources):
            own, other = formats[side], formats[1 - side]
            if source.may_be_wider and own and other and own != other and own.holds(other):
                return side
        return None

    @cached_property
    @default_flags
    def values(self) -> tuple[np.ndarray, np.ndarray]:
        return as_float64(self.actual), as_float64(self.expected)

    @cached_property
    def format(self) -> Format | None:
        """The format whose steps are counted; None for integers, which count in units."""
        stored = [format_of(self.actual.dtype), format_of(self.expected.dtype)]
        if not any(stored):
            return None
        for side in (1, 0):
            if self._wide_side == side and self._narrow_claim(1 - side) is None:
                return stored[1 - side]
            if self._wide_side != side and (claimed := self._narrow_claim(side)):
                return claimed
        return stored[1] or stored[0] or FP64

    def _narrow_claim(self, side: int) -> Format | None:
        """A profile's format counts only if the values really have it; some operators give fp32."""
        claimed = self.sources[side].format
        with np.errstate(all="ignore"):
            return claimed if claimed and claimed.is_narrow and holds(claimed, self.values[side]) else None

    @cached_property
    def rounded(self) -> tuple[np.ndarray, np.ndarray]:
        """`values`, with a wider side correctly rounded to the other's format."""
        pair = list(self.values)
        if self._wide_side is not None and self.format:
            with np.errstate(all="ignore"):
                pair[self._wide_side] = nearest(pair[self._wide_side], self.format)
        return pair[0], pair[1]

    @cached_property
    @default_flags
    def failed(self) -> np.ndarray:
        criterion = self.criterion
        if self.interval:
            return ~self.interval.ok.reshape(-1)
        if criterion.kind == "allclose":
            with np.errstate(all="ignore"):
                allowed = criterion.atol + criterion.rtol * np.abs(self.values[1])
            return np.isinf(self.absolute) | (self.absolute > allowed)
        if criterion.kind == "exact" and self.format:
            return ~identical(*self.rounded)
        return self.ulps > criterion.ulps

    @cached_property
    def worst(self) -> np.ndarray:
        """The row-major places of the elements that fail, the farthest first."""
        failed = np.flatnonzero(self.failed)
        return failed[np.argsort(-self.ulps[failed], kind="stable")]

    @property
    def undecided(self) -> int:
        return int(np.count_nonzero(self.interval.undecided)) if self.interval else 0

    @property
    def is_vacuous(self) -> bool:
        """Whether it has no number to judge, being empty or all NaN."""
        with np.errstate(invalid="ignore"):
            return bool((self.actual != self.actual).all())

    @cached_property
    @default_flags
    def margins(self) -> tuple[float, float]:
        """The largest error that would have passed: absolute, and relative to its element's size."""
        criterion = self.criterion
        if self.interval:
            return self.interval.margins
        if not (criterion.ulps or criterion.rtol or criterion.atol):
            return 0.0, 0.0
        sizes = np.abs(self.values[1][np.isfinite(self.values[1])])
        with np.errstate(over="ignore"):
            steps = spacing(sizes, self.format) if self.format else 1.0
            allowed = criterion.ulps * steps + criterion.atol + criterion.rtol * sizes
            return largest_margins(allowed, sizes)

    @cached_property
    @default_flags
    def ulps(self) -> np.ndarray:
        if not self.format:
            return self.absolute
        with np.errstate(all="ignore"):
            return _with_non_finite(steps_between(*self.rounded, self.format), *self.rounded)

    @cached_property
    @default_flags
    def absolute(self) -> np.ndarray:
        actual, expected = self.actual.reshape(-1), self.expected.reshape(-1)
        if actual.dtype == expected.dtype and actual.dtype.kind in "iu":  # float64 would blur large ones
            high, low = np.maximum(actual, expected), np.minimum(actual, expected)
            return (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
        with np.errstate(all="ignore"):
            distance = _with_non_finite(np.abs(self.values[0] - self.values[1]), *self.values)
        # An overflow that the wider side confirms is the right answer.
        return np.where(np.isinf(distance) & identical(*self.rounded), 0.0, distance)

    @cached_property
    @default_flags
    def relative(self) -> np.ndarray:
        """Relative to the expected value, or to the actual one where zero was expected."""
        actual, expected = self.values
        scale = np.abs(np.where(expected == 0, actual, expected))
        divisible = np.isfinite(self.absolute) & (self.absolute > 0)
        with np.errstate(over="ignore"):
            return np.divide(self.absolute, scale, out=self.absolute.copy(), where=divisible)


def _with_non_finite(distance: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A NaN or an infinity is no distance from its like, and infinitely far from anything else."""
    finite = np.isfinite(first) & np.isfinite(second)
    return (
        distance
        if finite.all()
        else np.where(finite, distance, np.where(identical(first, second), 0, np.inf))
    )
