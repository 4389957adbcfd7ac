"""The matrix product whose every product and partial sum is rounded as a profile says."""

import math
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import numpy as np

from fakelowp.kernels import operations
from fakelowp.kernels.emitter import I32, Emitter, Value, Values
from fakelowp.kernels.packing import Packed
from fakelowp.kernels.programs import ELEMENTS
from fakelowp.kernels.rounding import binade, flushed, reciprocal_of_power, uniform
from fakelowp.kernels.schedules import Order, ScheduleRunner, schedule
from fakelowp.kernels.tiles import Layout, Tiles, run_tiles
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP16, FP32, FP64, Format

# A NaN that no arithmetic makes. In a left operand it marks padding whose product is +0.
HOLE_BITS = 0x7FC0_0A5E
_SCALE, _FULL_SCALE = 2.0**100, 2.0**112  # at the second, float32 overflows just where fp16 does


class Summation(NamedTuple):
    operands: Format
    products: Rounding | None
    sums: Rounding
    totals: Rounding
    has_holes: bool = False

    @property
    def tile_rows(self) -> int:
        """As many as fit in 16 vector registers, beside what rounding needs."""
        return 6 if self.products is None and self.sums == Rounding(FP32) else 4

    @property
    def adds_halves(self) -> bool:
        """Whether fp16 products are added to fp16 sums, all to nearest even."""
        roundings = (self.products, self.sums)
        halves = all(each and (each.format, each.mode) == (FP16, "nearest_even") for each in roundings)
        return halves and not self.sums.flushes_below

    @property
    def half_mode(self) -> str:
        """The mode in which fp16 products and sums are all rounded, if it has a quick form of its own."""
        mode, roundings = self.sums.mode, (self.products, self.sums, self.totals)
        is_plain = self.operands == FP16 and all(each == Rounding(FP16, mode) for each in roundings)
        return mode if is_plain and mode in _QUICK else ""


def dtype_for(format: Format) -> str:
    return "float64" if format == FP64 else "float32"


def run_product(
    summation: Summation,
    order: Order,
    left: np.ndarray,
    term_rank: int,
    right: Packed,
    start: np.ndarray | None,
    seed: int,
) -> np.ndarray:
    rows, dtype = schedule(order, right.panels.shape[-2]), dtype_for(summation.sums.format)
    tiling = (summation.tile_rows, left, term_rank, right, start, dtype, seed)
    return run_tiles(_generate, (summation,), (rows, len(rows)), *tiling)


def _add_scaled_halves(total: Value, term: Value, scale: float, rounding: Rounding) -> Value:
    """total + term × scale, rounded to 11 bits by Veltkamp's splitting, which beats converting.

    A sum of halves is exact when subnormal. Totals are kept so large that, well before fp16 would
    overflow, the splitting overflows float32 and leaves a NaN, and the tile starts again with care.
    """
    exact = term.times_plus(scale, total)
    split = exact * (2**13 + 1)
    return flushed(split - (split - exact), _cheapened(rounding), _SCALE)


def _top_bits(x: Value) -> Value:
    return (x.bits & -(2**13)).as_float()


def _truncated_product(a: Value, b: Value) -> Value:
    return _top_bits((a * (1 / FP16.smallest) * b).intrinsic("trunc")) * (_FULL_SCALE * FP16.smallest)


def _truncated_sum(total: Value, term: Value) -> Value:
    """float32's own rounding matters only where it swallows the whole of a term of the other sign."""
    nearly = total + term
    swallowed = (total * term < 0) & ((nearly - total) * (nearly - term)).equals(0)
    return _top_bits((nearly.bits + swallowed.cast("sext", I32)).as_float())


def _drawn_product(a: Value, b: Value) -> Value:
    quantum = binade(exact := a * b).at_least(FP16.smallest_normal) * 2.0**-10
    whole = (steps := exact * reciprocal_of_power(quantum)).intrinsic("floor")
    return (whole + (uniform(a) < steps - whole).select(a.like(1), 0)) * (quantum * _FULL_SCALE)


def _drawn_sum(total: Value, term: Value) -> Value:
    nearly, error = operations.two_sum(total, term)
    quantum = binade((nearly.bits + (nearly * error < 0).cast("sext", I32)).as_float()) * 2.0**-10
    whole = (steps := nearly * (scale := reciprocal_of_power(quantum))).intrinsic("floor")
    return (whole + (error.times_plus(scale, steps - whole) + uniform(total)).intrinsic("floor")) * quantum


