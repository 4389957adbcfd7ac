"""Sums in the order and the precision that a profile sets. Terms lie along the first axis."""

import math
from collections.abc import Iterator
from functools import singledispatch
from itertools import product

import numpy as np

from fakelowp.float_flags import blas_matmul
from fakelowp.profiles import Format
from fakelowp.profiles.formats import FP32, FP64, Scaling
from fakelowp.reference.rounding import Array, numpy_type
from fakelowp.reference.scaling import Codes, quantise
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


@singledispatch  # the noise criterion has a unit with sums of its own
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


@singledispatch
def dot(unit: Unit, a: Array, b: Array, start: Array | None = None, skipped: Array | None = None) -> Array:
    """The accumulators of (..., M, K) times (..., K, N). Terms that `skipped` marks in a are +0."""
    arithmetic = unit.arithmetic
    if arithmetic.format == FP64 and skipped is None:
        return blas_matmul(a, b) + (0.0 if start is None else start)
    left, right = _operand(unit, a, 0), _operand(unit, b.mT, 1)
    if arithmetic.is_library_call:
        return scaled_dot(unit, left, right, start)
    return _chains(unit, left.codes, right.codes, start, skipped)


def _operand(unit: Unit, x: Array, side: int) -> Codes:
    """What the unit multiplies, with terms along the last axis."""
    arithmetic = unit.arithmetic
    format = (arithmetic.activations, arithmetic.weights)[side]
    if isinstance(format, Scaling):
        quantised = quantise(x, format, arithmetic.for_operand(side), arithmetic.scale_rounding, unit.stream)
        if arithmetic.native:
            return quantised
        x = quantised.values
    elif format:
        x = unit.round(x, arithmetic.for_operand(side))
    if format or (arithmetic.has_core and arithmetic.input_subnormals):
        x = unit.round(x, arithmetic.for_factor(side))
    return Codes(x, np.broadcast_to(np.float32(1), x.shape))


def scaled_dot(unit: Unit, a: Codes, b: Codes, start: Array | None = None) -> Array:
    """As a library multiplies codes and applies their scales. Both have terms along the last axis."""
    arithmetic, count = unit.arithmetic, a.codes.shape[-1]
    zero = np.zeros((), np.float32)

    def plus_scaled(total: Array, sums: Array, s: Array, t: Array) -> Array:
        sums, scale = (sums, s * t) if arithmetic.scale_order == "together" else (sums * s, t)
        return unit.fma32(sums, scale, total) if arithmetic.scale_fma else total + sums * scale

    total = zero if start is None else unit.wide(start)
    if arithmetic.block_scaling:
        if a.tensor_scale is None or b.tensor_scale is None:
            return _chains(unit, a.codes, b.codes, start, scales=(a.scales, b.scales))
        sums = _chains(unit, a.codes, b.codes, scales=(a.scales, b.scales))
        return plus_scaled(total, sums, a.tensor_scale, b.tensor_scale)
    if not count:
        return total + _chains(unit, a.codes, b.codes)
    # A run of terms ends wherever either operand's scale does.
    sizes = [each.size for each in arithmetic.scalings if each.size and arithmetic.native]
    firsts = sorted({0, *(first for size in sizes for first in range(0, count, size))})
    for first, stop in zip(firsts, [*firsts[1:], count], strict=True):
        parts = 1 if firsts[1:] else arithmetic.split_k
        sums = _library_sum(unit, a.codes[..., first:stop], b.codes[..., first:stop], parts)
        total = plus_scaled(total, sums, a.scales[..., first, None], b.scales[..., None, :, first])
    return total


def _library_sum(unit: Unit, a: Array, b: Array, parts: int) -> Array:
    """Shares the terms among parts, and sums each part in chains, as cuBLASLt does."""
    arithmetic, k = unit.arithmetic, np.arange(a.shape[-1])
    if arithmetic.native and any(each.bits for each in arithmetic.scalings):
        return blas_matmul(a.astype(np.float64), b.astype(np.float64).mT).astype(np.float32) + 0.0
    if arithmetic.split_scheme == "contiguous":
        owners = k // 128 // math.ceil(math.ceil(len(k) / 128) / parts)
    else:
        owners = k // 64 % parts
    is_scaled = arithmetic.native and arithmetic.scalings
    length = 128 if arithmetic.promotion is None and is_scaled else arithmetic.promotion or len(k)
    sums = []
    for part in range(parts):
        own = k[owners == part]
        chains = [own[first : first + length] for first in range(0, len(own), length)]
        sums.append(sum((unit.wide(_chains(unit, a[..., ks], b[..., ks])) for ks in chains), np.float32(0)))
    if arithmetic.split_scheme == "pairwise":
        half, last = math.ceil(parts / 2), sums.pop()
        sums = [
            last,
            *(sums[i] + sums[i + half] if i + half < len(sums) else sums[i] for i in range(half) if sums),
        ]
    return np.asarray(sum(sums))


def _chains(
    unit: Unit,
    a: Array,
    b: Array,
    start: Array | None = None,
    skipped: Array | None = None,
    scales: tuple[Array, Array] | None = None,
) -> Array:
    """The accumulators of (..., M, K) and (..., N, K), each after one run of the unit over its terms."""
    arithmetic = unit.arithmetic
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    sums = np.zeros(shape, np.float64 if FP64 in (arithmetic.format, arithmetic.accumulator) else np.float32)
    if start is not None:
        sums[...] = unit.round(start, arithmetic.for_start)

    def by_term(left: Array, right: Array, tile: tuple[slice, ...]) -> tuple[Array, Array]:
        """They have the axes term, batch, row and column, the last two ready to broadcast."""
        x, y = (np.broadcast_to(each, (*shape[:-2], *each.shape[-2:])) for each in (left, right))
        x, y = x[*tile[:-1], None], y[*tile[:-2], None, tile[-1]]
        return np.moveaxis(x, -1, 0), np.moveaxis(y, -1, 0)

    exact_in = np.float32 if all(map(_products_fit_fp32, arithmetic.factor_formats)) else np.float64
    # A unit forms one block's products at a time, and passes over them so often that they should stay cached.
    held = 32 * arithmetic.block if arithmetic.has_core else max(a.shape[-1], 1)
    for tile in _tiles(shape, _TERMS_AT_ONCE // held):
        x, y = by_term(a, b, tile)
        if arithmetic.has_core:
            sums[tile] = tensor_core_sum(unit, sums[tile], x, y, scales and by_term(*scales, tile))
            continue
        if skipped is not None:
            x, y = (np.where(by_term(skipped, b, tile)[0], 0, each) for each in (x, y))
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
