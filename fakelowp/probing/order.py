"""Finds a device's order of summation by asking it about triples, which trees.py explains."""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from fakelowp.probing import trees
from fakelowp.probing.devices import Device
from fakelowp.probing.evidence import Guess
from fakelowp.probing.trees import Orders
from fakelowp.profiles import Format

# The terms, rows and columns of each stage. A stage costs a compiler one shape.
_STAGES = ((150, 48, 12), (700, 32, 8), (4100, 16, 8))
LONGEST = _STAGES[-1][0]

_MOST_ROUNDS = 12
_PAIRS_TO_CHOOSE_FROM, _ORDERS_TO_CHOOSE_BY = 200, 64
_ELEMENTS_AT_ONCE = 30_000
# Three terms side by side, and then so far apart that a tensor core has rounded in between.
_SPACINGS = (1, 49)


@dataclass(frozen=True)
class Scales:
    """M and t, each as its two factors."""

    giant: tuple[float, float]
    dust: tuple[float, float]


@dataclass(frozen=True)
class OrderFound:
    """`changes` are the orders that fit, the simplest first. They hold for sums of up to `terms`."""

    changes: list[Guess]
    terms: int
    exact: bool = False  # no term was ever lost, so that the order could not be seen

    @property
    def doubt(self) -> str | None:
        if self.exact or self.terms == LONGEST:
            return None
        if self.terms:
            return f"its order of summation fits sums of {self.terms} terms, but not longer ones"
        return "its order of summation is none that a profile can express"


def find_order(device: Device, format: Format, rng: np.random.Generator) -> OrderFound:
    scales = next(filter(None, (_calibrated(device, format, spacing) for spacing in _SPACINGS)), None)
    if not scales:
        return OrderFound([trees.IN_INDEX_ORDER], 0, exact=True)
    found, orders = OrderFound([trees.IN_INDEX_ORDER], 0), trees.all_orders(_STAGES[0][0])
    for terms, rows, columns in _STAGES:
        if found.terms:
            orders = trees.lengthened(orders, found.terms, terms)
        for _ in range(_MOST_ROUNDS):
            if len(orders) < 2 or not (question := _question(orders, terms, rows, columns, rng)):
                break
            orders = _fitting(orders, terms, _triples(*question), _ask(device, scales, terms, *question), rng)
        if not (changes := trees.as_changes(orders)):
            break
        found = OrderFound(changes, terms)
    return found


def _factors(exponent: int) -> tuple[float, float]:
    return 2.0 ** (exponent - exponent // 2), 2.0 ** (exponent // 2)


def _options(format: Format) -> list[Scales]:
    """The smallest M comes first, because a narrow accumulator may not hold a larger one."""
    least, most = max(format.min_exponent, -60), min(format.max_exponent, 60)
    lowest = max(least - format.mantissa_bits, -60)
    tops = sorted({min(top, 2 * most) for top in (1, 2, 4, 7, 8, 15, most, 2 * most)})
    bottoms = sorted(
        {max(each, 2 * lowest) for each in (2 * lowest, 2 * least, lowest, least, -14, -6, -2, 0)}
    )
    dusts = [
        (_factors(bottom)[0] * mantissa, _factors(bottom)[1])
        for bottom, mantissa in product(bottoms, (1, 1 + 2.0**-format.mantissa_bits))
    ]
    return [Scales(_factors(top), dust) for top in tops for dust in dusts]


def _calibrated(device: Device, format: Format, spacing: int) -> Scales | None:
    """An M that cancels cleanly and a t that comes through alone, but that is lost when it meets M."""
    options = _options(format)
    patterns = [(1, -1, 0), (0, 0, 1), (1, -1, 1)]  # how much of M, -M and t
    places = np.array(list(permutations(range(3)))) * spacing
    lines = np.zeros((2, len(options), len(patterns), len(places), 2 * spacing + 1))
    for side, (index, pattern), (slot, where) in product((0, 1), enumerate(patterns), enumerate(places)):
        sizes = np.array([(each.giant[side], each.giant[side], each.dust[side]) for each in options])
        lines[side, :, index, slot][:, where] = sizes if side else sizes * pattern
    (a, rows), (b, columns) = (_distinct(side.reshape(-1, side.shape[-1])) for side in lines)
    sums = device(a, b.T)[rows, columns].reshape(lines.shape[1:-1])
    for option, (giants, dust, together) in zip(options, sums.astype(np.float64), strict=True):
        t = option.dust[0] * option.dust[1]
        if (giants == 0).all() and (dust == t).all() and (together != t).sum() >= 4:
            return option
    return None


def _distinct(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different lines, and which of them each line is."""
    seen: dict[bytes, int] = {}
    which = np.array([seen.setdefault(line.tobytes(), len(seen)) for line in lines + 0.0])
    return lines[np.unique(which, return_index=True)[1]], which


def _question(
    orders: Orders, terms: int, rows: int, columns: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Pairs (i, j) and positions k on which the orders disagree, if any are found."""
    simplest = trees.simplest_first(orders)
    some = np.concatenate([simplest[:1], rng.permutation(simplest[1:])[:_ORDERS_TO_CHOOSE_BY]])
    for _ in range(3):
        others = 1 + rng.choice(terms - 2, columns - 2, replace=False)
        spots = np.array([0, *others, terms - 1 if rng.random() < 0.3 else -1])
        spots[spots < 0] = np.setdiff1d(np.arange(terms), spots)[0]
        pairs = _pairs(some, terms, spots, rng)
        answers = trees.survives(some, terms, _triples(pairs, spots)).reshape(len(some), len(pairs), columns)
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


def _ask(device: Device, scales: Scales, terms: int, pairs: np.ndarray, spots: np.ndarray) -> np.ndarray:
    """Each row holds a pair and every spot, and each column lets one spot through."""
    a, b = np.zeros((len(pairs), terms)), np.full((terms, len(spots)), scales.giant[1])
    np.put_along_axis(a, pairs, np.array([1, -1]) * scales.giant[0], axis=1)
    a[:, spots], b[spots] = scales.dust[0], np.eye(len(spots)) * scales.dust[1]
    return device(a, b).ravel().astype(np.float64) == scales.dust[0] * scales.dust[1]


def _fitting(
    orders: Orders, terms: int, triples: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> Orders:
    """Takes few triples at a time while there are many orders, since each rules out a large share."""
    pending = rng.permutation(len(answers))
    while len(pending) and len(orders):
        now, pending = np.split(pending, [max(_ELEMENTS_AT_ONCE // len(orders), 1)])
        orders = orders[(trees.survives(orders, terms, triples[:, now]) == answers[now]).all(axis=1)]
    return orders
