"""The passes over a block's terms, for all the sums of a tile, that every form of a matrix unit shares."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

from fakelowp.kernels.emitter import F32, F64, I32, Emitter, Value, Values
from fakelowp.kernels.rounding import binade, carrier, half_away
from fakelowp.kernels.tiles import Tiles
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import Format

ORDINARY = 2.0**60  # no product of halves lies above this, or below its reciprocal
_WHOLE = 1.5 * 2**23  # a float32 this large has no fraction

Span = tuple[Value, Value, int]  # the first term, the stop and the step


class Core(NamedTuple):
    """What a kernel is compiled for. Most are the knobs of the same names; numbers are run-time data."""

    operands: tuple[Format, Format]
    sums: Rounding
    kept_bits: int = 23
    products: str = "exact"
    alignment: str = "toward_zero"
    groups: str = "one"
    join: str = "fused"
    block_sum: str = "aligned"
    unrolled: int = 0  # the block, where its terms or groups are emitted one by one
    scales: str = ""  # the recipe of the block scales, which follow the last term in each operand
    in_float32: bool = True  # ordinary products can be aligned there
    in_int32: bool = True  # and so can a whole block be summed, with its total


def power_of(x: Value, least: float) -> Value:
    """2^e(x), or 0 for a zero, which takes no part in the alignment."""
    return x.equals(0).select(0, binade(x).at_least(least))


def larger(a: Value, b: Value) -> Value:
    """Compares unsigned bits, so that a NaN, such as that of 0 × inf, counts as beyond infinity."""
    return a.bits.intrinsic("umax", b.bits).as_float()


def _smaller(a: Value, b: Value) -> Value:
    return a.bits.intrinsic("umin", b.bits).as_float()


def weight_of(phase: Value) -> Value:
    """2 to the power by which a phase's nominal exponents are less."""
    return ((phase.like(1023) - (phase & 1) * 5 - (phase >> 1) * 7) << 52).as_float()


def without_specials(x: Value) -> Value:
    """Reads float32's top exponent as an ordinary one. Every NaN is taken for the usual quiet one."""
    return x.is_nan().select(1.5 * 2.0**128, x.at_most(2.0**128).at_least(-(2.0**128)))


