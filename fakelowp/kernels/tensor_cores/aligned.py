"""Aligns a block's groups, and joins them with the total in float64. It serves every unit that aligns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import add, mul

from fakelowp.kernels import operations
from fakelowp.kernels.emitter import F32, F64, Value, Values
from fakelowp.kernels.rounding import binade, half_away, reciprocal_of_power, round_to
from fakelowp.kernels.tensor_cores.passes import Passes, Span, power_of, weight_of, without_specials
from fakelowp.profiles.formats import FORMATS

_ABOVE_ANY_PRODUCT = 2.0**600

Group = tuple[list[Value], list[Value]]  # for each of the tile's sums, a power and the group's sum


def snapped(x: Value, quantum: Value, to_whole: Callable[[Value], Value]) -> Value:
    return to_whole(x * reciprocal_of_power(quantum)) * quantum


def _cut(x: Value) -> Value:
    return x.intrinsic("trunc")


def floor(x: Value) -> Value:
    return x.intrinsic("floor")


def half_up(x: Value) -> Value:
    return floor(x + 0.5)


def add_block(unit: Passes, first: Value, totals: Values, largest: list[list[Value]]) -> list[Value]:
    """The products are aligned in the type of their `largest` powers."""
    core = unit.core
    # With one fused group, the total takes part in the products' own alignment.
    shares = (core.groups, core.join) == ("one", "fused")
    ones = unit.filled(F64, 1)
    weights = [a * b for a, b in product(*unit.scales(first))] if core.scales else ones

    def one_pass(phase: Value | None, *totals: Value) -> list[Value]:
        factors = [each * weight_of(phase) for each in ones] if phase else weights
        floors = [_total(unit, each)[1].at_least(unit.lowest) if shares else unit.lowest for each in totals]
        groups = []
        for span, own in zip(unit.groups(first), largest, strict=True):
            powers = [
                (x.widened() * y).at_least(least) for x, y, least in zip(own, factors, floors, strict=True)
            ]
            powers = [(power < _ABOVE_ANY_PRODUCT).select(power, _ABOVE_ANY_PRODUCT) for power in powers]
            to_steps = [reciprocal_of_power(power) * unit.steps for power in powers]
            count = unit.counts if own[0].element == F64 else partial(_counts_in_float32, unit)
            counts = count(span, [*map(mul, to_steps, weights)], phase)
            sums = [*map(mul, counts, map(reciprocal_of_power, to_steps))]
            if core.scales:  # a scale that is NaN
                sums = [total + weight * 0 for total, weight in zip(sums, weights, strict=True)]
            groups.append((powers, sums))
        return _joined(unit, first, totals, groups, first + phase if phase else first)

    return unit.in_phases(one_pass, totals)


def _counts_in_float32(unit: Passes, span: Span, scales: Values, phase: Value | None) -> list[Value]:
    """A long group is taken in pieces, each of which an int32 can count."""
    narrow = [scale.at_most(2.0**100).cast("fptrunc", F32) for scale in scales]
    start, stop, step = span

    def piece(first: Value, *sums: Value) -> Values:
        counts = unit.counts((first, (first + unit.room * step).at_most(stop), step), narrow, phase)
        return [total + count.cast("sitofp", F64) for total, count in zip(sums, counts, strict=True)]

    return unit.e.loop(start, stop, piece, unit.filled(F64), step=unit.room * step)


def add_sixteens(unit: Passes, first: Value, totals: Values) -> list[Value]:
    groups = [_sixteen(unit, first + offset) for offset in range(0, unit.core.unrolled, 16)]
    return _joined(unit, first, totals, groups, first)


def _sixteen(unit: Passes, first: Value) -> Group:
    """An exact sum, which is aligned by the exponents of its scales alone."""

    def body(rows: Values, columns: Values, carried: Values) -> Values:
        factors = [*product(rows, columns), *product(map(abs, rows), map(abs, columns))]
        return [a.times_plus(b, total) for (a, b), total in zip(factors, carried, strict=True)]

    carried = unit.over(unit.span(first, 16), False, body, unit.filled(F32) * 2)
    scales, least = unit.scales(first), FORMATS["e4m3"].smallest_normal * (unit.core.scales == "nvfp4")
    powers = product(*([power_of(scale, least) for scale in side] for side in scales))
    sums = (total if unit.core.scales == "nvfp4" else total.widened() for total in carried)
    return (
        [
            (size > 0).select(a * b, 0)
            for size, (a, b) in zip(carried[unit.tiles.vectors :], powers, strict=True)
        ],
        [(a * b * total).widened() for (a, b), total in zip(product(*scales), sums, strict=False)],
    )


def _total(unit: Passes, total: Value) -> tuple[Value, Value]:
    """The total in float64, and the power at which it has the block aligned."""
    total = without_specials(total.widened()) if unit.core.products == "phased" else total.widened()
    power = power_of(total, unit.core.sums.format.smallest_normal)
    return total, power * (unit.steps / unit.join_steps) if unit.core.join == "fused" else power


def _joined(unit: Passes, first: Value, totals: Values, groups: list[Group], number: Value) -> list[Value]:
    negatives: list[Value | None] = [None] * unit.tiles.vectors
    if unit.core.alignment == "complement":
        negatives = [*unit.negatives(first)]
    results = []
    for place, total in enumerate(totals):
        unit.tiles.seed_randomness(number, place)
        powers, sums = ([group[i][place] for group in groups] for i in range(2))
        results.append(_join(unit, total, powers, sums, negatives[place]))
    return results


def _join(unit: Passes, total: Value, powers: Values, sums: Values, negatives: Value | None) -> Value:
    core, (c, own) = unit.core, _total(unit, total)
    most = reduce(Value.at_least, powers).widened()
    fine, coarse = reciprocal_of_power(unit.steps), reciprocal_of_power(unit.join_steps)
    if core.join == "fused":
        if core.groups != "one":
            most = most.at_least(own).at_least(unit.lowest).at_most(_ABOVE_ANY_PRODUCT)
            sums = [snapped(each, most * fine, _cut) for each in sums]
        exact = reduce(add, sums) + snapped(c, most * fine, _cut)
        if negatives:
            steps = unit.complements(c, negatives)
            is_empty = (most <= unit.lowest) & exact.equals(0)
            exact = is_empty.select(exact, exact + steps.cast("sitofp", F64) * (most * fine))
        return rounded(unit, exact) + 0.0  # an underflow is +0
    if core.join.startswith("rounded"):
        sums = [
            (power.widened() > unit.lowest).select(each, each * 0)
            for power, each in zip(powers, sums, strict=True)
        ]
        top = most.at_least(own).at_most(_ABOVE_ANY_PRODUCT)
        for quantum in [top * coarse, *[top * fine] * core.sums.format.is_narrow]:
            sums, c = [snapped(each, quantum, half_up) for each in sums], snapped(c, quantum, half_away)
        exact = reduce(add, sums) + c
        if core.join == "rounded_wrapping":
            exact = exact.equals(-(top * coarse)).select(exact * 2.0**27, exact)
        return rounded(unit, exact) + 0.0
    block = reduce(add, [snapped(each, most * fine, floor) for each in sums]) if sums[1:] else sums[0]
    if core.join == "added":
        return operations.add(c, rounded(unit, block), rounding=core.sums)
    least = core.sums.format.smallest_normal
    own = binade(c).at_least(least).at_most(_ABOVE_ANY_PRODUCT)
    quantum = most.at_least(own) * coarse
    kept = snapped(c, quantum, floor)
    if core.join == "floored_near":
        kept = (own * 2 < quantum).select(0, kept)
    exact = snapped(block, quantum * 2.0**-8, floor) + kept
    lead = binade(exact).at_least(least).at_most(_ABOVE_ANY_PRODUCT)
    return rounded(unit, snapped(exact, lead * (coarse * 2.0**-7), floor))


def rounded(unit: Passes, exact: Value) -> Value:
    sums, kept, bits = unit.core.sums, unit.core.sums.format, unit.core.kept_bits
    if bits < min(kept.mantissa_bits, 23):
        kept = replace(kept, name=f"{kept}/{bits}", mantissa_bits=bits)
    truncation_overflows = sums.overflow == "inf" and sums.mode != "nearest_even"
    overflow = "always_inf" if truncation_overflows else sums.overflow
    return round_to(exact, replace(sums, format=kept, overflow=overflow))
