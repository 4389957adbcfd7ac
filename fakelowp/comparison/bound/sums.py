"""What a sum of products can come to, in any order."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from fakelowp.comparison.bound.claims import Claim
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

# Sums the products of two arrays' elements in some pattern, as numpy.matmul does.
Contraction = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Terms:
    """Totals over the terms of each sum. Infinities and NaN are counted, and left out of the rest."""

    middle: Array
    radius: Array
    magnitude: Array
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
    a, b = a.closed(), b.closed()
    (a_middle, a_radius, a_size), (b_middle, b_radius, b_size) = (_finite_part(claim, x) for x in (a, b))
    middle = contract(a_middle, b_middle)
    radius = np.zeros_like(middle)
    if a_radius.any() or b_radius.any():
        radius = contract(a_radius, np.abs(b_middle) + b_radius) + contract(np.abs(a_middle), b_radius)
    terms = Terms(
        middle,
        radius,
        contract(a_size, b_size),
        contract(
            *(
                np.square(np.maximum(np.abs(m) - r, 0))
                for m, r in ((a_middle, a_radius), (b_middle, b_radius))
            )
        ),
        contract(np.sign(a_size), np.sign(b_size)),
    )
    if all(np.isfinite(x.most).all() and not x.flags.any() for x in (a, b)):
        return terms
    return replace(terms, **_special_counts(a, b, contract, sparse))


def _finite_part(claim: Claim, x: Interval) -> tuple[Array, Array, Array]:
    finite = np.isfinite(x.lower) & np.isfinite(x.upper)
    lower, upper = np.where(finite, x.lower, 0), np.where(finite, x.upper, 0)
    size = np.maximum(-lower, upper)
    if claim.arithmetic.alignment_bits:  # a tensor core aligns a subnormal as if it were normal
        size = np.where(size > 0, np.maximum(size, claim.arithmetic.format.smallest_normal), 0)
    return lower + (upper - lower) / 2, (upper - lower) / 2, size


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


def summed(claim: Claim, terms: Terms) -> Interval:
    """Every result of adding the terms in the accumulator. docs/bound.md derives the error."""
    accumulator, product, arithmetic = claim.accumulator, claim.product, claim.arithmetic
    n, unit, tiny, spread = terms.count, accumulator.unit, accumulator.tiny, terms.radius
    size = terms.magnitude
    if product:
        of_products = product.unit * size + n * product.tiny
        spread, size = spread + of_products, size + of_products
    if arithmetic.alignment_bits:
        truncation = 2.0 ** (1 - arithmetic.alignment_bits)
        unit = max(unit, 2.0**-arithmetic.kept_bits) + truncation
        tiny = tiny * 2 ** (23 - arithmetic.kept_bits) + truncation * 2.0**arithmetic.min_exponent

    # No partial sum exceeds the total of the terms of one sign, apart from the error so far.
    upward, downward = (size + terms.middle + spread) / 2, (size - terms.middle + spread) / 2
    linear = accumulator.nearest and not arithmetic.alignment_bits
    by_size = size * (n * unit * (1 + unit) if linear else np.expm1(n * np.log1p(unit)))
    by_sign = np.where(n * unit < 1, np.maximum(upward, downward) * (n + 1) * unit / (1 - n * unit), np.inf)
    error = np.minimum(by_size, by_sign) + 2 * n * tiny * (1 + n * unit)

    # A partial sum is checked for overflow before it is rounded, when it carries one error less.
    earlier = error * (n - 1) / np.maximum(n, 1)
    reach = [np.where(each > size * 2.0**-45, each + earlier, 0) for each in (upward, downward)]
    flags = accumulator.overflows(*reach) | (product.overflows(upward, downward) if product else 0)
    flags = flags | PLUS_INFINITY * (terms.maybe_plus > 0) | MINUS_INFINITY * (terms.maybe_minus > 0)
    both = PLUS_INFINITY | MINUS_INFINITY
    flags = flags | NAN * ((flags & both == both) | (terms.maybe_nan > 0))

    plus, minus, nan = (
        np.greater(each, 0) for each in (terms.surely_plus, terms.surely_minus, terms.surely_nan)
    )
    possible = flags & ~(MINUS_INFINITY * (plus | nan) | PLUS_INFINITY * (minus | nan))
    sums = between(terms.middle - spread - error, terms.middle + spread + error, 0, np.sqrt(terms.squares))
    sums = also(sums, np.greater(terms.unbounded, 0) | ~np.isfinite(size), between(-np.inf, np.inf))
    sums = choose(plus | minus | nan, NOTHING, sums).flagged(possible)
    for precision in filter(None, (accumulator, product)):
        rounding = precision.rounding
        if rounding.format.specials != "ieee":
            sums = sums.flagged(NAN * (flags != 0))
        if precision.saturates or rounding.subnormals == "flush_unsigned_and_nan":
            beyond = np.maximum(*reach) > precision.largest
            sums = also(sums, beyond | (flags != 0), ANYTHING)
    return sums


def dot(claim: Claim, a: Interval, b: Interval, sparse: bool = False) -> Interval:
    return summed(claim, terms_of(claim, a, b, np.matmul, sparse))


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
    wider = mean.widened(np.where(np.isinf(slack), 0, slack))
    return replace(wider, lower=np.where(sums.lower >= 0, np.maximum(wider.lower, 0), wider.lower))


def average(claim: Claim, x: Interval) -> Interval:
    return divided(claim, total(claim, x), x.shape[-1])
