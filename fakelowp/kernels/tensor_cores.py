"""The matrix product of a matrix unit: form products, align, add in groups, join the total, round.

docs/arithmetic.md defines the stages. Each method here emits one stage for all the sums of a tile.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import add, and_, or_
from typing import NamedTuple

import numpy as np

from fakelowp.kernels import operations
from fakelowp.kernels.emitter import F32, F64, I32, Emitter, Value, Values
from fakelowp.kernels.packing import PANEL_VECTORS, Packed
from fakelowp.kernels.products import dtype_for
from fakelowp.kernels.rounding import binade, carrier, reciprocal_of_power, round_to
from fakelowp.kernels.tiles import Layout, Tiles, run_tiles
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import FORMATS, FP32, Format

_BELOW_ANY_PRODUCT, _ABOVE_ANY_PRODUCT = 2.0**-600, 2.0**600
_ORDINARY = 2.0**60  # no product of halves lies above this, or below its reciprocal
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


def run_tensor_core(
    arithmetic: Arithmetic,
    left: np.ndarray,
    term_rank: int,
    right: Packed,
    start: np.ndarray | None,
    seed: int,
    terms: int | None = None,
) -> np.ndarray:
    """`terms` is needed where block scales follow them."""
    a, bits, sums = arithmetic, arithmetic.alignment_bits, arithmetic.for_sums
    stages, scaling = (a.core_products, a.alignment, a.groups, a.join), a.block_scaling
    room = 2 ** max((19 if a.alignment == "nearest_away" else 29) - bits, -1)  # terms, before a count is full
    in_float32 = room >= 1 and all(each.mantissa_bits <= 10 for each in a.factor_formats)
    core = Core(
        a.factor_formats,
        sums,
        a.kept_bits,
        *stages,
        "aligned" if bits else a.block_sum,
        a.block if not bits or a.groups == "sixteens" else 0,
        scaling.recipe if scaling else "",
        in_float32,
        in_float32 and a.block <= room and _joins_in_32_bits(a),
    )
    powers = [2.0**bits, 2.0 ** (a.join_bits or bits), max(2.0**a.min_exponent, _BELOW_ANY_PRODUCT)]
    terms, span = right.panels.shape[-2] if terms is None else terms, scaling.size if scaling else 1
    arguments = (terms, a.block, int(room), a.fidelity, span, np.array(powers))
    rows = 3 if bits and a.groups != "sixteens" else 2
    return run_tiles(
        _generate, (core,), arguments, rows, left, term_rank, right, start, dtype_for(sums.format), seed
    )


def _joins_in_32_bits(a: Arithmetic) -> bool:
    sums, bits, is_phased = a.for_sums, a.join_bits or a.alignment_bits, a.core_products == "phased"
    if a.block_scaling or a.kept_bits < 23 or sums.mode == "stochastic" or not 0 < bits <= 28:
        return False
    if a.join == "fused":
        is_usual = sums.format == FP32 and sums.mode in ("toward_zero", "nearest_even")
        return is_usual and a.groups == "one" and not is_phased
    if sums.format.exponent_bits != 8 or a.min_exponent > -100 or a.alignment == "complement":
        return False
    if a.join == "floored":
        return a.groups == "one" and not is_phased
    return (
        a.join.startswith("rounded")
        and a.alignment == "nearest_away"
        and a.alignment_bits <= bits
        and a.block << bits <= 2**28
    )


def _generate(e: Emitter, layout: Layout, core: Core) -> None:
    tiles = Tiles(e, layout, core.operands, core.sums)
    unit = _Stages(e, tiles, core, layout.rows * PANEL_VECTORS)
    block = (
        unit.unaligned if core.block_sum != "aligned" else unit.in_32_bits if core.in_int32 else unit.aligned
    )
    tiles.for_each(lambda start: e.loop(0, unit.terms, block, start, step=unit.block))


def _power(x: Value, least: float) -> Value:
    """2^e(x), or 0 for a zero, which takes no part in the alignment."""
    return x.equals(0).select(0, binade(x).at_least(least))


def _larger(a: Value, b: Value) -> Value:
    return a.at_least(b)


def _larger_bits(a: Value, b: Value) -> Value:
    return a.bits.intrinsic("umax", b.bits).as_float()


def _snapped(x: Value, quantum: Value, to_whole: Callable[[Value], Value]) -> Value:
    return to_whole(x * reciprocal_of_power(quantum)) * quantum


def _cut(x: Value) -> Value:
    return x.intrinsic("trunc")


def _floor(x: Value) -> Value:
    return x.intrinsic("floor")


def _half_up(x: Value) -> Value:
    return _floor(x + 0.5)


def _half_away(x: Value) -> Value:
    return (
        _cut(x) + _cut((x - _cut(x)) * 2)
        if x.element == F32
        else _cut(x + x.like(0.5).intrinsic("copysign", x))
    )


def _weight_of(phase: Value) -> Value:
    """2 to the power by which a phase's nominal exponents are less."""
    return ((phase.like(1023) - (phase & 1) * 5 - (phase >> 1) * 7) << 52).as_float()


