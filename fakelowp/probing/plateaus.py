"""Sums that add small terms to a large partial sum, the plateau, and then cancel the large part.

The large terms are equal, and add up exactly in any order. Zeros keep the small ones out of their blocks,
so those are rounded only where a block joins the total. That shows the accumulator and the blocks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fakelowp.probing import moves, trees
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import ROUNDED, Guess, arithmetic_of, differing
from fakelowp.probing.experiments import signs
from fakelowp.profiles import Arithmetic, Format, Rounding, parse_format
from fakelowp.profiles.formats import FP32
from fakelowp.reference.rounding import round_to, rounded_sum, stream_of

GAP = 300  # the longest block that is kept apart
_MOST_LARGE_TERMS = 1024
_ROWS = 512
_HIDDEN_BITS = 6  # lanes or splits share the climb, so the accumulator can seem this much wider


@dataclass(frozen=True)
class Plateaus:
    """`guess` is right about everything but the sum."""

    device: Multiplier
    guess: Guess
    rng: np.random.Generator

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.guess)

    @cached_property
    def _factors(self) -> tuple[float, float, float]:
        """A large term's two factors, and a small term's second, which gives it more bits if they show."""
        format, fma = self._arithmetic.format, self._arithmetic.fma
        top, ulp = 2.0**format.max_exponent, 2.0**-format.mantissa_bits
        return top, top if fma else 1, 1 + ulp if fma and not self.guess[ROUNDED] else 1

    def accumulators(self) -> list[Rounding]:
        """The likeliest first."""
        counts = signs(self.rng, (_ROWS,)) * 2 ** self.rng.integers(
            _MOST_LARGE_TERMS.bit_length(), size=_ROWS
        )
        descends = self.rng.random(_ROWS) < 0.5
        heights, small, results = self._measured(counts, np.zeros((_ROWS, 1), int), descends)

        def misses(rounding: Rounding) -> int:
            total = rounded_sum(heights, small[:, 0], rounding, stream_of(0))
            return int(differing(self._returned(total - heights * descends), results).sum())

        widths, modes = range(FP32.mantissa_bits, 0, -1), moves.FAMILIES["rounding"]
        closest = [
            min((Rounding(Format("", 8, bits), mode) for bits in widths), key=misses) for mode in modes
        ]
        first, second, *_ = sorted(closest, key=misses)
        widest = first.format.mantissa_bits
        seen = range(widest, max(widest - _HIDDEN_BITS, 1) - 1, -1)
        known = sorted(moves.NAMED, key=lambda each: each.exponent_bits)
        named = [each for bits in seen for each in known if each.mantissa_bits == bits]
        unnamed = [parse_format(f"e8m{bits}") for bits in seen]
        formats = dict.fromkeys(sorted(named + unnamed[:1], key=lambda each: -each.mantissa_bits) + unnamed)
        return [Rounding(each, closer.mode) for closer in (first, second) for each in formats]

    def blocks(self, accumulator: Rounding, orders: trees.Orders) -> tuple[trees.Orders, trees.Orders]:
        """The orders whose blocks fit, and those whose blocks are too long to tell."""
        format, (first, second, third) = self._arithmetic.format, self._factors
        # The two lowest bits of a small term are lost.
        height = 4 * format.smallest * (third - 1 or 1) * 2.0**accumulator.format.mantissa_bits
        count = int(np.clip(height / (first * second), 1, _MOST_LARGE_TERMS))
        places = np.sort(self.rng.random((_ROWS, GAP)).argsort()[:, :3])
        heights, small, results = self._measured(
            signs(self.rng, (_ROWS,)) * count, places, np.ones(_ROWS, bool)
        )

        sizes = trees.block_sizes(orders, 2 * count + 3 * GAP)
        blocks = (count + GAP + places) // np.arange(1, GAP + 1)[:, None, None]
        last = np.diff(blocks, append=-1) != 0
        total, apart = np.broadcast_to(heights, blocks.shape[:2]), np.zeros(blocks.shape[:2])
        for term, joins in zip(small.T, np.moveaxis(last, -1, 0), strict=True):
            total = rounded_sum(total, (apart + term) * joins, accumulator, stream_of(0))
            apart = (apart + term) * ~joins
        wrong = differing(self._returned(total - heights), np.broadcast_to(results, total.shape))
        fitting = 1 + np.flatnonzero(~wrong.reshape(total.shape).any(axis=1))
        return orders[np.isin(sizes, fitting)], orders[sizes > GAP]

    def _measured(
        self, counts: np.ndarray, places: np.ndarray, descends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's height, small terms and result. A negative count goes below zero."""
        format, (first, second, third) = self._arithmetic.format, self._factors
        climb = (np.arange(np.abs(counts).max()) < np.abs(counts[:, None])) * np.sign(counts[:, None]) * first
        # Signs alternate, so that the sum stays small enough for a rounded result to show its low bits.
        small = format.smallest_normal + format.smallest * self.rng.integers(
            2**format.mantissa_bits, size=places.shape
        )
        small *= signs(self.rng, (len(small), 1)) * (-1) ** np.arange(places.shape[1])
        plateau = np.zeros((len(small), 3 * GAP))
        np.put_along_axis(plateau, GAP + places, small, axis=1)
        a = np.hstack([climb, plateau, -climb * descends[:, None]])
        b = np.pad(np.full(3 * GAP, float(third)), climb.shape[1], constant_values=second)
        return counts * first * second, small * third, self.device(a, b[:, None])[:, 0] + 0.0

    def _returned(self, sums: np.ndarray) -> np.ndarray:
        """The sign of a zero is left to other evidence."""
        return round_to(sums, self._arithmetic.for_results if self.guess[ROUNDED] else Rounding(FP32)) + 0.0
