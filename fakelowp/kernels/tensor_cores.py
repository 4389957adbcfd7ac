"""The matrix product of a tensor core: align a block to its largest exponent, truncate, add, round."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.emitter import F32, F64, I32, I64, Emitter, Value, Values
from fakelowp.kernels.packing import Packed
from fakelowp.kernels.products import dtype_for
from fakelowp.kernels.rounding import binade, reciprocal_of_power, round_to
from fakelowp.kernels.tiles import Tiles, run_tiles
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP32, Format

_TILE_ROWS = 3
_BELOW_ANY_PRODUCT = -400  # an exponent
_ORDINARY = 2.0**60  # no product of halves lies above this, or below its reciprocal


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
    blocks = _Blocks(e, tiles, block, unit, lowest_power, operands, sums, kept_bits)
    truncates_to_fp32 = sums == Rounding(FP32, "toward_zero") and kept_bits == 23
    one_block = blocks.in_32_bits if in_int32 and truncates_to_fp32 else partial(blocks.in_float64, in_int32)
    tiles.for_each(lambda start: e.loop(0, tiles.terms, one_block, start, step=block))


@dataclass(frozen=True)
class _Blocks:
    """Emits one block for a tile: from the first term's index and the totals, to the new totals."""

    e: Emitter
    tiles: Tiles
    block: Value
    unit: Value  # 2^F
    lowest_power: Value  # 2^Emin
    operands: Format
    sums: Rounding
    kept_bits: int

    def _over_terms(
        self, first: Value, small: bool, body: Callable[..., Values], carried: Values
    ) -> list[Value]:
        """`body` takes the rows' factors, the columns' factors and the carried values."""

        def term(k: Value, *values: Value) -> Values:
            sides = ([each if small else each.widened() for each in side] for side in self.tiles.factors(k))
            return body(*sides, values)

        return self.e.loop(first, (first + self.block).at_most(self.tiles.terms), term, carried)

    def _largest_powers(self, first: Value, small: bool, count: int) -> list[Value]:
        """Compared as unsigned bits, so that the NaN of 0 × inf counts as beyond infinity."""

        def body(rows: Values, columns: Values, largest: Values) -> Values:
            powers = product(*([_power(each, self.operands) for each in side] for side in (rows, columns)))
            return [
                (a * b).bits.intrinsic("umax", most) for most, (a, b) in zip(largest, powers, strict=True)
            ]

        zeros = [self.e.constant(I32 if small else I64, 0, self.e.width)] * count
        return [each.as_float() for each in self._over_terms(first, small, body, zeros)]

    def _aligned_sums(self, first: Value, small: bool, scales: Values) -> list[Value]:
        """A lane that is out of int32's range is a special one, whose sum is replaced."""

        def body(rows: Values, columns: Values, counts: Values) -> Values:
            scaled = (a * b * scale for (a, b), scale in zip(product(rows, columns), scales, strict=True))
            whole = (each.cast("fptosi", I32) if small else each.intrinsic("trunc") for each in scaled)
            return [count + each for count, each in zip(counts, whole, strict=True)]

        zeros = [self.e.constant(I32 if small else F64, 0, self.e.width)] * len(scales)
        return self._over_terms(first, small, body, zeros)

    def in_float64(self, small: bool, first: Value, *totals: Value) -> list[Value]:
        """Any block. If `small`, its products at least are aligned in float32 and added in int32."""
        wide_totals = [total.widened() for total in totals]
        powers = [
            most.widened().at_least(_power(total, self.sums.format)).at_least(self.lowest_power)
            for most, total in zip(self._largest_powers(first, small, len(totals)), wide_totals, strict=True)
        ]
        scales = [reciprocal_of_power(power) * self.unit for power in powers]
        narrowed = (
            [scale.at_most(2**30 * _ORDINARY).cast("fptrunc", F32) for scale in scales] if small else scales
        )
        exact = [
            ((count.cast("sitofp", F64) if small else count) + (total * scale).intrinsic("trunc"))
            * reciprocal_of_power(scale)
            for count, total, scale in zip(
                self._aligned_sums(first, small, narrowed), wide_totals, scales, strict=True
            )
        ]
        special = [~(power < math.inf) for power in powers]

        def add_plainly(rows: Values, columns: Values, plain: Values) -> Values:
            return [
                total + (a * b).widened() for total, (a, b) in zip(plain, product(rows, columns), strict=True)
            ]

        def with_specials() -> Values:
            plain = self._over_terms(first, small, add_plainly, wide_totals)
            return [mask.select(*pair) for mask, *pair in zip(special, plain, exact, strict=True)]

        results = []
        for place, value in enumerate(
            self.e.branch(reduce(or_, special).any(), with_specials, lambda: exact, rare=True)
        ):
            self.tiles.seed_randomness(first, place)
            results.append(round_to(value, self._rounding()) + 0.0)  # an underflow is +0
        return results

    def _rounding(self) -> Rounding:
        sums, kept = self.sums, self.sums.format
        if self.kept_bits < min(kept.mantissa_bits, 23):
            kept = replace(kept, name=f"{kept}/{self.kept_bits}", mantissa_bits=self.kept_bits)
        return replace(sums, format=kept, overflow="always_inf" if sums.overflow == "inf" else sums.overflow)

    def in_32_bits(self, first: Value, *totals: Value) -> list[Value]:
        """The usual block, far from float32's and int32's limits. Any other is done again in float64."""
        unit, lowest = (
            each.cast("fptrunc", F32) for each in (self.unit, self.lowest_power.at_least(1 / _ORDINARY))
        )
        powers = [
            most.at_least(binade(total)).at_least(lowest)
            for most, total in zip(self._largest_powers(first, True, len(totals)), totals, strict=True)
        ]
        scales = [reciprocal_of_power(power) * unit for power in powers]
        results, unusual = [], []
        for count, total, power, scale in zip(
            self._aligned_sums(first, True, scales), totals, powers, scales, strict=True
        ):
            aligned = (total * scale).cast("fptosi", I32)
            whole = count + aligned
            near_wrapping = abs(count.cast("sitofp", F32)) + unit * 2 >= 2**31 - 2**10
            tiny = total.differs(0) & (abs(total) < 1 / _ORDINARY)
            unusual.append((power < _ORDINARY).select(near_wrapping | tiny, 1))
            results.append(_toward_zero(whole) * reciprocal_of_power(scale))
        again = partial(self.in_float64, True, first, *totals)
        return self.e.branch(reduce(or_, unusual).any(), again, lambda: results, rare=True)


def _toward_zero(whole: Value) -> Value:
    nearest = whole.cast("sitofp", F32)
    overshot = abs(nearest).cast("fptosi", I32) > (whole < 0).select(whole * -1, whole)
    return (nearest.bits + overshot.cast("sext", I32)).as_float()