class Passes:
    def __init__(self, e: Emitter, tiles: Tiles, core: Core) -> None:
        self.e, self.tiles, self.core = e, tiles, core
        self.terms, self.block, self.room, self.fidelity, self._scale_span, powers = e.arguments(6)
        # 2^alignment_bits, 2^join_bits and 2^min_exponent
        self.steps, self.join_steps, self.lowest = (
            e.load(powers + 8 * i, F64).splat(e.width) for i in range(3)
        )

    def filled(self, element: object, number: float = 0) -> list[Value]:
        return [self.e.constant(element, number, self.e.width)] * self.tiles.vectors

    def span(self, first: Value, size: Value | int, step: int = 1) -> Span:
        return first, (first + size).at_most(self.terms), step

    def groups(self, first: Value) -> list[Span]:
        if self.core.groups == "halves":
            half = (self.block + 1) // 2
            return [self.span(first, half), self.span(first + half, self.block - half)]
        if self.core.groups == "even_odd":
            return [self.span(first, self.block, 2), self.span(first + 1, self.block - 1, 2)]
        return [self.span(first, self.block)]

    def over(self, span: Span, wide: bool, body: Callable[..., Values], carried: Values) -> list[Value]:
        """`body` takes the rows' factors, the columns' factors and the carried values."""

        def read(x: Value) -> Value:
            return without_specials(x.widened()) if self.core.products == "phased" else x.widened()

        def term(k: Value, *values: Value) -> Values:
            return body(*([read(x) if wide else x for x in side] for side in self.tiles.factors(k)), values)

        return self.e.loop(span[0], span[1], term, carried, step=span[2])

    def scales(self, first: Value) -> list[list[Value]]:
        index = self.terms + first.at_most(self.terms - 1) // self._scale_span
        wide = self.core.scales == "mx"  # float32 holds all that e4m3 scales make of a group
        return [[each.widened() if wide else each for each in side] for side in self.tiles.factors(index)]

    def in_phases(self, one_pass: Callable[..., list[Value]], totals: Values) -> list[Value]:
        """`one_pass` takes the phase, which is None unless products are phased, and the totals."""
        if self.core.products != "phased":
            return one_pass(None, *totals)
        return self.e.loop(0, self.fidelity, one_pass, totals)

    def largest_powers(self, first: Value, wide: bool) -> list[list[Value]]:
        """For each group and each sum, 2 to the largest nominal exponent."""

        def exactly(rows: Values, columns: Values, largest: Values) -> Values:
            sides = zip((rows, columns), self.core.operands, strict=True)
            powers = product(*([power_of(x, format.smallest_normal) for x in side] for side, format in sides))
            return [*map(Value.at_least if wide else larger, largest, (a * b for a, b in powers))]

        def unless_subnormal(rows: Values, columns: Values, largest: Values) -> Values:
            """A subnormal's power counts only beside an extreme factor, so the largest is kept too."""
            left, right = ([*map(binade, side)] for side in (rows, columns))
            powers = [*(a * b for a, b in product(left, right)), reduce(larger, left + right)]
            return [*map(larger, powers, largest)]

        zeros = self.filled(F64 if wide else F32)
        if wide or any(each.exponent_bits < 8 for each in self.core.operands):
            return [self.over(span, wide, exactly, zeros) for span in self.groups(first)]
        found = (self.over(span, False, unless_subnormal, [*zeros, zeros[0]]) for span in self.groups(first))
        return [[(factor < ORDINARY).select(one, math.inf), *others] for one, *others, factor in found]

    def is_extreme(self, first: Value, powers: Values, totals: Values = ()) -> Value:
        """Whether float32 may have lost something. A power of 0 is right unless tiny numbers made it."""
        is_huge = (~(reduce(larger, powers) < ORDINARY)).any()

        def least(values: Values) -> Value:
            """Just under the least magnitude. A zero wraps round to a NaN, which is passed over."""
            return reduce(_smaller, ((abs(x).bits - 1).as_float() for x in values))

        def term(rows: Values, columns: Values, carried: Values) -> Values:
            return [_smaller(least([*rows, *columns]), *carried)]

        def besides_zeros() -> Values:
            smallest = least([*powers, *totals])
            if any(each.exponent_bits > 5 for each in self.core.operands):
                (smallest,) = self.over(self.span(first, self.block), False, term, [smallest])
            return [is_huge | (smallest < 1 / ORDINARY).any()]

        is_tiny = (reduce(_smaller, powers) <= 1 / ORDINARY).any()
        return self.e.branch(is_tiny, besides_zeros, lambda: [is_huge], rare=True)[0]

    def _products(self, rows: Values, columns: Values, phase: Value | None) -> list[Value]:
        def part(x: Value, is_low: Value, high_bits: int, all_bits: int) -> Value:
            high, whole = (x.bits.like(-(2 ** (carrier(x).mantissa_bits - n))) for n in (high_bits, all_bits))
            return (x.bits & is_low.select(whole, high)).as_float() - (
                x.bits & is_low.select(high, 0)
            ).as_float()

        if phase:
            rows = [part(x, phase > 1, 6, 10) for x in rows]
            columns = [part(x, (phase & 1) > 0, 4, 9) for x in columns]
        products = [a * b for a, b in product(rows, columns)]
        if self.core.products == "bounded" and products[0].element == F64:
            return [(abs(each) >= 2.0**128).select(each * math.inf, each) for each in products]
        return products

    def counts(self, span: Span, scales: Values, phase: Value | None = None) -> list[Value]:
        """The sums of the products, each scaled and made whole. From float32 scales, they are int32."""
        wide, away = scales[0].element == F64, self.core.alignment == "nearest_away"

        def plus(count: Value, term: Value, scale: Value) -> Value:
            if wide:
                return count + (half_away(term * scale) if away else (term * scale).intrinsic("trunc"))
            return term.times_plus(scale, count) if away else count + (term * scale).cast("fptosi", I32)

        def body(rows: Values, columns: Values, counts: Values) -> Values:
            return list(map(plus, counts, self._products(rows, columns, phase), scales))

        if wide or not away:
            return self.over(span, wide, body, self.filled(F64 if wide else I32))
        # The addition itself rounds. Products are short, so a scale one step too large moves only the ties.
        scales = [scale * (1 + 2.0**-23) for scale in scales]
        return [
            (each - _WHOLE).cast("fptosi", I32)
            for each in self.over(span, False, body, self.filled(F32, _WHOLE))
        ]

    def negatives(self, first: Value) -> list[Value]:
        def body(rows: Values, columns: Values, counts: Values) -> Values:
            return list(map(add, counts, ((a.bits ^ b.bits) >> 31 for a, b in product(rows, columns))))

        return self.over(self.span(first, self.block), False, body, self.filled(I32))

    def complements(self, total: Value, negatives: Value) -> Value:
        """Each product whose sign is not the total's comes out one step further from it."""
        return (total.bits < 0).select(self.block.cast("trunc", I32).splat(total.lanes), 0) - negatives
