"""The precisions that a device claims for one node, and the errors that they allow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    MINUS_INFINITY,
    NAN,
    PLUS_INFINITY,
    ZERO,
    Array,
    Interval,
    also,
    between,
    exactly,
)
from fakelowp.profiles import Arithmetic, Format, Rounding
from fakelowp.profiles.formats import FP32, FP64, Scaling
from fakelowp.records import UNKNOWN, Operator, Registry, Trait
from fakelowp.reference import round_scaled, round_to

# Covers the float64 arithmetic in which the bound itself is computed.
_OWN_UNIT = 2.0**-51
# A vectorised math library's error, in fp32 roundings.
_LIBRARY_ROUNDINGS = 32

# A rule gives what its operator can, before that is stored. It takes a Claim, the inputs, and the attributes.
# Indices, tables and booleans are arrays. The rule of a move or a comparison may give None.
rule = Registry[Callable[..., Any]]("bound")


@dataclass(frozen=True)
class Precision:
    """Calling it on an interval allows for roundings that may or may not happen."""

    rounding: Rounding
    bounded: bool = True

    @property
    def unbounded(self) -> "Precision":
        """As many digits, with no overflow: for a rounding that the textbook formula does not make."""
        return replace(self, bounded=False)

    @property
    def largest(self) -> float:
        return self.rounding.format.largest

    @property
    def nearest(self) -> bool:
        return self.rounding.mode.startswith("nearest")

    @cached_property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -(self.rounding.format.mantissa_bits + self.nearest) + _OWN_UNIT

    @cached_property
    def tiny(self) -> float:
        """The largest absolute error of one underflow."""
        format = self.rounding.format
        if self.rounding.subnormals != "keep":
            return format.smallest_normal
        return format.smallest / 2 if self.nearest and format != FP64 else format.smallest

    @property
    def saturates(self) -> bool:
        return self.rounding.overflow == "saturate" or self.rounding.format.specials == "finite"

    def __call__(self, x: Interval, times: ArrayLike = 1) -> Interval:
        """Allows for rounding any value of about this size, so the exact formula does not matter."""
        growth, tiny = np.power(1 + self.unit, times), np.multiply(self.tiny, times)

        def lowered(end: Array) -> Array:
            shrunk = np.maximum(np.where(np.isinf(end), end, end * (2 - growth) - tiny), 0)
            return np.where(end > 0, shrunk, np.where(end < 0, end * growth - tiny, end))

        return self._with_specials(between(lowered(x.lower), -lowered(-x.upper), x.flags, x.scale))

    def storing(self, x: Interval) -> Interval:
        """Allows for rounding these very values. Rounding is monotonic, so their ends tell all."""
        format = self.rounding.format
        modes = (self.rounding.mode,) * 2 if self.nearest else ("down", "up")
        ends = []
        for end, mode in zip((x.lower, x.upper), modes, strict=True):
            stored = round_to(
                end, Rounding(format, mode, "keep", "inf" if format.specials == "ieee" else "saturate")
            )
            ends.append(np.where(np.abs(end) > self.largest, end, stored))
        near = x.unless_empty(
            between(np.minimum(x.lower, ends[0]), np.maximum(x.upper, ends[1]), x.flags, x.scale)
        )
        if self.rounding.subnormals != "keep":
            near = also(near, ~x.empty & (x.least < format.smallest_normal), ZERO)
        # Values between the largest and the threshold of overflow come down to the largest.
        barely = (x.least > self.largest) & (x.least <= self.largest * (1 + self.unit))
        return self._with_specials(also(near, barely, exactly(np.copysign(self.largest, x.lower))))

    def _with_specials(self, x: Interval) -> Interval:
        if not self.bounded:
            return x
        if (beyond := x.most > self.largest).any():
            x = x.flagged(self.overflows(x.upper, -x.lower))
            if self.saturates or not self.nearest:
                x = also(
                    x, beyond, x.keeping_flags(lambda finite: finite.limited(-self.largest, self.largest))
                )
        if self.saturates:
            x = also(x, x.flags & PLUS_INFINITY != 0, exactly(self.largest))
            x = also(x, x.flags & MINUS_INFINITY != 0, exactly(-self.largest))
        if self.rounding.subnormals == "flush_unsigned_and_nan":
            x = also(x, x.nan, ANYTHING)
        return x

    def overflows(self, upward: Array, downward: Array) -> Array:
        """The flags for values that reach this far in each direction."""
        format = self.rounding.format
        half_step = 2.0 ** (format.max_exponent - format.mantissa_bits - 1) * self.nearest
        limit = max(self.largest + half_step, np.nextafter(self.largest, np.inf))
        flags = PLUS_INFINITY * (upward >= limit) | MINUS_INFINITY * (downward >= limit)
        return flags if format.specials == "ieee" else flags | NAN * (flags != 0)


class CoreError(NamedTuple):
    """The most that a matrix unit loses, beside the rounding of its accumulator."""

    of_products: float = 0  # once, relative to the sum of the products' sizes
    of_total: float = 0  # in each pass over a term, relative to the partial sum
    passes: int = 1
    tiny: float = 0  # in each pass, in absolute terms


@np.errstate(all="ignore")
def _dequantised(x: Interval, scaling: Scaling, element: Rounding, scale_rounding: str) -> Interval:
    """Known values have known codes. Of others, only that they move by a step of the coarsest group."""
    if not x.flags.any() and np.array_equal(x.lower, x.upper) and element.mode != "stochastic":
        return exactly(round_scaled(x.lower, scaling, element, scale_rounding))
    peak = x.most.max(initial=0)
    if x.flags.any() or not peak < FP32.largest / 2:
        return ANYTHING.map(lambda field: np.full(x.shape, field))
    step = 2.0 ** (2 - scaling.bits if scaling.bits else -scaling.element.mantissa_bits)
    return x.widened(peak * step * (1 if element.mode.startswith("nearest") else 2) + 2.0**-120)


@dataclass(frozen=True)
class Claim:
    arithmetic: Arithmetic
    step: Precision  # of the elementwise intermediates of an operator
    inner: Precision  # of library functions, and of statistics and their terms
    accumulator: Precision
    product: Precision | None
    one_pass_variance: bool = False
    recipe: str = ""  # the profile's formula for the operator, whose overflows are claimed with it
    follows: bool = False  # an operand comes from another node
    merges: bool = False  # and a compiler may have merged the arithmetic of the two

    @property
    def wide(self) -> Precision:
        return Precision(self.arithmetic.for_wide_steps)

    @property
    def result(self) -> Precision:
        return Precision(self.arithmetic.for_results)

    @cached_property
    def input(self) -> Precision:
        """Saturating, if any input does."""
        rounding = self.arithmetic.for_input()
        if "saturate" in (self.arithmetic.constant_overflow, self.arithmetic.broadcast_overflow):
            rounding = replace(rounding, overflow="saturate")
        return Precision(rounding)

    @cached_property
    def core(self) -> "CoreError":
        """What alignment costs. It is nothing on a unit that only rounds."""
        a = self.arithmetic
        if not a.alignment_bits:
            return CoreError()
        step, floor = 2.0**-a.alignment_bits, 2.0 ** (a.min_exponent + 1 - a.alignment_bits)
        if (a.join, a.alignment, a.core_products) == ("fused", "toward_zero", "exact"):
            return CoreError(0, 2 * step + 2.0 ** -(a.join_bits or 99), 1, floor)
        phases, lost = 1, 0.0
        if a.core_products == "phased":
            left, right = (each.mantissa_bits for each in a.factor_formats)
            phases, low_left = a.fidelity, 2.0**-6 * (left > 6)
            lost = (2.0**-4 + low_left, low_left, 2.0**-4 * low_left, 0)[phases - 1]
            lost += 2.0**-9 * (right > 9) + 2.0**-10 * (left > 10)
        is_coarse = a.join == "fused" or (a.join.startswith("rounded") and a.for_sums.format.is_narrow)
        joining = 3 * max(2.0 ** -(a.join_bits or a.alignment_bits), step * is_coarse)
        # The largest product of a group sets the step for all of them; later phases have finer steps.
        terms = a.block / (1 + (a.groups != "one"))
        cut = (0.55 * terms if a.alignment == "nearest_away" else terms + 2) * step
        return CoreError(
            lost + cut, joining, phases, 4 * floor + 2.0**a.min_exponent * 4 * (lost + cut > 2**-12)
        )

    def factor(self, x: Interval, side: int) -> Interval:
        """What the unit multiplies in place of a product's left or right operand, whose terms are last."""
        a = self.arithmetic
        format = (a.activations, a.weights)[side]
        if isinstance(format, Scaling):
            x = _dequantised(x, format, a.for_operand(side), a.scale_rounding)
            if a.native:  # the scales multiply the sum instead, which rounds elsewhere
                return self.wide(x, 3)
        elif format:
            x = Precision(a.for_operand(side)).storing(x)
        is_read_anew = format or (a.has_core and a.input_subnormals)
        return Precision(a.for_factor(side)).storing(x) if is_read_anew else x

    def scalar(self, value: ArrayLike) -> Interval:
        return self.step(exactly(value))

    def single(self, y: Interval) -> Interval:
        """An operator that is one IEEE operation, which a device may do in fp32."""
        if self.merges:
            return self.step(y)
        # The float64 result is itself rounded, which is harmless only to a narrower rounding to nearest.
        return (
            self.wide.storing(y) if self.result.nearest and self.arithmetic.format != FP64 else self.wide(y)
        )

    def library(self, y: Interval, absolute: bool = False) -> Interval:
        """A library function's result. Those of size 1 are often accurate only in absolute terms."""
        y = self.inner(self.wide(y, _LIBRARY_ROUNDINGS))
        floor = self.arithmetic.for_wide_steps.format.smallest_normal
        if absolute:
            return y.widened(_LIBRARY_ROUNDINGS * self.wide.unit + 2 * self.inner.unit)
        return also(y, ~y.empty & (y.least < floor), ZERO)


