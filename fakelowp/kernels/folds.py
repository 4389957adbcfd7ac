"""The kernel that folds trailing axes with a program: sums, maxima, pools and running sums."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.addressing import offsets
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import Emitter, Value, Values
from fakelowp.kernels.jit import bind, launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size, name_of
from fakelowp.kernels.schedules import Order, ScheduleRunner, schedule
from fakelowp.kernels.target import current_target

_RUN = 4  # terms that lie side by side are read so many at once, and transposed


class Fold(NamedTuple):
    """`term` takes the total and an element of each operand; the joins take two totals."""

    term: Program
    join: Program
    join_total: Program
    dtype: str  # of the totals
    running: bool = False  # keep the total after every term


def run_fold(
    fold: Fold, arrays: Sequence[np.ndarray], kept: int, start: float, order: Order, seed: int = 0
) -> np.ndarray:
    """Folds all but the first `kept` axes of equally shaped arrays. Each lane has its own output."""
    width, shape = current_target().width, arrays[0].shape
    outputs, terms = math.prod(shape[:kept]), math.prod(shape[kept:])
    vectors = -(-outputs // width)
    result = aligned_empty((terms if fold.running else 1, vectors * width), fold.dtype)
    rows = schedule(order, terms)
    are_adjacent = all(array[(slice(1),) * kept].flags.c_contiguous for array in arrays)
    arguments = [seed, result, result.strides[0], np.array(start, fold.dtype), are_adjacent]
    for array in arrays:
        arguments += [array, offsets(array, range(kept), width), offsets(array, range(kept, array.ndim))]
    dtypes = tuple(name_of(array.dtype) for array in arrays)
    launch(bind(_generate, (fold, dtypes), [*arguments, rows, len(rows)]), vectors, 16 * width * terms)
    return result[:, :outputs].T.reshape(shape if fold.running else shape[:kept])


def _generate(e: Emitter, fold: Fold, dtypes: tuple[str, ...]) -> None:
    seed, result, result_stride, start, are_adjacent = e.arguments(5)
    operands = [e.arguments(3) for _ in dtypes]
    runner = ScheduleRunner(e, ELEMENTS[fold.dtype], 1)

    def vector(index: Value) -> None:
        first = index * e.width
        destination = result + first * item_size(fold.dtype)
        lanes = [
            [base + e.word(table, first + lane) for lane in range(e.width)] for base, table, _ in operands
        ]

        def run(program: Program, inputs: list[Value], number: Value) -> Value:
            e.random_key, e.random_position = seed + number, e.iota() + first
            return evaluate(e, program, inputs)

        def terms(count: int, k: Value, total: Value) -> list[Value]:
            elements = []
            for addresses, (_, _, table), dtype in zip(lanes, operands, dtypes, strict=True):
                offset = e.word(table, k)
                stored = _transposed([e.load(each + offset, ELEMENTS[dtype], count) for each in addresses])
                elements.append([as_float(each, dtype) for each in stored])
            for at, own in enumerate(zip(*elements, strict=True)):
                total = run(fold.term, [total, *own], k + at)
                if fold.running:
                    e.store(destination + (k + at) * result_stride, total)
            return [total]

        def chain(first: Value, stop: Value, step: Value, total: Values) -> Values:
            rest = ((are_adjacent > 0) & step.equals(1)).select(stop - (stop - first) % _RUN, first)
            total = e.loop(first, rest, partial(terms, _RUN), total, _RUN)
            return e.loop(rest, stop, partial(terms, 1), total, step)

        joins = (
            lambda a, b, number, _: run(fold.join, [a, b], number),
            lambda a, b, number, _: run(fold.join_total, [a, b], number),
        )
        (total,) = runner.run([e.load(start, ELEMENTS[fold.dtype]).splat(e.width)], chain, joins)
        if not fold.running:
            e.store(destination, total)

    e.loop(e.start, e.stop, vector)


def _transposed(rows: Values) -> list[Value]:
    """Rows are paired so that, once loaded, no element has to leave its 128 bits."""
    count, width = rows[0].lanes, len(rows)
    if count == 1:
        return [rows[0].emitter.vector([row.lane(0) for row in rows])]
    parts = [row for first in range(count) for row in rows[first::count]]
    while parts[1:]:
        parts = [*map(Value.beside, parts[::2], parts[1::2])]
    starts = [lane % count * width + lane // count * count for lane in range(width)]
    return [parts[0].shuffled([start + at for start in starts]) for at in range(count)]
