"""A tensor core's fused block: align, truncate, add exactly, round once."""

from dataclasses import replace

import numpy as np

from fakelowp.profiles import Rounding
from fakelowp.reference.rounding import Array, exponent
from fakelowp.reference.unit import Unit


def tensor_core_sum(unit: Unit, c: Array, a: Array, b: Array) -> Array:
    """c plus the products of a and b along the first axis. Each block's result is the next one's c."""
    size = unit.arithmetic.block
    for first in range(0, len(a), size):
        c = _block(unit, c, a[first : first + size], b[first : first + size])
    return c


def _block(unit: Unit, c: Array, a: Array, b: Array) -> Array:
    arithmetic = unit.arithmetic
    inputs, accumulator = arithmetic.format, arithmetic.for_sums.format
    terms = np.concatenate([np.multiply(a, b, dtype=np.float64), c[None]])
    # A product stays unnormalised: its exponent is the sum of its factors'.
    of_products = exponent(a, inputs.min_exponent) + exponent(b, inputs.min_exponent)
    exponents = np.concatenate([of_products, exponent(c, accumulator.min_exponent)[None]])
    largest = exponents.max(axis=0, where=terms != 0, initial=arithmetic.min_exponent)
    spacing = np.ldexp(1.0, largest - arithmetic.alignment_bits)
    # The limits on `block` and `alignment_bits` keep this sum below 2**53, so it is exact.
    exact = np.trunc(terms / spacing).sum(axis=0, initial=0.0) * spacing
    return _normalised(unit, exact)


def _normalised(unit: Unit, exact: Array) -> Array:
    """Rounds as the accumulator does, except that truncation too overflows to infinity, and zero is +0."""
    rounding = unit.arithmetic.for_sums
    if rounding.format.name == "fp64":
        return exact
    kept = unit.arithmetic.kept_bits
    format = rounding.format
    if kept < format.mantissa_bits:
        format = replace(format, name=f"{format}/{kept}", mantissa_bits=kept)
    value = unit.round(exact, Rounding(format, rounding.mode, rounding.subnormals, "unbounded"))
    return unit.round(value, Rounding(format, overflow=rounding.overflow)) + 0.0
