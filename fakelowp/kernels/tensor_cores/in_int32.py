"""The quickest form of the common units: a block and its total are counted in steps, in 32 bits."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from operator import add

from fakelowp.kernels.emitter import F32, F64, I32, Value, Values
from fakelowp.kernels.rounding import binade, half_away, reciprocal_of_power
from fakelowp.kernels.tensor_cores.aligned import floor, half_up, rounded, snapped
from fakelowp.kernels.tensor_cores.passes import ORDINARY, Passes, larger, weight_of
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP32


def suits(a: Arithmetic) -> bool:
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


def _narrow(*values: Value) -> list[Value]:
    return [each.cast("fptrunc", F32) for each in values]


def add_block(
    unit: Passes, first: Value, totals: Values, largest: list[list[Value]], in_float64: Callable[[], Values]
) -> list[Value]:
    """`in_float64` takes over near the limits of float32 and int32."""
    if unit.core.join == "fused":
        results, is_doubtful = _fused(unit, first, totals, largest[0])
        return unit.e.branch(is_doubtful, in_float64, lambda: results, rare=True)
    (steps,), join = _narrow(unit.steps), _floored if unit.core.join == "floored" else _nearest

    def one_pass(phase: Value | None, *totals: Value) -> list[Value]:
        weight, groups = _narrow(weight_of(phase))[0] if phase else 1, []
        for span, own in zip(unit.groups(first), largest, strict=True):
            powers = [power.at_least(1 / ORDINARY) * weight for power in own]  # raises only empty groups
            counts = unit.counts(span, [reciprocal_of_power(power) * steps for power in powers], phase)
            groups.append(zip(powers, counts, strict=True))
        return [join(unit, total, own) for total, *own in zip(totals, *groups, strict=True)]

    is_extreme = unit.is_extreme(first, [*chain(*largest), *map(binade, totals)], totals)
    return unit.e.branch(is_extreme, in_float64, partial(unit.in_phases, one_pass, totals), rare=True)


def _fused(unit: Passes, first: Value, totals: Values, largest: Values) -> tuple[list[Value], Value]:
    """The results, and whether any cannot be trusted."""
    steps, share, lowest = _narrow(
        unit.steps, unit.steps / unit.join_steps, unit.lowest.at_least(1 / ORDINARY)
    )
    powers = [larger(most, binade(total) * share) for most, total in zip(largest, totals, strict=True)]
    is_extreme = unit.is_extreme(first, powers, totals)
    scales = [reciprocal_of_power(larger(power, lowest)) * steps for power in powers]
    counts = unit.counts(unit.span(first, unit.block), scales)
    sums = [
        n + (total * scale).cast("fptosi", I32)
        for n, total, scale in zip(counts, totals, scales, strict=True)
    ]
    if unit.core.alignment == "complement":
        moves = map(unit.complements, totals, unit.negatives(first))
        sums = [
            ((power <= lowest) & n.equals(0)).select(n, n + move)
            for power, n, move in zip(powers, sums, moves, strict=True)
        ]
    nearest = [n.cast("sitofp", F32) for n in sums]
    may_have_wrapped = (reduce(larger, map(abs, nearest)) >= 2**30).any()  # a total is under 2**29 steps
    results = map(_toward_zero, sums, nearest) if unit.core.sums.mode == "toward_zero" else nearest
    return (
        [result * reciprocal_of_power(scale) for result, scale in zip(results, scales, strict=True)],
        is_extreme.select(is_extreme, may_have_wrapped),  # `|` would pass on an undefined conversion
    )


def _toward_zero(whole: Value, nearest: Value) -> Value:
    overshot = abs(nearest).cast("fptosi", I32) > (whole < 0).select(whole * -1, whole)
    return (nearest.bits + overshot.cast("sext", I32)).as_float()


def _floored(unit: Passes, total: Value, groups: Sequence[Values]) -> Value:
    ((power, count),), (steps, join_steps) = groups, _narrow(unit.steps, unit.join_steps)
    scale = reciprocal_of_power(power.at_least(binade(total))) * join_steps
    block = floor(count.cast("sitofp", F64) * (power * scale * (reciprocal_of_power(steps) * 2**8)).widened())
    exact = block + (floor(total * scale) * 2**8).widened()
    quantum = binade(exact).at_least(1) * (reciprocal_of_power(unit.join_steps) * 2.0**-7)
    return rounded(unit, snapped(exact, quantum, floor)) * (reciprocal_of_power(scale) * 2.0**-8)


def _nearest(unit: Passes, total: Value, groups: Sequence[Values]) -> Value:
    steps, join_steps = _narrow(unit.steps, unit.join_steps)
    scale = reciprocal_of_power(reduce(larger, (power for power, _ in groups), binade(total))) * join_steps
    c, to_steps = half_away(total * scale), scale * reciprocal_of_power(steps)
    sums = [half_up(count.cast("sitofp", F32) * (power * to_steps)) for power, count in groups]
    if unit.core.sums.format.is_narrow:
        step = join_steps / steps
        c, sums = snapped(c, step, half_away), [snapped(each, step, half_up) for each in sums]
    whole = reduce(add, (each.cast("fptosi", I32) for each in (c, *sums)))
    if unit.core.join == "rounded_wrapping":
        whole = whole.equals(-1).select(whole.like(-(2**27)), whole)
    return rounded(unit, whole.cast("sitofp", F64)) * reciprocal_of_power(scale)
