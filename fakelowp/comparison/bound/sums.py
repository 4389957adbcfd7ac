"""What a sum of products can come to, in any order."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from fakelowp.comparison.bound.claims import Claim, Precision
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    MINUS_INFINITY,
    NAN,
    NOTHING,
    ONE,
    PLUS_INFINITY,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
)
from fakelowp.float_flags import blas_matmul
from fakelowp.profiles.formats import Scaling

# Sums the products of two arrays' elements in some pattern, as numpy.matmul does.
Contraction = Callable[[Array, Array], Array]

TILE = 2**16  # elements, of which the bound holds some fifty float64 copies at once


@dataclass(frozen=True)
class Terms:
    """Totals over the terms of each sum. Infinities and NaN are counted, and left out of the rest."""

    middle: Array
    radius: Array
    magnitude: Array
    upward: Array  # of the terms that may be positive
    downward: Array
    squares: Array
    count: Array  # of terms that may not be zero
    unbounded: Array | int = 0
    maybe_nan: Array | int = 0
    maybe_plus: Array | int = 0
    maybe_minus: Array | int = 0
    surely_nan: Array | int = 0
    surely_plus: Array | int = 0
    surely_minus: Array | int = 0

    def __add__(self, other: "Terms") -> "Terms":
        return Terms(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


def terms_of(
    claim: Claim, a: Interval, b: Interval = ONE, contract: Contraction = np.multiply, sparse: bool = False
) -> Terms:
    """`sparse` lets a device skip a term that has a zero factor, as it may for padding."""
    arithmetic, is_product, given = claim.arithmetic, b is not ONE, (a, b)
    if is_product and (arithmetic.has_core or arithmetic.unquantised):
        last = -min(len(b.shape), 2)
        a, b = claim.factor(a, 0), claim.factor(b.swapaxes(-1, last), 1).swapaxes(-1, last)
    a, b = a.closed(), b.closed()
    x, y = _Factors.of(claim, a, 0), _Factors.of(claim, b, 1)
    # Where a product's sign alone costs a step, zeros count too.
    present = np.ones_like if arithmetic.alignment == "complement" else np.sign
    terms = Terms(
        middle=contract(x.middle, y.middle),
        radius=contract(x.radius, np.abs(y.middle) + y.radius) + contract(np.abs(x.middle), y.radius),
        magnitude=contract(x.size, y.size),
        upward=contract(x.positive, y.positive) + contract(x.negative, y.negative),
        downward=contract(x.positive, y.negative) + contract(x.negative, y.positive),
        squares=contract(x.square, y.square),
        count=contract(present(x.size), present(y.size)),
    )
    if not all(np.isfinite(each.most).all() and not each.flags.any() for each in (a, b)):
        terms = replace(terms, **_special_counts(a, b, contract, sparse))
    if is_product and arithmetic.native and any(each.recipe != "mx" for each in arithmetic.scalings):
        return _with_scales_multiplied(claim, terms, *given)
    return terms


def _largest_code(scaling: Scaling) -> float:
    """NVFP4's includes the scale of its block."""
    return 2**scaling.bits if scaling.bits else scaling.element.largest * 448 ** (scaling.recipe == "nvfp4")


def _with_scales_multiplied(claim: Claim, terms: Terms, a: Interval, b: Interval) -> Terms:
    """A library multiplies a sum of codes by both fp32 scales, which may overflow or underflow together."""
    codes = math.prod(map(_largest_code, claim.arithmetic.scalings))
    peaks = [np.nan_to_num(x.most, posinf=0).max(initial=0) for x in (a, b)]
    if max(*peaks, math.prod(peaks) / codes) > claim.wide.largest / 8:
        terms = replace(terms, unbounded=1, maybe_nan=1, maybe_plus=1, maybe_minus=1)
        return replace(terms, surely_nan=0, surely_plus=0, surely_minus=0)
    return replace(terms, radius=terms.radius + terms.count * codes * 2 * claim.wide.tiny)


