"""Rules for arithmetic and library functions on single elements."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    MINUS_INFINITY,
    NAN,
    ONE,
    PLUS_INFINITY,
    ZERO,
    Array,
    Interval,
    also,
    between,
    hull,
    jumping,
    maximum,
    minimum,
    rearranged,
    rising,
    spanning,
)
from fakelowp.comparison.bound.sums import Terms, divided, plain, summed, terms_of
from fakelowp.reference.unit import erf


@rule("Add")
def add(claim: Claim, a: Interval, b: Interval) -> Interval:
    y = claim.single(a + b)
    if not claim.merges:
        return y
    # Merged with the node before, the addend joins a bias or a sum that is rounded on its own.
    return y.widened(claim.step.unit * np.where(np.isfinite(y.most), a.most + b.most, 0))


def _at_pole(claim: Claim, y: Interval, where: Array) -> Interval:
    """A zero that was computed or flushed may have either sign, and so may its reciprocal."""
    rounding = claim.input.rounding
    unsure = claim.follows or rounding.subnormals != "keep" or rounding.format.specials == "fnuz"
    return y.flagged((PLUS_INFINITY | MINUS_INFINITY) * (where & unsure))


@rule("Div")
def div(claim: Claim, a: Interval, b: Interval) -> Interval:
    by_reciprocal = claim.wide(a * claim.step.storing(claim.wide(ONE / b)))
    y = rearranged(claim.inner(a / b, 2), by_reciprocal, claim.result.largest)
    return _at_pole(claim, y, b.has_zero)


rule("Sub")(lambda claim, a, b: add(claim, a, -b))
rule("Mul")(lambda claim, a, b: claim.single(a * b))
rule("Reciprocal")(lambda claim, x: div(claim, ONE, x))
rule("Neg")(lambda claim, x: -x)
rule("Abs")(lambda claim, x: abs(x))
rule("Sign")(lambda claim, x: jumping(also(rising(np.sign, x), x.nan, ZERO), x.narrow))
rule("Floor")(lambda claim, x: jumping(rising(np.floor, x), x.narrow))
rule("Ceil")(lambda claim, x: jumping(rising(np.ceil, x), x.narrow))
rule("Round")(lambda claim, x: jumping(rising(np.rint, x), x.narrow))
rule("Max")(lambda claim, *inputs: reduce(maximum, inputs))
rule("Min")(lambda claim, *inputs: reduce(minimum, inputs))


def root(x: Interval) -> Interval:
    return rising(np.sqrt, x, start=0)


@rule("Sqrt")
def square_root(claim: Claim, x: Interval) -> Interval:
    is_power = claim.arithmetic.functions == "glow"  # which takes -inf to +inf
    return claim.wide(root(x), 2).flagged(PLUS_INFINITY * (is_power & (x.closed().lower == -np.inf)))


@rule("Exp")
def exp(claim: Claim, x: Interval) -> Interval:
    """The argument is rounded too, since libraries multiply it by log2(e)."""
    return claim.library(rising(np.exp, claim.wide(x)))


@rule("Log")
def log(claim: Claim, x: Interval) -> Interval:
    return claim.library(rising(np.log, x, start=0))


@rule("Tanh")
def tanh(claim: Claim, x: Interval) -> Interval:
    return claim.library(rising(np.tanh, x), absolute=True)


@rule("Erf")
def error_function(claim: Claim, x: Interval) -> Interval:
    return claim.library(rising(erf, x), absolute=True)


def _wave(function: Callable[[Array], Array], claim: Claim, x: Interval) -> Interval:
    """Its slope is at most 1."""
    x = x.closed()
    middle, radius = function(x.lower / 2 + x.upper / 2), x.upper / 2 - x.lower / 2
    near = between(middle - radius, middle + radius, x.flags | NAN * np.isinf(x.most))
    y = also(near, np.isinf(x.most) & (x.lower < x.upper), between(-1, 1)).limited(-1, 1)
    return claim.library(y).widened(2 * claim.wide.unit)


def _up_to_one(function: Callable[[Array], Array], x: Interval) -> Interval:
    """A rising function that is NaN outside [-1, 1]."""
    return rising(function, -rising(np.positive, -x, start=-1), start=-1)


@rule("Tan")
def tangent(claim: Claim, x: Interval) -> Interval:
    x = x.closed()
    low, high = np.tan(x.lower), np.tan(x.upper)
    has_pole = (x.lower < x.upper) & ~((x.upper - x.lower < 3) & (low <= high))
    y = also(between(low, high, x.flags | NAN * np.isinf(x.most)), has_pole, between(-np.inf, np.inf))
    return claim.library(y).widened(2 * claim.wide.unit)


rule("Expm1")(lambda claim, x: claim.library(rising(np.expm1, claim.wide(x))))
rule("Log1p")(lambda claim, x: claim.library(rising(np.log1p, x, start=-1)))
rule("Cosh")(lambda claim, x: claim.library(rising(np.cosh, abs(claim.wide(x)))))
rule("Sinh")(lambda claim, x: claim.library(rising(np.sinh, claim.wide(x)), absolute=True))
rule("Asinh")(lambda claim, x: claim.library(rising(np.asinh, x), absolute=True))
rule("Acosh")(lambda claim, x: claim.library(rising(np.acosh, x, start=1), absolute=True))
rule("Atanh")(lambda claim, x: claim.library(_up_to_one(np.atanh, x), absolute=True))
rule("Acos")(lambda claim, x: claim.library(-_up_to_one(lambda each: -np.acos(each), x), absolute=True))
rule("Asin")(lambda claim, x: claim.library(_up_to_one(np.asin, x), absolute=True))
rule("Atan")(lambda claim, x: claim.library(rising(np.arctan, x)))
rule("Sin")(partial(_wave, np.sin))
rule("Cos")(partial(_wave, np.cos))


@rule("Pow")
def power(claim: Claim, x: Interval, y: Interval) -> Interval:
    """Either repeated multiplication, or exp(y · log x)."""
    x, y = x.closed(), y.closed()
    whole = (y.lower == y.upper) & (y.lower == np.rint(y.lower))
    zeros = [np.where(x.has_zero & (x.lower < x.upper), zero, x.lower) for zero in (0.0, -0.0)]
    bases = [np.where(x.empty, np.nan, base) for base in (x.lower, x.upper, *zeros)]
    bases += [np.where(~whole & np.isinf(x.lower) & ~x.empty, np.inf, np.nan)]
    exponents = [np.where(y.empty, np.nan, exponent) for exponent in (y.lower, y.upper)]
    z = spanning([np.power(base, exponent) for base in bases for exponent in exponents])
    z = also(z, (x.lower < 0) & (y.lower < y.upper), ANYTHING)
    z = also(z, x.nan & y.has_zero | y.nan & (x.lower <= 1) & (x.upper >= 1), ONE)
    z = z.flagged(x.flags | y.flags | NAN * ((x.lower < 0) & ~whole))
    z = _at_pole(claim, z, x.has_zero & (y.lower < 0))
    logarithm = np.fmax(*(np.nan_to_num(np.abs(np.log(each)), posinf=0) for each in (z.least, z.most)))
    return claim.library(claim.inner(z, 2 * logarithm + np.where(whole, np.minimum(y.most, 4), 0)))


@rule("Sum")
def sum_(claim: Claim, *inputs: Interval) -> Interval:
    """Its partial sums are elementwise intermediates, and not an accumulator's."""
    stepwise = replace(plain(claim), accumulator=claim.step)
    return summed(stepwise, reduce(Terms.__add__, (terms_of(stepwise, x) for x in inputs)))


@rule("Mean")
def mean(claim: Claim, *inputs: Interval) -> Interval:
    return divided(replace(claim, inner=claim.step), sum_(claim, *inputs), len(inputs))


@rule("Clip")
def clip(claim: Claim, x: Interval, low: Interval | None = None, high: Interval | None = None) -> Interval:
    # ONNX makes an absent limit the type's largest value, and many devices apply none.
    unlimited = between(claim.result.largest, np.inf)
    low, high = low.reshape(()) if low else -unlimited, high.reshape(()) if high else unlimited
    y = minimum(maximum(x, low), high)
    return also(y, x.nan, hull(low, high))
