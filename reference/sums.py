"""Sums in the order and the precision that a profile sets. Terms lie along the first axis."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fakelowp.float_flags import blas_matmul
from fakelowp.profiles import Format
from fakelowp.profiles.formats import FP32, FP64
from fakelowp.reference.rounding import Array, numpy_type
from fakelowp.reference.tensor_cores import tensor_core_sum
from fakelowp.reference.unit import Unit

_TERMS_AT_ONCE = 2**21


def chain(unit: Unit, total: Array, terms: Array) -> Array:
    """Adds the terms to `total`, which is in the accumulator's format, one after another."""
    rounding = unit.arithmetic.for_sums
    native = numpy_type(rounding)
    held: Array = terms.astype(native, order="C", copy=False) if native else terms
    if native and np.array_equal(held, terms, equal_nan=True):
        total = total.astype(native)  # the same additions, in a type that rounds by itself
        for term in held:
            total += term
        return unit.round(total, rounding)
    for term in terms:
        total = unit.add(total, term, rounding)
    return total


def accumulate(unit: Unit, total: Array, terms: Array) -> Array:
    arithmetic = unit.arithmetic
    if (arithmetic.block, arithmetic.split, arithmetic.lanes, arithmetic.order) == (0, 1, 1, "sequential"):
        return chain(unit, total, terms)
    size = arithmetic.block or -(-len(terms) // arithmetic.split) or 1
    count, rest = divmod(len(terms), size)
    if count:  # the whole blocks are summed side by side
        whole = terms[: count * size].reshape(count, size, *terms.shape[1:])
        for block in _block(unit, whole.swapaxes(0, 1)):
            total = unit.add(total, block, arithmetic.for_block_totals)
    return unit.add(total, _block(unit, terms[-rest:]), arithmetic.for_block_totals) if rest else total


def _block(unit: Unit, terms: Array) -> Array:
    pairwise = unit.arithmetic.order == "pairwise"
    count = len(terms) if pairwise else unit.arithmetic.lanes
    rounds, rest = divmod(len(terms), count)
    zeros = np.zeros((count, *terms.shape[1:]), np.float32)
    lanes = chain(unit, zeros, terms[: rounds * count].reshape(rounds, *zeros.shape))
    if rest:
        lanes = np.concatenate([chain(unit, lanes[:rest], terms[None, -rest:]), lanes[rest:]])
    return _fold(unit, lanes, "neighbours" if pairwise else unit.arithmetic.lane_fold)


def _fold(unit: Unit, lanes: Array, how: str) -> Array:
    if how == "sequential":
        return chain(unit, lanes[0], lanes[1:])
    while len(lanes) > 1:
        pairs, half = len(lanes) // 2, -(-len(lanes) // 2)
        if how == "neighbours":
            left, right, carried = lanes[: 2 * pairs : 2], lanes[1::2], lanes[2 * pairs :]
        else:
            left, right, carried = lanes[:pairs], lanes[half:], lanes[pairs:half]
        lanes = np.concatenate([unit.add(left, right, unit.arithmetic.for_sums), carried])
    return lanes[0]


def accumulated(unit: Unit, terms: Array) -> Array:
    """The accumulator after summing the last axis from +0."""
    if unit.arithmetic.format == FP64:
        return terms.sum(axis=-1, initial=0.0)
    return accumulate(unit, np.zeros(terms.shape[:-1], np.float32), np.moveaxis(terms, -1, 0))


def total(unit: Unit, terms: Array) -> Array:
    """S(terms): a plain sum along the last axis."""
    return unit.step(accumulated(unit, terms))


def average(unit: Unit, terms: Array) -> Array:
    return unit.div(total(unit, terms), terms.shape[-1])


def product_terms(unit: Unit, a: Array, b: Array, exact_in: type = np.float64) -> Array:
    exact = np.multiply(a, b, dtype=exact_in, order="C")
    rounding = unit.arithmetic.for_products
    return unit.round(exact, rounding) if rounding else exact


def dot(unit: Unit, a: Array, b: Array, start: Array | None = None, skipped: Array | None = None) -> Array:
    """The accumulators of (..., M, K) times (..., K, N). Terms that `skipped` marks in b are +0."""
    arithmetic = unit.arithmetic
    if arithmetic.format == FP64 and skipped is None:
        return blas_matmul(a, b) + (0.0 if start is None else start)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    sums = np.zeros(shape, np.float64 if FP64 in (arithmetic.format, arithmetic.accumulator) else np.float32)
    if start is not None:
        sums[...] = unit.round(start, arithmetic.for_sums)

    def by_term(operand: Array) -> Array:
        return np.moveaxis(np.broadcast_to(operand, (*shape[:-1], *b.shape[-2:])), -2, 0)

    left, right = by_term(a[..., None]), by_term(b[..., None, :, :])
    exact_in = np.float32 if _products_fit_fp32(arithmetic.format) else np.float64
    for tile in _tiles(shape, _TERMS_AT_ONCE // max(a.shape[-1], 1)):
        x, y = left[:, *tile], right[:, *tile]
        if skipped is not None:
            x, y = (np.where(by_term(skipped)[:, *tile], 0, each) for each in (x, y))
        if arithmetic.alignment_bits:
            sums[tile] = tensor_core_sum(unit, sums[tile], x, y)
        else:
            sums[tile] = accumulate(unit, sums[tile], product_terms(unit, x, y, exact_in))
    return sums


def _products_fit_fp32(format: Format) -> bool:
    return format.mantissa_bits <= FP32.mantissa_bits // 2 and format.exponent_bits < FP32.exponent_bits - 1


def _tiles(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts the outputs into pieces of at most `most`, so that their terms fit in memory."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = max(min(size, most), 1)
        most //= step
        cuts.insert(0, [slice(first, first + step) for first in range(0, size, step)])
    return product(*cuts)
