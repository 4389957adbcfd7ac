"""A matrix unit's block: form products, align, add in groups, join the total, round.

Terms lie along the first axis, and are held in float64, where every step but the named roundings is exact.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from fakelowp.profiles import Rounding
from fakelowp.reference.rounding import Array, exponent
from fakelowp.reference.unit import Unit

_NONE = -600  # the exponent of a zero, which takes no part in an alignment
# For each phase: the first and last fraction bit of the left factor, and of the right. Bit 0 is the lead.
_PHASES = (((0, 6), (0, 4)), ((0, 6), (5, 9)), ((7, 10), (0, 4)), ((7, 10), (5, 9)))
_GROUPS: dict[str, Callable[[Array], list[Array]]] = {
    "one": lambda x: [x],
    "halves": lambda x: np.array_split(x, 2),
    "even_odd": lambda x: [x[0::2], x[1::2]],
}


class Group(NamedTuple):
    exponent: Array
    sum: Array


def tensor_core_sum(
    unit: Unit, c: Array, a: Array, b: Array, scales: tuple[Array, Array] | None = None
) -> Array:
    """c plus the products of a and b. Each block's result is the next one's c.

    `scales` has each factor's scale, for an instruction that applies them itself.
    """
    size = unit.arithmetic.block
    for first in range(0, len(a), size):
        x, y = (each[first : first + size].astype(np.float64) for each in (a, b))
        x, y = (np.concatenate([each, np.zeros((size - len(each), *each.shape[1:]))]) for each in (x, y))
        own = [each[first : first + size].astype(np.float64) for each in scales or ()]
        c = _aligned(unit, c, x, y, own) if unit.arithmetic.alignment_bits else _unaligned(unit, c, x * y)
    return c


def _unaligned(unit: Unit, c: Array, products: Array) -> Array:
    arithmetic, sums = unit.arithmetic, unit.arithmetic.for_sums
    if arithmetic.block_sum == "tree":
        parts = unit.round(products, sums)
        while len(parts) > 1:
            pairs = len(parts) // 2 * 2
            parts = np.concatenate([unit.add(parts[:pairs:2], parts[1::2], sums), parts[pairs:]])
        return unit.add(c, parts[0], sums)
    if arithmetic.join == "fused":
        return unit.round(_exact_sum(np.concatenate([products, c[None]])) + 0.0, sums)
    return unit.add(c, unit.round(_exact_sum(products), sums), sums)


def _exact_sum(terms: Array) -> Array:
    """Rounded to odd in float64, so that a second rounding is harmless."""
    total = terms.sum(axis=0, initial=-0.0)
    fractions, exponents = np.frexp(terms)  # no term has over 24 bits, unless the format is wide
    spread = exponents.max(axis=0, where=terms != 0, initial=-2000) - exponents.min(
        axis=0, where=terms != 0, initial=2000
    )
    is_long = (fractions != fractions.astype(np.float32)).any(axis=0)
    for at in zip(*np.nonzero(np.isfinite(total) & ((spread > 24) | is_long)), strict=True):
        column = terms[:, *at].tolist()
        nearest = math.fsum(column)
        lost = math.fsum([*column, -nearest])
        is_even = np.float64(nearest).view(np.int64) % 2 == 0
        total[at] = math.nextafter(nearest, lost * math.inf) if lost and is_even else nearest
    return total


def _to_multiple(x: Array, power: Array, to_integer: Callable[[Array], Array]) -> Array:
    step = np.ldexp(1.0, power)
    return to_integer(x / step) * step


def _away(x: Array) -> Array:
    """Half is added exactly, or else to no effect, since x is far shorter than float64."""
    return np.trunc(x + np.copysign(0.5, x))


def _finite(x: Array) -> Array:
    """A unit with phased products has no special values: the top exponent is an ordinary one."""
    return np.nan_to_num(x, nan=1.5 * 2.0**128, posinf=2.0**128, neginf=-(2.0**128))


def _fraction_bits(x: Array, first: int, last: int) -> Array:
    lead = np.frexp(x)[1] - 1
    return _to_multiple(x, lead - last, np.trunc) - _to_multiple(x, lead - first + 1, np.trunc)


def _aligned(unit: Unit, c: Array, a: Array, b: Array, scales: list[Array]) -> Array:
    arithmetic = unit.arithmetic
    phased, (left, right) = arithmetic.core_products == "phased", arithmetic.factor_formats
    a, b = (_finite(a), _finite(b)) if phased else (a, b)
    # A product stays unnormalised: its exponent is the sum of its factors'.
    nominal = exponent(a, left.min_exponent) + exponent(b, right.min_exponent)
    products, present = a * b, (a != 0) & (b != 0)
    negatives = (np.signbit(a) != np.signbit(b)).sum(axis=0) if arithmetic.alignment == "complement" else 0
    if arithmetic.groups == "sixteens":
        least = -6 if str(arithmetic.block_scaling) == "nvfp4" else -127
        groups = []
        for first in range(0, len(scales[0]), 16):
            terms, s, t = slice(first, first + 16), scales[0][first], scales[1][first]
            counts = present[terms].any(axis=0) & (s * t != 0)
            power = np.where(counts, exponent(s, least) + exponent(t, least), _NONE)
            groups.append(Group(power, products[terms].sum(axis=0) * s * t))
        return _joined(unit, c, groups, negatives)
    if scales:
        weight = scales[0][0] * scales[1][0]
        products, nominal = products * weight, nominal + exponent(weight, _NONE)
    if arithmetic.core_products == "bounded":
        products = np.where(np.abs(products) >= 2.0**128, products * np.inf, products)
    for of_a, of_b in _PHASES[: arithmetic.fidelity] if phased else [((0, 0), (0, 0))]:
        if phased:
            c, products = _finite(c.astype(np.float64)), _fraction_bits(a, *of_a) * _fraction_bits(b, *of_b)
        exponents = np.where(present, nominal - of_a[0] - of_b[0], _NONE)
        c = _joined(unit, c, _groups(unit, c, products, exponents), negatives)
    return c


def _exponent_of_total(unit: Unit, c: Array) -> Array:
    """That at which c has a fused block aligned."""
    arithmetic = unit.arithmetic
    further = arithmetic.join_bits and arithmetic.join_bits - arithmetic.alignment_bits
    own = exponent(c, arithmetic.for_sums.format.min_exponent) - further * (arithmetic.join == "fused")
    return np.where(c != 0, own, _NONE)


def _groups(unit: Unit, c: Array, products: Array, exponents: Array) -> list[Group]:
    arithmetic, groups = unit.arithmetic, []
    split, shorten = _GROUPS[arithmetic.groups], _away if arithmetic.alignment == "nearest_away" else np.trunc
    for terms, own in zip(split(products), split(exponents), strict=True):
        largest = own.max(axis=0, initial=max(arithmetic.min_exponent, _NONE))
        if (arithmetic.groups, arithmetic.join) == ("one", "fused"):
            largest = np.maximum(largest, _exponent_of_total(unit, c))
        # The limits on `block` and `alignment_bits` keep this sum below 2**53, so it is exact.
        aligned = _to_multiple(terms, largest - arithmetic.alignment_bits, shorten)
        groups.append(Group(largest, aligned.sum(axis=0, initial=0.0)))
    return groups


def _joined(unit: Unit, c: Array, groups: list[Group], negatives: Array | int) -> Array:
    arithmetic, accumulator = unit.arithmetic, unit.arithmetic.for_sums.format
    join, bits, lowest = arithmetic.join, arithmetic.alignment_bits, max(arithmetic.min_exponent, _NONE)
    join_bits, wide = arithmetic.join_bits or bits, c.astype(np.float64)
    largest = np.max([group.exponent for group in groups], axis=0)
    top = np.maximum(np.maximum(largest, _exponent_of_total(unit, c)), lowest)

    if join == "fused":
        terms = (*(group.sum for group in groups), wide)
        exact = reduce(np.add, (_to_multiple(x, top - bits, np.trunc) for x in terms))
        if arithmetic.alignment == "complement":
            opposed = np.where(np.signbit(c), arithmetic.block - negatives, negatives)
            opposed *= (top > lowest) | (exact != 0)
            exact = exact - np.copysign(np.ldexp(opposed * 1.0, top - bits), wide)
        return _normalised(unit, exact) + 0.0

    if join in ("rounded", "rounded_wrapping"):
        sums = [np.where((own > lowest) | ~np.isfinite(each), each, 0) for own, each in groups]
        for kept in (join_bits, bits) if accumulator.is_narrow else (join_bits,):
            sums = [_to_multiple(each, top - kept, lambda x: np.floor(x + 0.5)) for each in sums]
            wide = _to_multiple(wide, top - kept, _away)
        exact = sum(sums) + wide
        wraps = (exact == -np.ldexp(1.0, top - join_bits)) & (join == "rounded_wrapping")
        return _normalised(unit, np.where(wraps, exact * 2**27, exact)) + 0.0

    block = reduce(np.add, (_to_multiple(group.sum, largest - bits, np.floor) for group in groups)) + 0.0
    if join == "added":
        return unit.add(c, _normalised(unit, block), arithmetic.for_sums)

    own = np.where(c != 0, exponent(c, accumulator.min_exponent), accumulator.min_exponent)
    top = np.maximum(largest, own)
    if join == "floored_near":
        wide = np.where(np.isfinite(c) & (own < top - join_bits - 1), 0, wide)
    exact = _to_multiple(block, top - join_bits - 8, np.floor) + _to_multiple(wide, top - join_bits, np.floor)
    return _normalised(
        unit, _to_multiple(exact, exponent(exact, accumulator.min_exponent) - join_bits - 7, np.floor)
    )


def _normalised(unit: Unit, exact: Array) -> Array:
    """Rounds as the accumulator does, except that truncation too overflows to infinity."""
    rounding = unit.arithmetic.for_sums
    if rounding.format.name == "fp64":
        return exact
    kept, format = unit.arithmetic.kept_bits, rounding.format
    if kept < format.mantissa_bits:
        format = replace(format, name=f"{format}/{kept}", mantissa_bits=kept)
    value = unit.round(exact, replace(rounding, format=format, overflow="unbounded"))
    return unit.round(value, Rounding(format, overflow=rounding.overflow))