def _without_specials(x: Value) -> Value:
    """Reads float32's top exponent as an ordinary one. Every NaN is taken for the usual quiet one."""
    return x.is_nan().select(1.5 * 2.0**128, x.at_most(2.0**128).at_least(-(2.0**128)))


class _Stages:
    """`unaligned`, `aligned` and `in_32_bits` each take a block's first term and the totals to new totals."""

    def __init__(self, e: Emitter, tiles: Tiles, core: Core, count: int) -> None:
        self.e, self.tiles, self.core, self.count = e, tiles, core, count
        self.terms, self.block, self.room, self.fidelity, self.scale_span, powers = e.arguments(6)
        # 2^F, the same for the total, and 2^Emin
        self.unit, self.join_unit, self.lowest = (
            e.load(powers + 8 * i, F64).splat(e.width) for i in range(3)
        )
        self.halves = all(each.exponent_bits <= 5 for each in core.operands)

    def _all(self, element: object, number: float = 0) -> list[Value]:
        return [self.e.constant(element, number, self.e.width)] * self.count

    def _span(self, first: Value, size: Value | int, step: int = 1) -> Span:
        return first, (first + size).at_most(self.terms), step

    def _over(self, span: Span, wide: bool, body: Callable[..., Values], carried: Values) -> list[Value]:
        """`body` takes the rows' factors, the columns' factors and the carried values."""

        def read(x: Value) -> Value:
            return _without_specials(x.widened()) if self.core.products == "phased" else x.widened()

        def term(k: Value, *values: Value) -> Values:
            return body(*([read(x) if wide else x for x in side] for side in self.tiles.factors(k)), values)

        return self.e.loop(span[0], span[1], term, carried, step=span[2])

    def _scales(self, first: Value) -> list[list[Value]]:
        index = self.terms + first.at_most(self.terms - 1) // self.scale_span
        wide = self.core.scales == "mx"  # float32 holds all that e4m3 scales make of a group
        return [[each.widened() if wide else each for each in side] for side in self.tiles.factors(index)]

    def _largest_powers(self, span: Span, wide: bool) -> list[Value]:
        """In float32, they are compared as unsigned bits, so the NaN of 0 × inf counts as beyond infinity."""

        def body(rows: Values, columns: Values, largest: Values) -> Values:
            sides = zip((rows, columns), self.core.operands, strict=True)
            powers = product(*([_power(x, format.smallest_normal) for x in side] for side, format in sides))
            return [
                most.at_least(a * b) if wide else _larger_bits(a * b, most)
                for most, (a, b) in zip(largest, powers, strict=True)
            ]

        def unless_subnormal(rows: Values, columns: Values, largest: Values) -> Values:
            """A subnormal's power counts only beside an extreme factor, so the largest is kept too."""
            left, right = ([*map(binade, side)] for side in (rows, columns))
            powers = [*(a * b for a, b in product(left, right)), reduce(_larger_bits, left + right)]
            return [*map(_larger_bits, powers, largest)]

        if wide or any(each.exponent_bits < 8 for each in self.core.operands):
            return self._over(span, wide, body, self._all(F64 if wide else F32))
        first, *others, factor = self._over(
            span, False, unless_subnormal, [*self._all(F32), *self._all(F32)[:1]]
        )
        return [(factor < _ORDINARY).select(first, math.inf), *others]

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

    def _counts(self, span: Span, scales: Values, phase: Value | None = None) -> list[Value]:
        """The sums of the products, each scaled and made whole. From float32 scales, they are int32."""
        wide, away = scales[0].element == F64, self.core.alignment == "nearest_away"

        def plus(count: Value, term: Value, scale: Value) -> Value:
            if wide:
                return count + (_half_away if away else _cut)(term * scale)
            return term.times_plus(scale, count) if away else count + (term * scale).cast("fptosi", I32)

        def body(rows: Values, columns: Values, counts: Values) -> Values:
            return list(map(plus, counts, self._products(rows, columns, phase), scales))

        if wide or not away:
            return self._over(span, wide, body, self._all(F64 if wide else I32))
        # The addition itself rounds. Products are short, so a scale one step too large moves only the ties.
        scales = [scale * (1 + 2.0**-23) for scale in scales]
        return [
            (each - _WHOLE).cast("fptosi", I32)
            for each in self._over(span, False, body, self._all(F32, _WHOLE))
        ]

    def _group_powers(self, span: Span, floors: Values) -> tuple[Value | None, list[Value]]:
        """Whether any products are too extreme for float32, and each sum's largest nominal power."""
        if not self.core.in_float32:
            return None, self._largest_powers(span, True)
        narrow = self._largest_powers(span, False)
        powers, doubts = [each.widened() for each in narrow], [~(each < _ORDINARY) for each in narrow]
        if not self.halves:
            doubts += [
                most.at_least(floor) <= 1 / _ORDINARY for most, floor in zip(powers, floors, strict=True)
            ]
        extreme = reduce(or_, doubts).any()
        return extreme, self.e.branch(
            extreme, partial(self._largest_powers, span, True), lambda: powers, rare=True
        )

    def _group_sums(
        self, span: Span, extreme: Value | None, scales: Values, phase: Value | None
    ) -> list[Value]:
        def in_float32() -> Values:
            narrow = [scale.at_most(2.0**100).cast("fptrunc", F32) for scale in scales]
            size = self.room * span[2]

            def piece(first: Value, *sums: Value) -> Values:
                counts = self._counts((first, (first + size).at_most(span[1]), span[2]), narrow, phase)
                return [total + count.cast("sitofp", F64) for total, count in zip(sums, counts, strict=True)]

            return self.e.loop(span[0], span[1], piece, self._all(F64), step=size)

        in_float64 = partial(self._counts, span, scales, phase)
        return self.e.branch(extreme, in_float64, in_float32, rare=True) if extreme else in_float64()

    def _sixteen(self, first: Value) -> tuple[list[Value], list[Value]]:
        """An exact sum, which is aligned by the exponents of its scales alone."""

        def body(rows: Values, columns: Values, carried: Values) -> Values:
            factors = [*product(rows, columns), *product(map(abs, rows), map(abs, columns))]
            return [a.times_plus(b, total) for (a, b), total in zip(factors, carried, strict=True)]

        carried = self._over(self._span(first, 16), False, body, self._all(F32) * 2)
        scales, least = self._scales(first), FORMATS["e4m3"].smallest_normal * (self.core.scales == "nvfp4")
        powers = product(*([_power(scale, least) for scale in side] for side in scales))
        sums = (total if self.core.scales == "nvfp4" else total.widened() for total in carried)
        return (
            [(size > 0).select(a * b, 0) for size, (a, b) in zip(carried[self.count :], powers, strict=True)],
            [(a * b * total).widened() for (a, b), total in zip(product(*scales), sums, strict=False)],
        )

    def _spans(self, first: Value) -> list[Span]:
        if self.core.groups == "halves":
            half = (self.block + 1) // 2
            return [self._span(first, half), self._span(first + half, self.block - half)]
        if self.core.groups == "even_odd":
            return [self._span(first, self.block, 2), self._span(first + 1, self.block - 1, 2)]
        return [self._span(first, self.block)]

    def _total(self, total: Value) -> tuple[Value, Value]:
        """The total in float64, and the power at which it has the block aligned."""
        total = _without_specials(total.widened()) if self.core.products == "phased" else total.widened()
        power = _power(total, self.core.sums.format.smallest_normal)
        return total, power * (self.unit / self.join_unit) if self.core.join == "fused" else power

    def aligned(self, first: Value, *totals: Value) -> list[Value]:
        core = self.core
        if core.groups == "sixteens":
            groups = [self._sixteen(first + offset) for offset in range(0, core.unrolled, 16)]
            return self._joined(first, totals, groups, first)
        # With one fused group, the total takes part in the products' own alignment.
        shares = (core.groups, core.join) == ("one", "fused")

        def floors(totals: Values) -> Values:
            return [self._total(each)[1].at_least(self.lowest) if shares else self.lowest for each in totals]

        weights = [a * b for a, b in product(*self._scales(first))] if core.scales else [None] * self.count
        spans, is_phased = self._spans(first), core.products == "phased"
        found = [self._group_powers(span, self._all(F64) if is_phased else floors(totals)) for span in spans]

        def one_pass(phase: Value | None, *totals: Value) -> list[Value]:
            factors = weights
            if phase:
                factors = [_weight_of(phase)] * self.count
            groups = []
            for span, (extreme, largest) in zip(spans, found, strict=True):
                powers = [
                    (most * factor if factor else most).at_least(floor)
                    for most, factor, floor in zip(largest, factors, floors(totals), strict=True)
                ]
                powers = [(power < _ABOVE_ANY_PRODUCT).select(power, _ABOVE_ANY_PRODUCT) for power in powers]
                units = [reciprocal_of_power(power) * self.unit for power in powers]
                scales = [unit * w if w else unit for unit, w in zip(units, weights, strict=True)]
                counts = self._group_sums(span, extreme, scales, phase)
                sums = [count * reciprocal_of_power(unit) for count, unit in zip(counts, units, strict=True)]
                if core.scales:  # a scale that is NaN
                    sums = [total + w * 0 for total, w in zip(sums, weights, strict=True) if w]
                groups.append((powers, sums))
            return self._joined(first, totals, groups, first + phase if phase else first)

        return self.e.loop(0, self.fidelity, one_pass, totals) if is_phased else one_pass(None, *totals)

    def _negatives(self, first: Value) -> list[Value]:
        def body(rows: Values, columns: Values, counts: Values) -> Values:
            return list(map(add, counts, ((a.bits ^ b.bits) >> 31 for a, b in product(rows, columns))))

        return self._over(self._span(first, self.block), False, body, self._all(I32))

    def _complements(self, total: Value, negatives: Value) -> Value:
        """Each product whose sign is not the total's comes out one step further from it."""
        return (total.bits < 0).select(self.block.cast("trunc", I32).splat(total.lanes), 0) - negatives

    def _joined(
        self, first: Value, totals: Values, groups: list[tuple[list[Value], list[Value]]], number: Value
    ) -> list[Value]:
        negatives: list[Value | None] = [None] * self.count
        if self.core.alignment == "complement":
            negatives = [*self._negatives(first)]
        results = []
        for place, total in enumerate(totals):
            self.tiles.seed_randomness(number, place)
            powers, sums = ([group[i][place] for group in groups] for i in range(2))
            results.append(self._join(total, powers, sums, negatives[place]))
        return results

    def _join(self, total: Value, powers: Values, sums: Values, negatives: Value | None) -> Value:
        core, (c, own) = self.core, self._total(total)
        most = reduce(_larger, powers).widened()
        fine, coarse = reciprocal_of_power(self.unit), reciprocal_of_power(self.join_unit)
        if core.join == "fused":
            if core.groups != "one":
                most = most.at_least(own).at_least(self.lowest).at_most(_ABOVE_ANY_PRODUCT)
                sums = [_snapped(each, most * fine, _cut) for each in sums]
            exact = reduce(add, sums) + _snapped(c, most * fine, _cut)
            if negatives:
                steps = self._complements(c, negatives)
                is_empty = (most <= self.lowest) & exact.equals(0)
                exact = is_empty.select(exact, exact + steps.cast("sitofp", F64) * (most * fine))
            return self._rounded(exact) + 0.0  # an underflow is +0
        if core.join.startswith("rounded"):
            sums = [
                (power.widened() > self.lowest).select(each, 0)
                for power, each in zip(powers, sums, strict=True)
            ]
            top = most.at_least(own).at_most(_ABOVE_ANY_PRODUCT)
            for quantum in [top * coarse, *[top * fine] * core.sums.format.is_narrow]:
                sums, c = (
                    [_snapped(each, quantum, _half_up) for each in sums],
                    _snapped(c, quantum, _half_away),
                )
            exact = reduce(add, sums) + c
            if core.join == "rounded_wrapping":
                exact = exact.equals(-(top * coarse)).select(exact * 2.0**27, exact)
            return self._rounded(exact) + 0.0
        block = reduce(add, [_snapped(each, most * fine, _floor) for each in sums]) if sums[1:] else sums[0]
        if core.join == "added":
            return operations.add(total, self._rounded(block), rounding=core.sums)
        least = core.sums.format.smallest_normal
        own = binade(c).at_least(least).at_most(_ABOVE_ANY_PRODUCT)
        quantum = most.at_least(own) * coarse
        kept = _snapped(c, quantum, _floor)
        if core.join == "floored_near":
            kept = (own * 2 < quantum).select(0, kept)
        exact = _snapped(block, quantum * 2.0**-8, _floor) + kept
        lead = binade(exact).at_least(least).at_most(_ABOVE_ANY_PRODUCT)
        return self._rounded(_snapped(exact, lead * (coarse * 2.0**-7), _floor))

    def _rounded(self, exact: Value) -> Value:
        sums, kept, bits = self.core.sums, self.core.sums.format, self.core.kept_bits
        if bits < min(kept.mantissa_bits, 23):
            kept = replace(kept, name=f"{kept}/{bits}", mantissa_bits=bits)
        truncation_overflows = sums.overflow == "inf" and sums.mode != "nearest_even"
        return round_to(
            exact,
            replace(sums, format=kept, overflow="always_inf" if truncation_overflows else sums.overflow),
        )

    def in_32_bits(self, first: Value, *totals: Value) -> list[Value]:
        """The usual block, far from float32's and int32's limits. Any other is redone in float64."""
        join, spans = self.core.join, self._spans(first)
        unit, join_unit = (each.cast("fptrunc", F32) for each in (self.unit, self.join_unit))
        largest = [self._largest_powers(span, False) for span in spans]
        careful = copy(self)
        careful.core = self.core._replace(in_float32=False)
        again = partial(careful.aligned, first, *totals)
        if join == "fused":
            results, unusual = self._fused(first, totals, largest[0], unit, join_unit)
            return self.e.branch(reduce(or_, unusual).any(), again, lambda: results, rare=True)

        def one_pass(phase: Value | None, *totals: Value) -> list[Value]:
            weight, groups = _weight_of(phase).cast("fptrunc", F32) if phase else None, []
            for span, powers in zip(spans, largest, strict=True):
                powers = [power * weight for power in powers] if weight else powers
                counts = self._counts(span, [reciprocal_of_power(power) * unit for power in powers], phase)
                groups.append(zip(powers, counts, strict=True))
            stage = self._floored if join == "floored" else self._nearest
            return [stage(total, own, unit, join_unit) for total, *own in zip(totals, *groups, strict=True)]

        def ordinary() -> Values:
            is_phased = self.core.products == "phased"
            return self.e.loop(0, self.fidelity, one_pass, totals) if is_phased else one_pass(None, *totals)

        sizes = [
            *(each for group in largest for each in group),
            *(x.equals(0).select(1, abs(x)) for x in totals),
        ]
        usual = reduce(and_, ((size > 1 / _ORDINARY) & (size < _ORDINARY) for size in sizes))
        return self.e.branch((~usual).any(), again, ordinary, rare=True)

    def _fused(
        self, first: Value, totals: Values, largest: Values, unit: Value, join_unit: Value
    ) -> tuple[Values, Values]:
        """The results, and which of them cannot be trusted."""
        core, lowest = self.core, self.lowest.at_least(1 / _ORDINARY).cast("fptrunc", F32)
        powers = [
            most.at_least(binade(total) * (unit / join_unit)).at_least(lowest)
            for most, total in zip(largest, totals, strict=True)
        ]
        scales = [reciprocal_of_power(power) * unit for power in powers]
        counts, results, unusual = self._counts(self._span(first, self.block), scales), [], []
        if core.alignment == "complement":
            counts = [*map(add, counts, map(self._complements, totals, self._negatives(first)))]
        for count, total, power, scale in zip(counts, totals, powers, scales, strict=True):
            whole = count + (total * scale).cast("fptosi", I32)
            near_wrapping = abs(count.cast("sitofp", F32)) + join_unit * 2 >= 2**31 - 2**10
            tiny = power <= 1 / _ORDINARY
            if self.halves and core.alignment != "complement":  # a block of zeros needs no care
                tiny &= total.differs(0)
            unusual.append((power < _ORDINARY).select(near_wrapping | tiny, 1))
            rounded = _toward_zero(whole) if core.sums.mode == "toward_zero" else whole.cast("sitofp", F32)
            results.append(rounded * reciprocal_of_power(scale))
        return results, unusual

    def _floored(self, total: Value, groups: Sequence[Values], unit: Value, join_unit: Value) -> Value:
        """As in `_join`, but counted in steps, so that float32 can do most of it."""
        ((power, count),) = groups
        scale = reciprocal_of_power(power.at_least(binade(total))) * join_unit
        block = _floor(
            count.cast("sitofp", F64) * (power * scale * (reciprocal_of_power(unit) * 2**8)).widened()
        )
        exact = block + (_floor(total * scale) * 2**8).widened()
        quantum = binade(exact).at_least(1) * (reciprocal_of_power(self.join_unit) * 2.0**-7)
        return self._rounded(_snapped(exact, quantum, _floor)) * (reciprocal_of_power(scale) * 2.0**-8)

    def _nearest(self, total: Value, groups: Sequence[Values], unit: Value, join_unit: Value) -> Value:
        """The same for the joins that round."""
        top = reduce(_larger, [binade(total), *(power for power, _ in groups)])
        scale = reciprocal_of_power(top) * join_unit
        to_steps = scale * reciprocal_of_power(unit)
        c, sums = (
            _half_away(total * scale),
            [_half_up(n.cast("sitofp", F32) * (p * to_steps)) for p, n in groups],
        )
        if self.core.sums.format.is_narrow:
            step = join_unit / unit
            c, sums = _snapped(c, step, _half_away), [_snapped(each, step, _half_up) for each in sums]
        whole = reduce(add, (each.cast("fptosi", I32) for each in (c, *sums)))
        if self.core.join == "rounded_wrapping":
            whole = whole.equals(-1).select(whole.like(-(2**27)), whole)
        return self._rounded(whole.cast("sitofp", F64)) * reciprocal_of_power(scale)

    def unaligned(self, first: Value, *totals: Value) -> list[Value]:
        core, sums, results = self.core, self.core.sums, []
        # A row's two vectors go side by side, since each step waits on the last.
        terms = (self.tiles.factors(first + k, padded=True) for k in range(core.unrolled))
        pairs = [[(a.beside(a), columns[0].beside(columns[1])) for a in rows] for rows, columns in terms]
        plus, joined = partial(operations.add, rounding=sums), map(Value.beside, totals[::2], totals[1::2])
        for row, (total, *factors) in enumerate(zip(joined, *pairs, strict=True)):
            self.tiles.seed_randomness(first, 2 * row, 2)
            if core.block_sum == "tree":
                parts = [operations.multiply(a, b, rounding=sums) for a, b in factors]
                while parts[1:]:
                    parts = [*map(plus, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
                results.append(plus(total.known(sums.format), parts[0]))
                continue
            parts = [a.widened() * b.widened() for a, b in factors]
            if core.join == "fused":
                results.append(round_to(_exact_sum([total.widened(), *parts]) + 0.0, sums))
            else:
                results.append(plus(total.known(sums.format), round_to(_exact_sum(parts), sums)))
        return [half for result in results for half in result.halves()]


def _exact_sum(terms: Values) -> Value:
    """Rounded to odd in float64, which nearly always holds it."""
    e, total, errors = terms[0].emitter, terms[0], [terms[0].like(0)]
    for term in terms[1:]:
        total, error = operations.two_sum(total, term)
        errors.append(error)

    def carefully(plain: Value, *terms: Value) -> Value:
        """Grows an expansion whose parts do not overlap (Shewchuk, 1997), and adds it up from the top."""
        parts: list[Value] = []
        for term in terms:
            for at, part in enumerate(parts):
                term, parts[at] = operations.two_sum(term, part)
            parts.append(term)
        top, lost = parts.pop(), plain.like(0)
        for part in reversed(parts):
            more, error = operations.two_sum(top, part)
            top, lost = lost.equals(0).select(more, top), lost.equals(0).select(error, lost)
        is_right = top.equals(plain) & lost.equals(0) | ~(abs(plain) < math.inf)  # with its sign of zero
        return is_right.select(plain, operations.to_odd(top, lost))

    inexact = reduce(or_, (error.differs(0) for error in errors)).any()
    return e.branch(
        inexact, lambda: [e.outlined("sum", carefully, [total, *terms])], lambda: [total], rare=True
    )[0]


def _toward_zero(whole: Value) -> Value:
    nearest = whole.cast("sitofp", F32)
    overshot = abs(nearest).cast("fptosi", I32) > (whole < 0).select(whole * -1, whole)
    return (nearest.bits + overshot.cast("sext", I32)).as_float()