class _Factors(NamedTuple):
    """One operand, with zeros in place of ranges that are not finite."""

    middle: Array
    radius: Array
    size: Array
    positive: Array
    negative: Array
    square: Array

    @classmethod
    def of(cls, claim: Claim, x: Interval, side: int) -> "_Factors":
        finite = np.isfinite(x.lower) & np.isfinite(x.upper)
        lower, upper = np.where(finite, x.lower, 0), np.where(finite, x.upper, 0)
        radius, size = upper / 2 - lower / 2, np.maximum(-lower, upper)
        if claim.arithmetic.alignment_bits:  # a tensor core aligns a subnormal as if it were normal
            format = claim.arithmetic.factor_formats[side]
            normal = format.smallest_normal
            if claim.arithmetic.native and claim.arithmetic.operand_formats[side] != format:
                normal *= 4 * size.max(initial=0) / format.largest  # of a code, under the largest scale
                normal = np.minimum(normal, size * 2**format.mantissa_bits)
            size = np.where(size > 0, np.maximum(size, normal), 0)
        least = np.maximum(np.maximum(lower, -upper), 0)
        return cls(lower + radius, radius, size, np.maximum(upper, 0), np.maximum(-lower, 0), least * least)


def _special_counts(a: Interval, b: Interval, contract: Contraction, sparse: bool) -> dict[str, Array]:
    def count(special: Callable[[Interval], Array], other: Callable[[Interval], Array]) -> Array:
        """The terms with one factor that is `special` and another that is `other`."""
        return contract(special(a) * 1.0, other(b) * 1.0) + contract(other(a) * 1.0, special(b) * 1.0)

    def present(x: Interval) -> Array:
        return ~x.has_zero | (not sparse)

    def signed(infinite: Callable[[Interval], Array], positive: Callable[[Interval], Array]) -> list[Array]:
        sides = [(infinite, positive), (lambda x: infinite(-x), lambda x: positive(-x))]
        return [count(sides[0][0], sides[i][1]) + count(sides[1][0], sides[1 - i][1]) for i in (0, 1)]

    maybe_plus, maybe_minus = signed(lambda x: x.upper == np.inf, lambda x: x.upper > 0)
    surely_plus, surely_minus = signed(lambda x: (x.lower == np.inf) & ~x.empty, lambda x: x.lower > 0)
    return {
        "unbounded": count(lambda x: np.isinf(x.most) & (x.lower < x.upper), lambda x: x.most > 0),
        "maybe_nan": count(lambda x: x.nan, lambda x: np.ones(x.shape, bool))
        + count(lambda x: np.isinf(x.most), lambda x: x.has_zero),
        "maybe_plus": maybe_plus,
        "maybe_minus": maybe_minus,
        "surely_nan": count(lambda x: x.empty, present)
        + count(lambda x: np.isinf(x.least), lambda x: (x.most == 0) & present(x)),
        "surely_plus": surely_plus,
        "surely_minus": surely_minus,
    }


def _with_products_rounded(product: Precision, terms: Terms) -> Terms:
    def error(total: Array) -> Array:
        return product.unit * total + np.where(total > 0, terms.count * product.tiny, 0)

    grown = {
        name: (total := getattr(terms, name)) + error(total) for name in ("magnitude", "upward", "downward")
    }
    return replace(terms, radius=terms.radius + error(terms.magnitude), **grown)


def _error_and_reach(claim: Claim, terms: Terms) -> tuple[Array, list[Array]]:
    """The error of the additions, and how far up and down a partial sum can go. See docs/criteria.md."""
    arithmetic, n = claim.arithmetic, terms.count
    unit, tiny = claim.accumulator.unit, claim.accumulator.tiny
    if arithmetic.alignment_bits:
        unit = max(unit, 2.0**-arithmetic.kept_bits) + claim.core.of_total
        tiny, n = tiny * 2 ** (23 - arithmetic.kept_bits) + claim.core.tiny, n * claim.core.passes
    growth = np.expm1((n + 1) * np.log1p(unit))
    error = growth * (
        terms.magnitude if arithmetic.alignment_bits else np.maximum(terms.upward, terms.downward)
    )
    if claim.accumulator.nearest and not arithmetic.alignment_bits:
        error = np.minimum(error, n * unit * (1 + unit) * terms.magnitude)
    error = (
        error + claim.core.of_products * (1 + growth) * terms.magnitude if claim.core.of_products else error
    )
    underflow = 2 * n * tiny * (1 + np.minimum(growth, n))
    # The last partial sum overflows or not before it is rounded.
    earlier = np.expm1(np.maximum(n - 1, 0) * np.log1p(unit))
    return error + underflow, [
        each + np.fmin(each * earlier, error) for each in (terms.upward, terms.downward)
    ]


def _floor(opposing: Array) -> Array:
    """Rounding never gives a sum the sign that none of its terms has."""
    return np.where(opposing > 0, -np.inf, 0)


