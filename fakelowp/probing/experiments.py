"""Operands that are built to show one part of a device's arithmetic, and random ones to test it."""

from itertools import product
from math import isqrt

import numpy as np

from fakelowp.probing.devices import FLOAT32
from fakelowp.profiles import Format
from fakelowp.profiles.formats import FP32
from fakelowp.strategies import REGIMES
from fakelowp.strategies.values import Use, draw_values

Operands = tuple[np.ndarray, np.ndarray]

_DEEPEST = 30


def single_products(rng: np.random.Generator) -> Operands:
    """One term in each sum, for a format that is still unknown: every exponent, and ties at every bit."""
    powers = 2.0 ** np.arange(-149, 128)
    ties = 1 + np.outer((1, 3, 5), 2.0 ** -np.arange(2, 24)).ravel()
    exponents = np.concatenate([rng.integers(-26, 18, 150), rng.integers(-140, -120, 20), [127] * 6])
    dense = np.ldexp(1 + rng.random(len(exponents)), exponents)
    a = np.concatenate([powers, ties, ties * 2, dense, np.outer((1.96875, 1.9999), (2**8, 2**15)).ravel()])
    a = np.concatenate([a * rng.choice((-1, 1), len(a)), (0.0, -0.0, np.inf, -np.inf, np.nan, FP32.largest)])
    scales = 2.0 ** np.array([0, -1, 4, -4, 8, -6, 14, -13, 100, -100])
    b = np.concatenate([scales, (-1, 1.5, -3, 1.25, 0), 1 + rng.random(3)])
    return a[:, None], b[None]


def close_factors(rng: np.random.Generator) -> Operands:
    """Values that differ in one bit, and enough factors for some to carry that bit into a narrow result."""
    firsts = 1 + rng.random((12, 1))
    a = firsts + np.append(2.0 ** -np.arange(2, 24), 0)
    return a.reshape(-1, 1), 0.5 + rng.random((1, 128))


def ladders(format: Format, accumulator: Format) -> list[Operands]:
    """A power of two, a term 0 to 60 bits below it, and in half of the rows the first term negated.

    What is left shows how many bits the sum kept and how it rounded. The first term takes each place
    where a range ends. The terms come in two orders, since lanes could keep those of one apart.
    """
    lowest = format.min_exponent - format.mantissa_bits
    places = {0, min(2 * format.max_exponent, FP32.max_exponent - 1)}
    for each in (format, accumulator):
        least = each.min_exponent - each.mantissa_bits
        places |= {each.max_exponent - 1, each.min_exponent + 1, least, least - 1}
    operands = []
    for place in sorted(places):
        high, low = place - place // 2, place // 2
        if lowest <= low and high <= format.max_exponent:
            a, b = _rungs(high, lowest), _shifts(low, lowest)
            operands += [(a, b), (a[:, [0, 2, 1]], b[[0, 2, 1]])]
    return operands


def _rungs(top: int, lowest: int) -> np.ndarray:
    small = 2.0 ** np.maximum(top - np.arange(_DEEPEST), lowest)
    big = 2.0**top
    return np.array([(big, sign * each, last) for each in small for sign in (1, -1) for last in (0, -big)])


