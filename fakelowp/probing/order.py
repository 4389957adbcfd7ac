"""Finds a device's order of summation by asking it about triples, which trees.py explains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, permutations, product

import numpy as np

from fakelowp.probing import trees
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import Guess
from fakelowp.probing.trees import Orders
from fakelowp.profiles import Format

# The terms, rows and columns of each stage. A stage costs a compiler one shape.
_STAGES = ((150, 48, 12), (700, 32, 8), (4100, 16, 8))
LONGEST = _STAGES[-1][0]

_MOST_ROUNDS = 12
_PAIRS_TO_CHOOSE_FROM, _ORDERS_TO_CHOOSE_BY = 200, 64
_ELEMENTS_AT_ONCE = 30_000
_Pair = tuple[float, float]
_APART = 49  # terms so far from each other that a tensor core has rounded in between


@dataclass(frozen=True)
class Magnitudes:
    """M and t, each as its two factors, and how to tell whether t is the sum."""

    large: _Pair
    small: _Pair
    survives: Callable[[Orders, int, np.ndarray], np.ndarray] = trees.survives


@dataclass(frozen=True)
class OrderFound:
    """`changes` are the orders that fit, the simplest first. They hold for sums of up to `terms`."""

    changes: list[Guess]
    terms: int
    exact: bool = False  # no bit was ever lost, so that long sums may show more of the order

    @property
    def doubt(self) -> str | None:
        if self.exact or self.terms == LONGEST:
            return None
        if self.terms:
            return f"its order of summation fits sums of {self.terms} terms, but not longer ones"
        return "its order of summation is none that a profile can express"


def find_order(device: Multiplier, format: Format, rng: np.random.Generator) -> OrderFound:
    # Three terms can lose t for a reason that holds at few positions, as when only blocks flush.
    calibrations = filter(None, (_calibrated(device, *each) for each in _options(format)))
    tried: set[Magnitudes] = set()
    for scales in (each[place] for each in calibrations for place in (0, -1, len(each) // 2)):
        if scales not in tried and (found := _narrowed(device, scales, rng)).terms:
            return found
        tried.add(scales)
    if tried:
        return OrderFound([trees.IN_INDEX_ORDER], 0)
    if _nan_wipes_out_part(device):
        for in_lanes in (True, False):
            nan = Magnitudes((np.nan, 1), (1, 1), partial(trees.outlives_nan, in_lanes=in_lanes))
            if not (found := _narrowed(device, nan, rng)).doubt:
                return replace(found, exact=True)
    # Unlike index order, any other has a total of its blocks, which may flush.
    return OrderFound([trees.IN_INDEX_ORDER, {**trees.IN_INDEX_ORDER, "order": "pairwise"}], 0, exact=True)


def _narrowed(device: Multiplier, scales: Magnitudes, rng: np.random.Generator) -> OrderFound:
    found, orders = OrderFound([trees.IN_INDEX_ORDER], 0), trees.all_orders(_STAGES[0][0])
    for terms, rows, columns in _STAGES:
        if found.terms:
            orders = trees.lengthened(orders, found.terms, terms)
        for _ in range(_MOST_ROUNDS):
            if len(orders) < 2 or not (question := _question(orders, scales, terms, rows, columns, rng)):
                break
            answers = _ask(device, scales, terms, *question)
            orders = _fitting(orders, scales, terms, _triples(*question), answers, rng)
        if not (changes := trees.as_changes(orders)):
            break
        found = OrderFound(changes, terms)
    return found


def _factors(exponent: int, first: float, second: float) -> _Pair:
    return first * 2.0 ** (exponent - exponent // 2), second * 2.0 ** (exponent // 2)


def _options(format: Format) -> Iterator[tuple[list[Magnitudes], int]]:
    """Scales, and how far apart to try them. The smallest M comes first: an accumulator may hold no other."""
    least, most = max(format.min_exponent, -60), min(format.max_exponent, 60)
    lowest = max(least - format.mantissa_bits, -60)
    tops = sorted({min(top, 2 * most) for top in (1, 2, 4, 7, 8, 15, most, 2 * most)})
    bottoms = sorted(
        {max(each, 2 * lowest) for each in (2 * lowest, 2 * least, lowest, least, -14, -6, -2, 0)}
    )

    def scales(tops: list[int], larges: list[_Pair], smalls: list[_Pair]) -> list[Magnitudes]:
        every = product(tops, larges, bottoms, smalls)
        return [
            Magnitudes(_factors(top, *large), _factors(bottom, *small)) for top, large, bottom, small in every
        ]

    odd = 1 + 2.0**-format.mantissa_bits
    yield scales(tops, [(1, 1)], [(1, 1), (odd, 1)]), 1
    yield scales([most, 2 * most], [(1, 1)], [(1, 1), (odd, 1)]), _APART
    # With longer mantissas, a low bit of t may be lost though t is not.
    smalls: list[_Pair] = [(1, 1), (odd, 1), (1.5, 1), (1.25, 1), (odd, odd), (odd, 1.5), (odd, 1.25)]
    yield scales([most, 2 * most], [(1, 1), (1.5, 1), (1.5, 1.5)], smalls), 1


def _calibrated(device: Multiplier, options: list[Magnitudes], spacing: int) -> list[Magnitudes]:
    """Each M that cancels cleanly with a t that comes through alone, but that is lost when it meets M."""
    patterns = [(1, -1, 0), (0, 0, 1), (1, -1, 1)]  # how much of M, -M and t
    places = np.array(list(permutations(range(3)))) * spacing
    lines = np.zeros((2, len(options), len(patterns), len(places), 2 * spacing + 1))
    for side, (index, pattern), (slot, where) in product((0, 1), enumerate(patterns), enumerate(places)):
        sizes = np.array([(each.large[side], each.large[side], each.small[side]) for each in options])
        lines[side, :, index, slot][:, where] = sizes if side else sizes * pattern
    (a, rows), (b, columns) = (_distinct(side.reshape(-1, side.shape[-1])) for side in lines)
    sums = device(a, b.T)[rows, columns].reshape(lines.shape[1:-1])
    cancelled, alone, together = np.moveaxis(sums.astype(np.float64), 1, 0)
    t = np.array([[each.small[0] * each.small[1]] for each in options])
    fit = (cancelled == 0).all(axis=1) & (alone == t).all(axis=1) & ((together != t).sum(axis=1) >= 4)
    return list(compress(options, fit))


def _nan_wipes_out_part(device: Multiplier) -> bool:
    """Whether NaN is flushed together with some of the other terms, which shows what a partial sum held."""
    terms, rows, _ = _STAGES[1]
    a = np.zeros((rows + 1, terms))
    a[:-1, 0], a[-1, 0], a[-1, -1] = 1, np.nan, 1
    np.fill_diagonal(a[:-1, 1:], np.nan)
    *earlier, later = device(a, np.ones((terms, 1)))[:, 0]
    return later == 1 and 0 in earlier


def _distinct(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different lines, and which of them each line is."""
    seen: dict[bytes, int] = {}
    which = np.array([seen.setdefault(line.tobytes(), len(seen)) for line in lines + 0.0])
    return lines[np.unique(which, return_index=True)[1]], which


