"""The order of summation of a device that loses nothing in a short sum, as with e4m3 terms in fp32.

Only many large terms together outgrow such an accumulator. The lower part of the tree is then exact,
so a nearly right order gives nearly right results, and a search can follow that.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from fakelowp.probing import moves
from fakelowp.probing.devices import Device
from fakelowp.probing.evidence import Guess, Products, differing
from fakelowp.probing.experiments import Operands
from fakelowp.probing.search import Search
from fakelowp.probing.trees import IN_INDEX_ORDER
from fakelowp.profiles import KNOBS, Format
from fakelowp.profiles.formats import BF16, FP16, FP32, FP64

# Terms, and the share of them that are large. Few leave a block's own sum exact, whatever its lanes.
_DENSE, _SPARSE = ((330, 0.7), (700, 0.7)), (1500, 0.25)
_ROWS, _COLUMNS = 24, 8
_EFFORT, _MOST_STARTS = 3500, 4
_TYPICAL_BLOCK = 32
_ACCUMULATORS = (FP32, FP16, BF16)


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
    sums = [_Emulated.measured(device, _operands(guess["format"], *each, rng)) for each in (*_DENSE, _SPARSE)]
    search, whole = Search(rng, _EFFORT, sums), Search(rng, 0, [*short.evidence, *sums])

    def candidates() -> Iterator[Guess]:
        yield from ({**guess, "accumulator": each} for each in (FP32, FP64))
        sparse = Search(rng, _EFFORT / 2, sums[-1:])
        for start in _starts(guess, sums[-2], short):
            # Pairwise blocks stand in for lanes that are still unknown.
            yield search.fit(sparse.fit({**start, "order": "pairwise"}, [_blocks]), [_lanes, _blocks])
            for order in KNOBS["order"].values:
                yield search.fit({**start, "order": order}, [_blocks, _lanes])

    fitted = next((each for each in candidates() if not whole.misses(each, 0)), None)
    return whole.tidied(fitted, IN_INDEX_ORDER) if fitted else None


def _operands(format: Format, terms: int, share: float, rng: np.random.Generator) -> Operands:
    """Every second column is negative."""
    shape = (_ROWS, terms)
    dust = np.ldexp(1 + rng.random(shape), format.min_exponent - rng.integers(2, size=shape))
    a = np.where(rng.random(shape) < share, format.largest * rng.uniform(0.7, 1, shape), dust)
    # A rounded result shows the dust only where the large terms cancel.
    half = a[::2, : terms // 2]
    a[::2, terms // 2 :] = -np.where(half > 2 * format.smallest_normal, half, dust[1::2, : terms // 2])
    a[::4, terms // 2 :] = -half[::2]  # which leaves nothing but the roundings
    b = np.tile(rng.uniform(0.6, 1, (terms // 2, _COLUMNS)), (2, 1))
    return a, b * np.resize((1, -1), _COLUMNS)


def _starts(guess: Guess, sums: Products, short: Search) -> Iterator[Guess]:
    """Accumulators and their modes, by how much their errors resemble the device's.

    Counting right results would not do: the most accurate sum is the closest to every wrong order.
    """
    exact = sums.computed({**guess, "accumulator": FP64, "block": _TYPICAL_BLOCK})

    @np.errstate(all="ignore")
    def traits(results: np.ndarray) -> np.ndarray:
        """The errors' size, and which way they lean in positive and in negative sums."""
        errors = np.nan_to_num(results.astype(np.float64) - exact, posinf=0, neginf=0)
        leans = [each.sum() / (np.abs(each).sum() or 1) for each in (errors[..., ::2], errors[..., 1::2])]
        return np.array([np.log10(np.abs(errors).mean() + 1e-9), *leans])

    def distance(start: Guess) -> float:
        return np.abs(traits(sums.computed({**start, "block": _TYPICAL_BLOCK})) - traits(sums.results)).sum()

    changes = moves.grid(accumulator=_ACCUMULATORS, accumulator_rounding=moves.FAMILIES["rounding"])
    starts = sorted(({**guess, **change} for change in changes), key=distance)
    fitting = (each for each in starts if not short.misses(each, 0))
    return islice(fitting, _MOST_STARTS)


def _blocks(guess: Guess) -> Iterator[Guess]:
    yield from moves.grid(block=range(300), split=[1])
    yield from moves.grid(block=[0], split=range(2, 33))


def _lanes(guess: Guess) -> Iterator[Guess]:
    lanes = list(moves.grid(lanes=range(1, 33), lane_fold=KNOBS["lane_fold"].values, order=["sequential"]))
    yield from ({"order": "pairwise", "lanes": 1}, *lanes)
    yield from ({**each, "block": 0, "split": 1} for each in lanes)
