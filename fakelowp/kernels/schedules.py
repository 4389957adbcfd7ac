"""The order of a sum as data: a list of chains, and how their results are joined on a stack."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fakelowp.kernels.emitter import Emitter, Value, Values, bit_size

# A row of a schedule sums the terms range(FIRST, STOP, STEP), then adds JOINS results from the stack,
# then, if TO_TOTAL, adds the total. The first row starts from the start value, the others from zero.
FIRST, STOP, STEP, JOINS, TO_TOTAL = range(5)
_WORDS = 5
_MAX_DEPTH = 66  # a balanced tree of any size, and the total

Rows = list[list[int]]


class Order(NamedTuple):
    """The knobs of the same names."""

    block: int = 0
    split: int = 1
    lanes: int = 1
    lane_fold: str = "neighbours"
    order: str = "sequential"


@lru_cache(maxsize=256)
def schedule(order: Order, count: int) -> np.ndarray:
    if (order.block, order.split, order.lanes, order.order) == (0, 1, 1, "sequential"):
        return np.array([[0, count, 1, 0, 0]], np.int64)
    rows = [[0, 0, 1, 0, 0]]
    size = order.block or max(-(-count // order.split), 1)
    for first in range(0, count, size):
        stop = min(first + size, count)
        lanes, fold = (
            (stop - first, "neighbours") if order.order == "pairwise" else (order.lanes, order.lane_fold)
        )
        rows += _folded([[[first + lane, stop, lanes, 0, 0]] for lane in range(lanes)], fold)
        rows[-1][TO_TOTAL] = 1
    return np.array(rows, np.int64)


def _folded(parts: list[Rows], fold: str) -> Rows:
    def join(left: Rows, right: Rows) -> Rows:
        right[-1][JOINS] += 1
        return left + right

    while len(parts) > 1:
        pairs = len(parts) // 2
        if fold == "neighbours":
            parts = [join(parts[2 * i], parts[2 * i + 1]) for i in range(pairs)] + parts[2 * pairs :]
        elif fold == "halves":
            parts = [join(parts[i], parts[i - pairs]) for i in range(pairs)] + parts[
                pairs : len(parts) - pairs
            ]
        else:
            parts = [join(parts[0], parts[1]), *parts[2:]]
    return parts[0]


class ScheduleRunner:
    """Emits the loop that follows a schedule for a tile of `vectors` sums. Make it outside any loop."""

    def __init__(self, e: Emitter, element: ir.Type, vectors: int) -> None:
        self._e, self._element, self._vectors = e, element, vectors
        self._rows, self._row_count = e.arguments(2)
        self._vector_bytes = bit_size(element) // 8 * e.width
        self._tile_bytes = self._vector_bytes * vectors
        self._stack = e.scratch(_MAX_DEPTH * self._tile_bytes)

    def run(
        self,
        start: Values,
        chain: Callable[[Value, Value, Value, Values], Values],
        joins: tuple[Callable[..., Value], Callable[..., Value]],
    ) -> list[Value]:
        """`chain(first, stop, step, sums)` adds those terms. `joins` add chains, and blocks to the total.

        Each join gets two sums, a number that is unique to the addition, and the vector's place in the tile.
        """
        e, size = self._e, self._tile_bytes

        def join_top(join: Callable[..., Value], number: Value, top: Value) -> list[Value]:
            def one(vector: Value) -> None:
                right = top + vector * self._vector_bytes
                e.store(right - size, join(self._load(right - size), self._load(right), number, vector))

            e.loop(0, self._vectors, one)
            return [top - size]

        def row(index: Value, free: Value) -> list[Value]:
            words = [e.word(self._rows, index * _WORDS + word) for word in range(_WORDS)]
            sums = [index.equals(0).select(value, 0).known(value.format) for value in start]
            for vector, value in enumerate(chain(words[FIRST], words[STOP], words[STEP], sums)):
                e.store(free + vector * self._vector_bytes, value)
            number = ~(index * _MAX_DEPTH)  # terms have the numbers from zero up
            (top,) = e.loop(0, words[JOINS], lambda i, top: join_top(joins[0], number - i - 1, top), [free])
            (top,) = e.loop(0, words[TO_TOTAL], lambda _, top: join_top(joins[1], number, top), [top])
            return [top + size]

        e.loop(0, self._row_count, row, [self._stack])
        return [self._load(self._stack + vector * self._vector_bytes) for vector in range(self._vectors)]

    def _load(self, address: Value) -> Value:
        return self._e.load(address, self._element, self._e.width)