def _question(
    orders: Orders, scales: Magnitudes, terms: int, rows: int, columns: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Pairs (i, j) and positions k on which the orders disagree, if any are found."""
    simplest = trees.simplest_first(orders)
    some = np.concatenate([simplest[:1], rng.permutation(simplest[1:])[:_ORDERS_TO_CHOOSE_BY]])
    for _ in range(3):
        others = 1 + rng.choice(terms - 2, columns - 2, replace=False)
        spots = np.array([0, *others, terms - 1 if rng.random() < 0.3 else -1])
        spots[spots < 0] = np.setdiff1d(np.arange(terms), spots)[0]
        pairs = _pairs(some, terms, spots, rng)
        answers = scales.survives(some, terms, _triples(pairs, spots)).reshape(len(some), len(pairs), columns)
        # How many orders a pair would rule out, if the simplest is right.
        power = (answers != answers[0]).any(axis=2).sum(axis=0)
        if power.any():
            ranked = np.argsort(-power, kind="stable")
            rest = rng.permutation(ranked[rows // 4 :])
            rest = rest[np.argsort(power[rest] == 0, kind="stable")]
            return pairs[np.resize(np.concatenate([ranked[: rows // 4], rest]), rows)], spots
    return None


def _pairs(orders: Orders, terms: int, spots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions near the ends of blocks, near the spots, and near each other."""
    count = _PAIRS_TO_CHOOSE_FROM
    chosen = rng.choice(orders, count)
    sizes = trees.block_sizes(chosen, terms)
    edges = np.minimum(sizes * rng.integers(1, terms // sizes + 1), terms - 1)
    anchors = np.choose(rng.integers(4, size=count), [edges, edges, rng.choice(spots, count), terms - 1])
    reach = np.exp2(rng.random((2, count)) ** 2 * np.log2(terms)).astype(int) - rng.integers(2, size=count)
    reach = np.where(rng.random((2, count)) < 0.15, reach * chosen["lanes"], reach)
    pairs = ((anchors + reach * rng.choice((-1, -1, 1), (2, count))) % terms).T
    return pairs[(pairs[:, 0] != pairs[:, 1]) & ~np.isin(pairs, spots).any(axis=1)]


def _triples(pairs: np.ndarray, spots: np.ndarray) -> np.ndarray:
    return np.vstack([np.repeat(pairs, len(spots), axis=0).T, np.tile(spots, len(pairs))])


def _ask(
    device: Multiplier, scales: Magnitudes, terms: int, pairs: np.ndarray, spots: np.ndarray
) -> np.ndarray:
    """Each row holds a pair and every spot, and each column lets one spot through."""
    a, b = np.zeros((len(pairs), terms)), np.full((terms, len(spots)), scales.large[1])
    np.put_along_axis(a, pairs, np.array([1, -1]) * scales.large[0], axis=1)
    a[:, spots], b[spots] = scales.small[0], np.eye(len(spots)) * scales.small[1]
    return device(a, b).ravel().astype(np.float64) == scales.small[0] * scales.small[1]


def _fitting(
    orders: Orders,
    scales: Magnitudes,
    terms: int,
    triples: np.ndarray,
    answers: np.ndarray,
    rng: np.random.Generator,
) -> Orders:
    """Takes few triples at a time while there are many orders, since each rules out a large share."""
    pending = rng.permutation(len(answers))
    while len(pending) and len(orders):
        now, pending = np.split(pending, [max(_ELEMENTS_AT_ONCE // len(orders), 1)])
        orders = orders[(scales.survives(orders, terms, triples[:, now]) == answers[now]).all(axis=1)]
    return orders