# Each gives products and sums at the full scale, and is right wherever the result is finite and not zero.
_QUICK = {"toward_zero": (_truncated_product, _truncated_sum), "stochastic": (_drawn_product, _drawn_sum)}


def _cheapened(rounding: Rounding) -> Rounding:
    """Differs from `rounding` only where the result ends up zero or not finite."""
    return replace(
        rounding, subnormals="keep" if rounding.subnormals == "keep" else "flush_unsigned", overflow="inf"
    )


def _generate(e: Emitter, layout: Layout, summation: Summation) -> None:
    operands, products, sums, totals, has_holes = summation
    tiles = Tiles(e, layout, (operands, operands), products, sums)
    runner = ScheduleRunner(e, ELEMENTS[layout.result], tiles.vectors)
    quick = _QUICK.get(summation.half_mode)
    scale = _FULL_SCALE if quick else _SCALE

    def accumulate(optimistic: bool, total: Value, a: Value, b: Value) -> Value:
        if has_holes:
            hole = a.bits.equals(HOLE_BITS)
            a, b = (hole.select(0, factor).known(operands) for factor in (a, b))
        if products is None:
            return operations.multiply_add(a, b, total, rounding=sums)
        if optimistic and quick:
            return quick[1](total, quick[0](a, b))
        if optimistic:
            return _add_scaled_halves(
                total, operations.multiply(a, b, rounding=_cheapened(products)), _SCALE, sums
            )
        return operations.add(total, operations.multiply(a, b, rounding=products), rounding=sums)

    def term(optimistic: bool, k: Value, *partial_sums: Value) -> list[Value]:
        updated, (rows, columns) = [], tiles.factors(k)
        if (not optimistic or sums.mode == "stochastic") and any(
            each and each.mode != "nearest_even" for each in (products, sums)
        ):
            # The steps of such a rounding wait on each other, so two are made side by side.
            both = columns[0].beside(columns[1])
            for place, a in zip(range(0, len(partial_sums), 2), rows, strict=True):
                tiles.seed_randomness(k, place, 2)
                total = partial_sums[place].beside(partial_sums[place + 1]).known(sums.format)
                updated += accumulate(optimistic, total, a.beside(a), both).halves()
            return updated
        for place, (a, b) in enumerate(product(rows, columns)):
            updated.append(accumulate(optimistic, partial_sums[place].known(sums.format), a, b))
        return updated

    def join(optimistic: bool, rounding: Rounding, a: Value, b: Value, number: Value, place: Value) -> Value:
        tiles.seed_randomness(number, place)
        if optimistic:
            return quick[1](a, b) if quick else _add_scaled_halves(a, b, 1, rounding)
        return operations.add(a.known(sums.format), b.known(sums.format), rounding=rounding)

    def run(optimistic: bool, start: list[Value]) -> list[Value]:
        def chain(first: Value, stop: Value, step: Value, partial_sums: Values) -> Values:
            return e.loop(first, stop, partial(term, optimistic), partial_sums, step)

        return runner.run(start, chain, (partial(join, optimistic, sums), partial(join, optimistic, totals)))

    def optimistic_first(start: list[Value]) -> list[Value]:
        results = [total * (1 / scale) for total in run(True, [each * scale for each in start])]
        doubts = [~(abs(each) < math.inf) for each in results]
        # The quick forms lose the sign of a zero that was flushed, or that a drawn sum started from.
        if any(each and each.subnormals == "flush" for each in (products, sums, totals)):
            doubts = [doubt | each.equals(0) for doubt, each in zip(doubts, results, strict=True)]
        elif sums.mode == "stochastic":
            doubts = [
                doubt | each.equals(0) & (each.bits < 0) for doubt, each in zip(doubts, start, strict=True)
            ]

        def carefully() -> list[Value]:
            """The two forms draw differently, so the other sums stand: none may depend on its tile."""
            return [*map(Value.select, doubts, run(False, start), results)]

        return e.branch(reduce(or_, doubts).any(), carefully, lambda: results, rare=True)

    tiles.for_each(optimistic_first if summation.adds_halves or quick else partial(run, False))