def summed(claim: Claim, terms: Terms) -> Interval:
    """Every result of adding the terms in the accumulator."""
    accumulator, product = claim.accumulator, claim.product
    flags = product.overflows(terms.upward, terms.downward) if product else np.uint8(0)
    terms = _with_products_rounded(product, terms) if product else terms
    error, reach = _error_and_reach(claim, terms)
    flags = flags | accumulator.overflows(*reach)
    flags = flags | PLUS_INFINITY * (terms.maybe_plus > 0) | MINUS_INFINITY * (terms.maybe_minus > 0)
    both = PLUS_INFINITY | MINUS_INFINITY
    flags = flags | NAN * ((flags & both == both) | (terms.maybe_nan > 0))

    plus, minus, nan = (
        np.greater(each, 0) for each in (terms.surely_plus, terms.surely_minus, terms.surely_nan)
    )
    possible = flags & ~(MINUS_INFINITY * (plus | nan) | PLUS_INFINITY * (minus | nan))
    lower, upper = terms.middle - terms.radius - error, terms.middle + terms.radius + error
    sums = between(
        np.maximum(lower, _floor(terms.downward)),
        np.minimum(upper, -_floor(terms.upward)),
        0,
        np.sqrt(terms.squares),
    )
    sums = also(sums, np.greater(terms.unbounded, 0) | ~np.isfinite(error), between(-np.inf, np.inf))
    sums = choose(plus | minus | nan, NOTHING, sums).flagged(possible)
    if claim.arithmetic.alignment_bits and claim.arithmetic.core_products == "phased":
        sums = also(sums, flags != 0, ANYTHING)  # it reads infinities and NaN as numbers
    for precision in filter(None, (accumulator, product)):
        rounding = precision.rounding
        if rounding.format.specials != "ieee":
            sums = sums.flagged(NAN * (flags != 0))
        if precision.saturates or rounding.subnormals == "flush_unsigned_and_nan":
            sums = also(sums, flags != 0, ANYTHING)
        if precision.saturates or not precision.nearest:  # a partial sum may stop at the largest value
            sums = also(sums, np.maximum(*reach) > precision.largest, ANYTHING)
    return sums


def dot(claim: Claim, a: Interval, b: Interval, sparse: bool = False) -> Interval:
    return summed(claim, terms_of(claim, a, b, blas_matmul, sparse))


def tiled(claim: Claim, part: Callable[[slice], Interval], size: int, most: int, axis: int) -> Interval:
    """Joins parts of at most `most` along an axis. A scaled format's groups may not be cut."""
    if size <= (most := max(most, 1)) or claim.arithmetic.scalings:
        return part(slice(None))
    parts = [part(slice(first, first + most)).fields for first in range(0, size, most)]
    return Interval(*(np.concatenate(each, axis) for each in zip(*parts, strict=True)))


def plain(claim: Claim) -> Claim:
    """The claim for a sum whose terms are not products."""
    return replace(claim, product=None, arithmetic=replace(claim.arithmetic, alignment_bits=0))


def total(claim: Claim, x: Interval) -> Interval:
    """The sum along the last axis."""
    claim, x = plain(claim), x.closed()
    sums = summed(claim, terms_of(claim, x, ONE, lambda a, b: (a * b).sum(axis=-1)))
    # Rounding is monotonic, so terms that are not negative add up to at least the largest of them.
    positive = (x.lower >= 0).all(axis=-1) & ~sums.empty
    floor = claim.accumulator(exactly(x.least.max(axis=-1, initial=0))).lower
    return claim.inner(replace(sums, lower=np.where(positive, np.maximum(sums.lower, floor), sums.lower)))


def divided(claim: Claim, sums: Interval, count: Array | int) -> Interval:
    """A mean, whether the sum or each term is divided, or multiplied by a reciprocal."""
    divisor = claim.inner(exactly(count))
    mean = sums.keeping_flags(lambda x: claim.inner(x / divisor, 2))
    mean = mean.flagged(NAN * ((sums.flags != 0) & (divisor.flags != 0)))
    slack = np.multiply(count, claim.inner.tiny) * (1 + mean.most)
    return mean.widened(np.where(np.isinf(slack), 0, slack))


def average(claim: Claim, x: Interval) -> Interval:
    mean = divided(claim, total(claim, x), x.shape[-1])
    positive = (x.closed().lower >= 0).all(axis=-1)
    return replace(mean, lower=np.where(positive, np.maximum(mean.lower, 0), mean.lower))
