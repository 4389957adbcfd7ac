"""The matrix product of a tensor core: align a block to its largest exponent, truncate, add, round."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.emitter import F32, F64, I32, Emitter, Value
from fakelowp.kernels.packing import Packed
from fakelowp.kernels.products import dtype_for
from fakelowp.kernels.rounding import binade, reciprocal_of_power, round_to
from fakelowp.kernels.tiles import Tiles, run_tiles
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import Format

_TILE_ROWS = 3
_BELOW_ANY_PRODUCT = -400  # an exponent
_BELOW_ANY_HALF_PRODUCT = -60


class Core(NamedTuple):
    operands: Format
    sums: Rounding
    block: int
    alignment_bits: int
    min_exponent: int
    kept_bits: int


def run_tensor_core(
    core: Core, left: np.ndarray, term_rank: int, right: Packed, start: np.ndarray | None, seed: int
) -> np.ndarray:
    # With half-sized operands, products are exact in float32, and a short block's sum fits int32.
    small = core.operands.exponent_bits <= 5 and core.operands.mantissa_bits <= 11
    in_int32 = small and core.block * 2 ** (core.alignment_bits + 2) <= 2**31
    options = (core.operands, core.sums, core.kept_bits, in_int32)
    lowest = max(core.min_exponent, _BELOW_ANY_PRODUCT)
    arguments = (core.block, np.array([2.0**core.alignment_bits, 2.0**lowest]))
    dtype = dtype_for(core.sums.format)
    return run_tiles(_generate, options, arguments, _TILE_ROWS, left, term_rank, right, start, dtype, seed)


def _power(x: Value, format: Format) -> Value:
    """2^e(x), or 0 for a zero, which takes no part in the alignment."""
    return x.equals(0).select(0, binade(x).at_least(format.smallest_normal))


def _generate(e: Emitter, operands: Format, sums: Rounding, kept_bits: int, in_int32: bool) -> None:
    tiles = Tiles(e, _TILE_ROWS, dtype_for(operands), operands, dtype_for(sums.format))
    block, settings = e.arguments(2)
    unit, lowest_power = (e.load(settings + 8 * i, F64).splat(e.width) for i in range(2))
    kept = sums.format
    if kept_bits < min(kept.mantissa_bits, 23):
        kept = replace(kept, name=f"{kept}/{kept_bits}", mantissa_bits=kept_bits)
    rounding = replace(sums, format=kept, overflow="always_inf" if sums.overflow == "inf" else sums.overflow)
    zero = e.constant(F32 if in_int32 else F64, 0, e.width)

    def factors(k: Value) -> list[list[Value]]:
        return [[each if in_int32 else each.widened() for each in side] for side in tiles.factors(k)]

    def largest_powers(k: Value, *largest: Value) -> list[Value]:
        """Compared as unsigned bits, so that the NaN of 0 × inf counts as beyond infinity."""
        powers = product(*([_power(each, operands) for each in side] for side in factors(k)))
        return [(a * b).bits.intrinsic("umax", most) for most, (a, b) in zip(largest, powers, strict=True)]

    def one_block(first: Value, *totals: Value) -> list[Value]:
        stop = (first + block).at_most(tiles.terms)
        wide_totals = [total.widened() for total in totals]
        largest = e.loop(first, stop, largest_powers, [zero.bits] * len(totals))
        powers = [
            most.as_float().widened().at_least(_power(total, sums.format)).at_least(lowest_power)
            for most, total in zip(largest, wide_totals, strict=True)
        ]
        scales = [reciprocal_of_power(power) * unit for power in powers]
        product_scales = scales
        if in_int32:
            product_scales = [
                s.at_most(2.0 ** (30 - _BELOW_ANY_HALF_PRODUCT)).cast("fptrunc", F32) for s in scales
            ]

        def add_aligned(k: Value, *counts: Value) -> list[Value]:
            aligned = (
                a * b * scale for (a, b), scale in zip(product(*factors(k)), product_scales, strict=True)
            )
            return [count + _truncated(each, in_int32) for count, each in zip(counts, aligned, strict=True)]

        counts = e.loop(first, stop, add_aligned, [zero.bits if in_int32 else zero] * len(totals))
        exact = [
            ((count.cast("sitofp", F64) if in_int32 else count) + (total * scale).intrinsic("trunc"))
            * reciprocal_of_power(scale)
            for count, total, scale in zip(counts, wide_totals, scales, strict=True)
        ]
        special = [~(power < math.inf) for power in powers]

        def add_plainly(k: Value, *plain: Value) -> list[Value]:
            return [
                total + (a * b).widened() for total, (a, b) in zip(plain, product(*factors(k)), strict=True)
            ]

        def with_specials() -> list[Value]:
            plain = e.loop(first, stop, add_plainly, wide_totals)
            return [mask.select(*pair) for mask, *pair in zip(special, plain, exact, strict=True)]

        anywhere = special[0]
        for mask in special[1:]:
            anywhere |= mask
        results = []
        for place, value in enumerate(e.branch(anywhere.any(), with_specials, lambda: exact, rare=True)):
            tiles.seed_randomness(first, place)
            results.append(round_to(value, rounding))
        return results

    tiles.for_each(lambda start: e.loop(0, tiles.terms, one_block, start, step=block))


def _truncated(x: Value, in_int32: bool) -> Value:
    """Lanes that are out of range are special ones, whose sums are replaced."""
    return x.cast("fptosi", I32) if in_int32 else x.intrinsic("trunc")
