"""The kernel that folds trailing axes with a program: sums, maxima, pools and running sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.addressing import offsets
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import Emitter, Value
from fakelowp.kernels.jit import bind, launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size, name_of
from fakelowp.kernels.schedules import Order, ScheduleRunner, schedule
from fakelowp.kernels.target import current_target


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
    arguments = [seed, result, result.strides[0], np.array(start, fold.dtype)]
    for array in arrays:
        arguments += [array, offsets(array, range(kept), width), offsets(array, range(kept, array.ndim))]
    dtypes = tuple(name_of(array.dtype) for array in arrays)
    launch(bind(_generate, (fold, dtypes), [*arguments, rows, len(rows)]), vectors, 16 * width * terms)
    return result[:, :outputs].T.reshape(shape if fold.running else shape[:kept])


def _generate(e: Emitter, fold: Fold, dtypes: tuple[str, ...]) -> None:
    seed, result, result_stride, start = e.arguments(4)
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

        def term(k: Value, total: Value) -> list[Value]:
            elements = []
            for addresses, (_, _, table), dtype in zip(lanes, operands, dtypes, strict=True):
                offset = e.word(table, k)
                stored = e.vector([e.load(address + offset, ELEMENTS[dtype]) for address in addresses])
                elements.append(as_float(stored, dtype))
            total = run(fold.term, [total, *elements], k)
            if fold.running:
                e.store(destination + k * result_stride, total)
            return [total]

        joins = (
            lambda a, b, number, _: run(fold.join, [a, b], number),
            lambda a, b, number, _: run(fold.join_total, [a, b], number),
        )
        (total,) = runner.run([e.load(start, ELEMENTS[fold.dtype]).splat(e.width)], term, joins)
        if not fold.running:
            e.store(destination, total)

    e.loop(e.start, e.stop, vector)
