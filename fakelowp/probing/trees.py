"""Orders of summation as trees, many at a time, with no arithmetic.

Among zeros, put +M at position i, -M at j and a far smaller t at k. The sum is t if M and -M meet
before t meets either; otherwise t is lost. So each such triple tells one bit about the tree.
"""

from collections.abc import Iterable
from itertools import product

import numpy as np

from fakelowp.probing.evidence import Guess
from fakelowp.profiles.profile import MAX_TENSOR_CORE_BLOCK

_FOLDS = ("neighbours", "halves", "sequential")
# How a block is summed. A tensor core that aligns to enough bits never loses t within a block.
NEIGHBOURS, HALVES, SEQUENTIAL, PAIRWISE, CORE, EXACT_CORE = range(6)
_MANY = 64
_LANES = (*range(2, _MANY + 1), 96, 128, 256, 512, 1024)
_SPLITS = (*range(2, 65), 128, 256)
_LIKELY_ALIGNMENT = {CORE: 24, EXACT_CORE: 25}
_LANE_LEVEL, _BLOCK_LEVEL = 2**14, 2**15

# A block of 0 with a split of 1 also stands for every block that is longer than the sums tried so far.
Orders = np.ndarray
_FIELDS = np.dtype([("block", "i4"), ("split", "i4"), ("lanes", "i4"), ("kind", "i4")])


def all_orders(terms: int) -> Orders:
    inner = [(1, NEIGHBOURS), *product(_LANES, range(len(_FOLDS))), (1, PAIRWISE)]
    whole = np.array([(0, 1, *each) for each in (*inner, (1, CORE), (1, EXACT_CORE))], _FIELDS)
    return np.concatenate([lengthened(whole, 1, terms), _with(whole[: len(inner)], "split", _SPLITS)])


def lengthened(orders: Orders, known: int, terms: int) -> Orders:
    """Adds the blocks that sums of `terms` can show and sums of `known` could not."""
    blocked = _with(orders[(orders["block"] == 0) & (orders["split"] == 1)], "block", range(known, terms))
    block, lanes, kind = blocked["block"], blocked["lanes"], blocked["kind"]
    # More empty lanes change nothing, unless they move the halves or add +0 to the whole block.
    same = (lanes > block + 1) & ((kind != HALVES) | (block <= 2)) & ((kind != NEIGHBOURS) | (lanes != _MANY))
    return np.concatenate([orders, blocked[~same & ((kind < CORE) | (block <= MAX_TENSOR_CORE_BLOCK))]])


def _with(orders: Orders, field: str, values: Iterable[int]) -> Orders:
    each = np.array(list(values))
    repeated = np.tile(orders, len(each))
    repeated[field] = np.repeat(each, len(orders))
    return repeated


def simplest_first(orders: Orders) -> Orders:
    block, split, lanes, kind = (orders[name] for name in ("block", "split", "lanes", "kind"))
    return orders[np.lexsort((block, split, kind, lanes, (block > 0) | (split > 1), kind >= CORE))]


def block_sizes(orders: Orders, terms: int) -> np.ndarray:
    return np.where(orders["block"] > 0, orders["block"], -(-terms // orders["split"]))


def survives(orders: Orders, terms: int, triples: np.ndarray) -> np.ndarray:
    """Whether t is the sum, for each order and each column (i, j, k) of `triples`."""
    blocks, places = np.divmod(triples[:, None].astype(np.int32), block_sizes(orders, terms)[:, None])
    kind = orders["kind"][:, None]
    counts = np.where(kind == PAIRWISE, terms, orders["lanes"][:, None])
    lanes = places % counts
    # Where i meets j and where it meets k, as numbers that grow toward the root.
    level = np.where(kind == SEQUENTIAL, np.maximum(lanes[0], lanes[1:]), np.frexp(lanes[0] ^ lanes[1:])[1])
    halved = orders["kind"] == HALVES
    level[:, halved] = _halvings(lanes[:, halved], counts[halved])
    meets = np.where(lanes[0] == lanes[1:], np.maximum(places[0], places[1:]), _LANE_LEVEL + level)
    meets = np.where(blocks[0] == blocks[1:], meets, _BLOCK_LEVEL + np.maximum(blocks[0], blocks[1:]))
    last = np.maximum(blocks[0], blocks[1])
    in_core = (blocks[2] > last) | ((kind == EXACT_CORE) & ((blocks[2] == last) | (blocks[0] == blocks[1])))
    return np.where(kind >= CORE, in_core, meets[1] > meets[0])


def outlives_nan(orders: Orders, terms: int, triples: np.ndarray, in_lanes: bool) -> np.ndarray:
    """As `survives`, with NaN at i and j, where a lane's sum or else the total of the blocks flushes NaN."""
    blocks, places = np.divmod(triples[:, None].astype(np.int32), block_sizes(orders, terms)[:, None])
    if not in_lanes:
        return (blocks[:2] < blocks[2]).all(axis=0)
    lanes = places % np.where(orders["kind"] == PAIRWISE, terms, orders["lanes"])[:, None]
    return ~((blocks[:2] == blocks[2]) & (lanes[:2] == lanes[2]) & (places[:2] > places[2])).any(axis=0)


def _halvings(lanes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    level = np.zeros(lanes[1:].shape, np.int32)
    while (apart := lanes[0] != lanes[1:]).any():
        level += apart
        counts = -(-counts // 2)
        lanes = lanes - counts * (lanes >= counts)
    return level


def as_changes(orders: Orders) -> list[Guess]:
    """Each order as the knobs that give it. Very many lanes are kept only if nothing else is left."""
    usual = orders[(orders["lanes"] <= _MANY) & ((orders["block"] > 0) | (orders["kind"] < CORE))]
    orders = usual if len(usual) else orders
    return [
        {
            "block": block,
            "split": split,
            "lanes": lanes,
            "lane_fold": _FOLDS[kind if kind < PAIRWISE else NEIGHBOURS],
            "order": "pairwise" if kind == PAIRWISE else "sequential",
            "alignment_bits": _LIKELY_ALIGNMENT.get(kind, 0),
        }
        for block, split, lanes, kind in simplest_first(orders).tolist()
        if block or kind < CORE
    ]


IN_INDEX_ORDER = as_changes(np.array([(0, 1, 1, NEIGHBOURS)], _FIELDS))[0]
