"""The order of summation of a device that loses nothing in a short sum, as with e4m3 terms in fp32.

Only many large terms together outgrow such an accumulator. Plateaus leave a few hundred orders to try.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from fakelowp.probing import moves, trees
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import Guess, Products, arithmetic_of, differing
from fakelowp.probing.experiments import Operands, signs
from fakelowp.probing.order import OrderFound
from fakelowp.probing.plateaus import GAP, Plateaus
from fakelowp.probing.search import KnobSearch
from fakelowp.profiles import Format, Rounding
from fakelowp.profiles.formats import FP32, FP64

_TERMS, _EXACT_TERMS = (330, 700, 1500), 3
_ROWS, _COLUMNS = 24, 8
_MOST_LANES, _MOST_ACCUMULATORS, _MOST_GUESSES = 32, 4, 3000


class _Emulated(Products):
    """For the emulator an order is data, so it tries hundreds faster than the reference does."""

    @property
    def cost(self) -> float:
        return self.a.shape[-1] / 1e4  # so that a wrong order meets these first

    def wrong(self, guess: Guess) -> np.ndarray:
        return differing(self.emulated(guess), self.results[0])


def fitted_to_long_sums(
    device: Multiplier, guess: Guess, order: OrderFound, short: Sequence[Products], rng: np.random.Generator
) -> Guess | None:
    """`guess` with an accumulator and an order that fit `short` and some long sums, if any are found."""
    sums = [_Emulated.measured(device, _operands(guess["format"], each, rng)) for each in _TERMS]
    whole = KnobSearch(rng, 0, [*short, *sums])
    orderless = KnobSearch(rng, 0, [each for each in short if each.a.shape[-1] <= _EXACT_TERMS])
    guesses = islice(_guesses(device, guess, order, orderless, rng), _MOST_GUESSES)
    fitted = next((each for each in guesses if not whole.misses(each, 0)), None)
    if not fitted:
        return None
    # What NaN has shown of the order is not among the evidence.
    return whole.tidied(fitted, order.changes[0] if order.terms else trees.IN_INDEX_ORDER)


def _guesses(
    device: Multiplier, guess: Guess, order: OrderFound, short: KnobSearch, rng: np.random.Generator
) -> Iterator[Guess]:
    guess = {**guess, **moves.pinned(guess, "accumulator")}
    yield from (guess, {**guess, "accumulator": FP32}, {**guess, "accumulator": FP64})
    plateaus, orders = Plateaus(device, guess, rng), trees.all_orders(GAP)
    orders = orders[(orders["lanes"] <= _MOST_LANES) & (orders["kind"] < trees.CORE)]
    starts = filter(None, (_with_accumulator(guess, each, short) for each in plateaus.accumulators()))
    for start in islice(starts, _MOST_ACCUMULATORS):
        accumulator = arithmetic_of(start).for_sums
        reachable = accumulator.format.largest < _TERMS[-1] * guess["format"].largest
        overflows = dict.fromkeys([accumulator.overflow, *moves.FAMILIES["overflow"] * reachable])
        # If NaN has shown anything, it is most of the order.
        groups = (
            [order.changes] if order.terms else map(trees.as_changes, plateaus.blocks(accumulator, orders))
        )
        for changes in groups:
            for change, overflow in product(changes, overflows):
                yield {**start, **change, "accumulator_overflow": overflow}


def _with_accumulator(guess: Guess, accumulator: Rounding, short: KnobSearch) -> Guess | None:
    """Rounding down gives an exact zero a sign, which flushing may take away again."""
    start = {**guess, "accumulator": accumulator.format, "accumulator_rounding": accumulator.mode}
    flushes = moves.grid(accumulator_subnormals=moves.FAMILIES["subnormals"])
    options = (start, *({**start, **each} for each in flushes))
    return next((each for each in options if not short.misses(each, 0)), None)


def _operands(format: Format, terms: int, rng: np.random.Generator) -> Operands:
    """Every second column is negative."""
    shape = (_ROWS, terms)
    small = np.ldexp(1 + rng.random(shape), format.min_exponent - rng.integers(2, size=shape))
    a = np.where(rng.random(shape) < 0.7, format.largest * rng.uniform(0.55, 0.7, shape), small)
    # A rounded result shows the small terms only where the large terms cancel.
    half = a[::2, : terms // 2]
    a[::2, terms // 2 :] = -np.where(half > 2 * format.smallest_normal, half, small[1::2, : terms // 2])
    a[::4, terms // 2 :] = -half[::2]  # which leaves nothing but the roundings
    a[1::4] *= signs(rng, a[1::4].shape)  # which even a narrow accumulator can hold
    b = np.tile(rng.uniform(1, 1.25, (terms // 2, _COLUMNS)), (2, 1))  # below 1, some formats flush
    return a, b * np.resize((1, -1), _COLUMNS)