def _shifts(top: int, lowest: int) -> np.ndarray:
    deepest = min(top - lowest, _DEEPEST)
    depths = np.repeat([0, deepest // 2, deepest], [3, 2, 3])
    signs = np.array([1, -1, 1, -1, 1, 1, -1, -1])
    small = np.ldexp([1, 1.5, 1.25, 1, 1.5, 1, 1, 1.5], top - depths)
    big = np.full(len(small), 2.0**top)
    return signs * np.stack([big, small, big])


def carried_ties(format: Format) -> Operands:
    """Terms that carry two bits up, to a tie of the format, and a small one that may break the tie.

    Even a rounded result then shows whether a tensor core kept the small term's bits after adding it.
    """
    top, lowest = min(format.max_exponent - 3, 12), format.min_exponent - format.mantissa_bits
    half_ulp = 2.0 ** (1 - format.mantissa_bits)
    depths = range(format.mantissa_bits, min(top - lowest, _DEEPEST) + 1)
    small = [size * 2.0**-depth for depth in depths for size in (1, -1, 1.5, -1.5)]
    a = np.ldexp([(1.5, 1.75, tie * half_ulp, each) for tie in (1, 3) for each in small], top)
    b = np.array([(1.5, 1, 1, 1), (-1.5, -1, -1, -1), (1.5, 1, 1, 2.0 ** max(format.min_exponent, -6))])
    return a, b.T


def nearly_round(format: Format, accumulator: Format) -> Operands:
    """A product or an input that is one low bit away from a value or a tie of a narrower accumulator.

    In every second row, an earlier term leaves nothing but that bit.
    """
    tie, bits = 2 ** (accumulator.mantissa_bits + 1), format.mantissa_bits + 1
    top = min(format.max_exponent, accumulator.max_exponent, 15) - 1
    rows, factors = [], []
    for head, extra, offset in product((1, 3, tie + 1, tie + 3), (1, 2), (1, -1)):
        length = bits + extra
        near = (head << length) >> head.bit_length()
        divisors = np.arange(3, isqrt(near) + 2)
        for divisor in (1, *divisors[(near + offset) % divisors == 0][:1].tolist()):
            shift = divisor.bit_length() - 1
            second = np.ldexp((near + offset) // divisor, top + 1 - length + shift)
            rows += [(0, second), (-np.ldexp(near, top + 1 - length), second)]
            factors.append((1, divisor / 2**shift))
    b = np.unique(factors, axis=0).T
    return np.array(rows), np.hstack([b, -b])


def across_blocks(operands: Operands, block: int) -> Operands:
    """The last term in the next block, after the others."""
    last = len(operands[1]) - 1
    gap = np.full(max(block - last, 0), last)
    return np.insert(operands[0], gap, 0, axis=1), np.insert(operands[1], gap, 0, axis=0)


def barely_normal(format: Format, accumulator: Format) -> Operands:
    """Two terms at the accumulator's least normal number. Their sum, or one of them, is below it."""
    place = max(accumulator.min_exponent, 2 * format.min_exponent) + 1
    pairs = [(1, -0.75), (-1, 0.75), (0.75, -1), (0.75, -0.5), (0.25, 1), (1, 0.25), (np.nan, 1)]
    a = np.ldexp(pairs, place - place // 2)
    return a, np.ldexp([(1, -1), (1, -1)], place // 2)


def largest_sums(format: Format, terms: int, rng: np.random.Generator) -> Operands:
    """Rows of large terms of one sign, some of which turn to the other sign on the way."""
    rows = 12
    turns = np.where(np.arange(rows) % 3, terms, rng.integers(terms, size=rows))[:, None]
    a = format.largest * rng.uniform(0.5, 1, (rows, 1)) * np.resize((1, -1), (rows, 1))
    return a * np.where(np.arange(terms) < turns, 1, -1), np.tile((format.largest, 1), (terms, 1))


def every_regime(rng: np.random.Generator, format: Format, terms: int, rows: int, columns: int) -> Operands:
    """So many rows and columns from each of the sweep's regimes, in the order of REGIMES."""

    def lines(count: int, role: Use) -> np.ndarray:
        regimes = np.repeat(REGIMES, count)
        return np.stack([draw_values(rng, each, (terms,), format, FLOAT32, role=role) for each in regimes])

    return lines(rows, "first"), lines(columns, "factor").T


def large_and_small(
    rng: np.random.Generator, format: Format, shape: tuple[int, ...], terms: int, fine: bool = False
) -> np.ndarray:
    """About two equal large values in each `terms`. Where they cancel, the rest shows a sum's order.

    If all of the rest is `fine`, even a rounded result shows what a wide accumulator lost of it.
    """
    top = min(format.max_exponent - 2, 12)
    deepest = min(max(top - format.min_exponent, 4), 26)
    depths = rng.integers(max(deepest - 6, 4) if fine else 4, deepest + 1, shape)
    small = np.ldexp(1 + rng.random(shape), top - depths)
    return signs(rng, shape) * np.where(rng.random(shape) < min(2 / terms, 0.5), 2.0**top, small)


def signs(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.choice((-1.0, 1.0), shape)