@lru_cache(maxsize=256)
def default_claim(format: Format, operator: Operator = UNKNOWN) -> Claim:
    """The graph's own type, with fp32 for sums, statistics and library functions."""
    arithmetic = Arithmetic(format=format, accumulator=FP64 if format == FP64 else FP32)
    wide = Precision(arithmetic.for_wide_steps)
    return Claim(
        arithmetic,
        Precision(arithmetic.for_results),
        wide,
        wide,
        None,
        Trait.ONE_PASS_VARIANCE in operator.traits,
    )


def profile_claim(arithmetic: Arithmetic, operator: Operator = UNKNOWN) -> Claim:
    """A named recipe rounds to `format` inside the operator, whatever `steps` and `accumulator` say."""
    knob, recipe = operator.recipe, getattr(arithmetic, operator.recipe, "stepwise")
    narrow, step = Precision(arithmetic.for_results), Precision(arithmetic.for_steps)
    sums = arithmetic.for_block_totals if arithmetic.for_sums.subnormals == "keep" else arithmetic.for_sums
    products = arithmetic.for_products
    claim = Claim(arithmetic, step, step, Precision(sums), Precision(products) if products else None)
    claim = replace(claim, recipe=recipe)
    if Trait.ONE_PASS_VARIANCE in operator.traits and not step.rounding.format.is_narrow:
        claim = replace(claim, one_pass_variance=True)
    if knob in ("layer_norm", "sparse_lengths") and recipe not in ("stepwise", "stashed"):
        return Claim(arithmetic, narrow, narrow, narrow, narrow, one_pass_variance=True, recipe=recipe)
    rounds_before_bias = "bias" in operator.knobs and arithmetic.bias == "after_rounding"
    if recipe not in ("stepwise", "textbook") or Trait.ROUNDS_INSIDE in operator.traits or rounds_before_bias:
        return replace(claim, step=narrow)
    return claim
