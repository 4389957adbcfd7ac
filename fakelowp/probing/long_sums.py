"""The order of summation of a device that loses nothing in a short sum, as with e4m3 terms in fp32.

Only many large terms together outgrow such an accumulator. The lower part of the tree is then exact,
so a nearly right order gives nearly right results, and a search can follow that.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fakelowp.probing import moves
from fakelowp.probing.devices import Device
from fakelowp.probing.evidence import Guess, Products, differing
from fakelowp.probing.search import Search
from fakelowp.profiles import KNOBS
from fakelowp.profiles.formats import BF16, FP16, FP32, FP64

_TERMS, _ROWS, _COLUMNS = (330, 700), 24, 8
_EFFORT = 3500


class _Emulated(Products):
    """For the emulator an order is data, so it tries hundreds faster than the reference does."""

    @property
    def cost(self) -> float:
        return 1

    def wrong(self, guess: Guess) -> np.ndarray:
        return differing(self.emulated(guess), self.results[0])

    def sample(self, wrong: np.ndarray, rng: np.random.Generator) -> tuple[Products, np.ndarray]:
        return self, np.ones(len(wrong))


def fitted_to_long_sums(
    device: Device, guess: Guess, short: Search, rng: np.random.Generator
) -> Guess | None:
    """`guess` fits the evidence of `short`, and so does the result, if there is one."""
    format, evidence = guess["format"], []
    for terms in _TERMS:
        shape = (_ROWS, terms)
        dust = np.ldexp(1 + rng.random(shape), format.min_exponent - rng.integers(2, size=shape))
        a = np.where(rng.random(shape) < 0.7, format.largest * rng.uniform(0.7, 1, shape), dust)
        # A rounded result shows the dust only where the large terms cancel.
        half = a[::2, : terms // 2]
        a[::2, terms // 2 :] = -np.where(half > 2 * format.smallest_normal, half, dust[1::2, : terms // 2])
        b = np.tile(rng.uniform(0.6, 1, (terms // 2, _COLUMNS)), (2, 1))
        evidence.append(_Emulated.measured(device, (a, b)))
    search = Search(rng, _EFFORT, evidence)
    # The most accurate sum is the closest to every wrong order, so a search would stop there. Each
    # accumulator gets searches of its own, and pairwise blocks stand in for lanes that are still unknown.
    for accumulator, order in product((FP32, FP16, BF16, FP64), KNOBS["order"].values):
        start = {**guess, "accumulator": accumulator}
        if not short.misses(start, 0):
            fitted = search.fit(
                {**start, "order": order} if search.misses(start) else start, [_blocks, _lanes]
            )
            if not search.misses(fitted) and not short.misses(fitted, 0):
                return fitted
    return None


def _blocks(guess: Guess) -> Iterator[Guess]:
    yield from moves.grid(block=range(300), split=[1])
    yield from moves.grid(block=[0], split=range(2, 33))


def _lanes(guess: Guess) -> Iterator[Guess]:
    lanes = list(moves.grid(lanes=range(1, 33), lane_fold=KNOBS["lane_fold"].values, order=["sequential"]))
    yield from lanes
    yield from ({**each, "block": 0, "split": 1} for each in lanes)
